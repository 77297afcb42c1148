"""Runs jobs in this process, or on a pool of workers once that is faster."""

import statistics
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from typing import Any, cast

import cloudpickle
from threadpoolctl import ThreadpoolController

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode
from whyrl.core.errors import InputError, describe_exception
from whyrl.core.progress import show_progress
from whyrl.core.threads import limit_torch_threads
from whyrl.envs.reseeding import preserve_globals
from whyrl.runners.base import IndexedResults, Job, JobRunner, RunnerConfig
from whyrl.runners.branch_groups import group_branches
from whyrl.runners.pool import Pool, TimedResult, run_timed_job, wait_for_chunk
from whyrl.runners.replay import ReplayJob
from whyrl.runners.serial import SerialRunner

#: Unless `workers` is set, the pool starts once the work done plus the work expected takes this long.
STARTUP_SECONDS = 1.0
_MIN_BRANCHES_PER_EPISODE = 3  # on average, for snapshots
_MIN_TIMED_JOBS = 3  # before the mean is used as a forecast: the first job includes imports and warm-up
_CHUNK_SECONDS = 0.1
_MAX_CHUNK_SIZE = 1000
_QUEUED_CHUNKS_PER_WORKER = 4
_TIMEOUT_JOB_COUNT = 1000  # mean job durations that are added to `hang_timeout`


class PooledRunner(JobRunner):
    """Distributes jobs over copies of a serial runner. Results do not depend on where a job ran.

    Args:
        runner: Runs jobs until the pool starts, and is what each worker copies.
        config: The worker count and timeouts.
        create_pool: Takes a pickled factory of serial runners. None keeps every job in this process.
        worker_count: The expected size of the pool.
    """

    def __init__(
        self,
        runner: SerialRunner,
        config: RunnerConfig,
        create_pool: Callable[[bytes], Pool] | None,
        worker_count: int,
    ) -> None:
        self.capabilities = runner.capabilities
        self._runner = runner
        self._config = config
        self._create_pool = create_pool
        self._worker_count = worker_count
        self._pool: Pool | None = None
        self._thread_controller = ThreadpoolController()
        self._total_seconds = 0.0
        self._job_count = 0
        self._step_seconds = 0.0

    def iterate_results(self, jobs: Sequence[Job] | Sequence[Branch], label: str) -> IndexedResults:
        if jobs and isinstance(jobs[0], Branch):
            return self._iterate_branch_results(cast("Sequence[Branch]", jobs), label)
        return self._iterate_job_results(cast("Sequence[Job]", jobs), label)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _iterate_branch_results(self, branches: Sequence[Branch], label: str) -> IndexedResults:
        mean_start = sum(branch.window.start for branch in branches) / len(branches)
        # A group is checked against its whole episode, which costs more than a few branches save.
        shares_prefixes = len(branches) >= _MIN_BRANCHES_PER_EPISODE * len(
            {branch.episode for branch in branches}
        )
        use_snapshots = (
            shares_prefixes and self._step_seconds * mean_start >= self._config.min_snapshot_seconds
        )
        groups = group_branches(branches, self._worker_count, use_snapshots)
        with closing(self._iterate_job_results(groups, label)) as group_results:
            for group_index, results in group_results:
                yield from zip(groups[group_index].indices, results, strict=True)

    def _iterate_job_results(self, jobs: Sequence[Job], label: str) -> IndexedResults:
        step_durations = []
        with show_progress(label, len(jobs), "runs") as bar, closing(self._run_in_order(jobs)) as results:
            for index, (value, seconds) in enumerate(results):
                self._total_seconds += seconds
                self._job_count += 1
                self.mean_job_seconds = max(self._total_seconds / self._job_count, 1e-6)
                if episode := _get_full_episode(jobs[index], value):
                    step_durations.append(seconds / episode.length)
                bar.update()
                yield index, value
        if step_durations:  # the lower median, since the first episode includes imports and compilation
            self._step_seconds = statistics.median_low(step_durations)

    def _run_in_order(self, jobs: Sequence[Job]) -> Generator[TimedResult]:
        finished_count = 0
        # One thread, as in a worker, so that floating-point results are the same.
        with preserve_globals(), limit_torch_threads(), self._thread_controller.limit(limits=1):
            while finished_count < len(jobs) and not self._try_pool(len(jobs) - finished_count):
                yield run_timed_job(jobs[finished_count], self._runner)
                finished_count += 1
        try:
            while finished_count < len(jobs):
                for result in self._run_on_pool(jobs[finished_count:]):
                    yield result
                    finished_count += 1
        except BaseException:
            self.close()  # cancel the chunks that are still queued
            raise

    def _try_pool(self, remaining_count: int) -> bool:
        """Start the pool if that is worthwhile. Return whether it is running."""
        if self._pool is None and self._create_pool and self._should_start_pool(remaining_count):
            try:
                wait_for_chunk(self._ensure_pool().submit([]), None)  # a worker builds its runner
            except Exception as error:
                self.close()
                self._handle_startup_error(error)
        return self._pool is not None

    def _should_start_pool(self, remaining_count: int) -> bool:
        if self._config.workers:
            return True
        expected_seconds = self._total_seconds
        if self._job_count >= _MIN_TIMED_JOBS:
            expected_seconds += remaining_count * self.mean_job_seconds
        return remaining_count > 1 and expected_seconds >= STARTUP_SECONDS

    def _handle_startup_error(self, error: Exception) -> None:
        """Continue in this process, with a note."""
        self._create_pool = None
        self._worker_count = 1
        cause = describe_exception(error, self._runner.environment.secrets)
        self.notes = [f"One core was used: workers cannot copy the agent or environment ({cause})."]

    def _ensure_pool(self) -> Pool:
        if self._pool is None:
            assert self._create_pool is not None
            self._pool = self._create_pool(cloudpickle.dumps(self._runner.create_factory()))
            self._worker_count = self._pool.size
        return self._pool

    def _run_on_pool(self, jobs: Sequence[Job]) -> Iterator[TimedResult]:
        """Yield results in order. If a worker fails, retry the oldest pending chunk and then stop."""
        pool = self._ensure_pool()
        chunks = self._split_chunks(jobs)
        pending: deque[tuple[Sequence[Job], Future]] = deque()
        try:
            while True:
                free_count = _QUEUED_CHUNKS_PER_WORKER * self._worker_count - len(pending)
                for chunk in islice(chunks, free_count):
                    pending.append((chunk, pool.submit(chunk)))
                if not pending:
                    return
                _, future = pending[0]
                yield from wait_for_chunk(future, self._timeout_seconds)
                pending.popleft()
        except pool.worker_errors:
            self.close()
        if pending:
            failed_chunk, _ = pending[0]
            for job in failed_chunk:
                yield self._retry_job(job)

    def _split_chunks(self, jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
        """Yield chunks that shrink toward the end, so that the workers finish together."""
        start = 0
        while start < len(jobs):
            size_by_duration = int(_CHUNK_SECONDS / self.mean_job_seconds) if self._job_count else 1
            size_by_balance = (len(jobs) - start) // (2 * self._worker_count)
            size = max(1, min(size_by_duration, size_by_balance, _MAX_CHUNK_SIZE))
            yield jobs[start : start + size]
            start += size

    def _retry_job(self, job: Job) -> TimedResult:
        """Run `job` alone on the pool, so that a second failure is attributable to it."""
        pool = self._ensure_pool()
        try:
            return wait_for_chunk(pool.submit([job]), self._timeout_seconds)[0]
        except pool.worker_errors as error:
            if isinstance(error, TimeoutError):
                event = f"hung for {self._timeout_seconds:.0f} s"
                advice = "If one episode can take that long, raise `hang_timeout`."
            else:
                event = "crashed"
                advice = "Run that seed with `workers=1` to see why."
            raise InputError(
                f"A worker {event} on {job.description}, and again when that was retried. The environment or "
                f"agent is at fault, or memory ran out. {advice}"
            ) from error

    @property
    def _timeout_seconds(self) -> float | None:
        if not self._config.hang_timeout:
            return None
        return self._config.hang_timeout + _TIMEOUT_JOB_COUNT * self.mean_job_seconds


def _get_full_episode(job: Job, result: Any) -> Episode | None:
    """Return the episode that `job` ran from reset to end, if it ran exactly one."""
    if isinstance(result, Episode):
        return result
    return job.episode if isinstance(job, ReplayJob) else None
