"""The interface of a pool of workers, and the function that each worker runs."""

import pickle
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from whyrl.core.errors import InputError
from whyrl.runners.base import Job
from whyrl.runners.serial import SerialRunner


class Pool(Protocol):
    """Workers that each hold a copy of one `SerialRunner`."""

    #: The number of workers.
    size: int
    #: What a future raises when its worker has crashed or hung.
    worker_errors: tuple[type[BaseException], ...]

    def submit(self, jobs: Sequence[Job]) -> Future:
        """Queue a chunk of jobs. The future holds the return value of `run_chunk`."""

    def close(self) -> None:
        """Stop every job that is queued or running."""


class TimedResult(NamedTuple):
    value: Any
    seconds: float


def run_timed_job(job: Job, runner: SerialRunner) -> TimedResult:
    """Return the result of `job` and its wall-clock duration."""
    start_time = time.perf_counter()
    value = job.run(runner)
    return TimedResult(value, time.perf_counter() - start_time)


def run_chunk(pickled_factory: bytes, jobs: Sequence[Job]) -> list[TimedResult] | InputError:
    """Run `jobs` in a worker, on the runner that `pickled_factory` creates.

    An InputError is returned and not raised, so that the pool does not wrap it in a remote traceback.
    """
    try:
        runner = _load_runner(pickled_factory)
        return [run_timed_job(job, runner) for job in jobs]
    except InputError as error:
        return error


def wait_for_chunk(future: Future, timeout_seconds: float | None) -> list[TimedResult]:
    """Return the results of a submitted chunk, or raise the InputError that it returned."""
    results = future.result(timeout_seconds)
    if isinstance(results, InputError):
        raise results
    return results


@lru_cache(maxsize=2)
def _load_runner(pickled_factory: bytes) -> SerialRunner:
    return pickle.loads(pickled_factory)()  # the bytes come from the parent process, never from a file
