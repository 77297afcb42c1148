"""A pool of worker processes on this machine."""

import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import loky

from whyrl.core.errors import InputError
from whyrl.runners.base import Job, RunnerConfig
from whyrl.runners.pool import TimedResult, run_chunk
from whyrl.runners.serial import SerialRunner
from whyrl.runners.workers import PooledRunner

_SINGLE_THREAD_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_PARENT_POLL_SECONDS = 0.3

_worker_pickled_factory: bytes  # set once in each worker, so that it is not sent with every chunk


def create_process_runner(runner: SerialRunner, config: RunnerConfig) -> PooledRunner:
    """Return a runner that uses `config.workers` processes, or by default one per core."""
    # A copy of an environment instance can silently lose state, so an instance stays in this process.
    worker_count = 1 if runner.environment.is_instance else config.workers or loky.cpu_count()
    create_pool = partial(ProcessPool, size=worker_count) if worker_count > 1 else None
    return PooledRunner(runner, config, create_pool, worker_count)


class ProcessPool:
    """Local worker processes.

    Args:
        pickled_factory: A pickled function that returns a worker's `SerialRunner`.
        size: The number of workers.
        variables: Environment variables to set in each worker.
    """

    worker_errors: tuple[type[BaseException], ...] = (loky.BrokenProcessPool, TimeoutError)

    def __init__(self, pickled_factory: bytes, size: int, variables: Mapping[str, str] | None = None) -> None:
        self.size = size
        self._executor = loky.ProcessPoolExecutor(
            size,
            initializer=_initialize_worker,
            initargs=(pickled_factory, os.getpid()),
            env={**_SINGLE_THREAD_VARIABLES, **(variables or {})},
        )

    def submit(self, jobs: Sequence[Job]) -> Future:
        return self._executor.submit(_run_worker_chunk, jobs)

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _initialize_worker(pickled_factory: bytes, parent_pid: int) -> None:
    global _worker_pickled_factory
    _worker_pickled_factory = pickled_factory
    os.dup2(2, 1)  # what an environment prints must not reach the caller's stdout
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops its workers
    threading.Thread(target=_watch_parent, args=(parent_pid,), daemon=True).start()


def _watch_parent(parent_pid: int) -> None:
    """Exit when the parent does. A parent that is killed cannot stop its workers."""
    while os.getppid() == parent_pid or os.name == "nt":
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _run_worker_chunk(jobs: Sequence[Job]) -> list[TimedResult] | InputError:
    return run_chunk(_worker_pickled_factory, jobs)
