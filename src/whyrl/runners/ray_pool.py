"""A pool of workers on a running Ray cluster."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from whyrl.core.errors import InputError, describe_exception, needs_extra
from whyrl.runners.base import Job, RunnerConfig
from whyrl.runners.pool import run_chunk
from whyrl.runners.serial import SerialRunner
from whyrl.runners.workers import PooledRunner


def create_ray_runner(runner: SerialRunner, config: RunnerConfig) -> PooledRunner | None:
    """Return a runner that uses the cluster at `config.ray`, or None if that is not set."""
    if not config.ray:
        return None
    if runner.environment.is_instance:
        raise InputError(
            f"`ray={config.ray!r}` cannot copy an environment that is already built. "
            "Pass its id or a factory as `env`."
        )
    return RayRunner(runner, config, partial(RayPool, address=config.ray), worker_count=1)


class RayRunner(PooledRunner):
    """Sends every job to the cluster, and never falls back to this process."""

    def _should_start_pool(self, remaining_count: int) -> bool:
        return True

    def _handle_startup_error(self, error: Exception) -> None:
        if isinstance(error, InputError):
            raise error
        cause = describe_exception(getattr(error, "cause", None) or error)
        raise InputError(
            f"Ray's workers cannot copy the agent or environment ({cause}). Install its code on every node."
        ) from error


class RayPool:
    """Joins a cluster, and never starts one.

    Args:
        pickled_factory: A pickled function that returns a worker's `SerialRunner`.
        address: The cluster's HOST:PORT, or "auto".
    """

    def __init__(self, pickled_factory: bytes, address: str) -> None:
        with needs_extra("ray", "`ray`"):
            import ray
        if address == "local":
            raise InputError(
                "`ray='local'` would start a cluster, and whyrl only joins one that is already running. "
                "Give its HOST:PORT, or auto."
            )
        try:
            if not ray.is_initialized():
                os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise InputError(
                f"Cannot join a Ray cluster with `ray={address!r}` ({describe_exception(error)}). Start it."
            ) from error
        self.size = max(1, int(ray.cluster_resources().get("CPU", 1)))
        self.worker_errors: tuple[type[BaseException], ...] = (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            TimeoutError,
        )
        self._ray = ray
        self._factory_reference = ray.put(pickled_factory)
        self._remote_function = ray.remote(max_retries=1)(run_chunk)
        self._pending_tasks: set[Any] = set()

    def submit(self, jobs: Sequence[Job]) -> Future:
        task = self._remote_function.remote(self._factory_reference, jobs)
        self._pending_tasks.add(task)
        future = task.future()
        future.add_done_callback(lambda _: self._pending_tasks.discard(task))
        return future

    def close(self) -> None:
        for task in list(self._pending_tasks):
            self._ray.cancel(task, force=True)
