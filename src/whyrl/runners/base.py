"""The interface between `Simulator` and the runners that execute its jobs."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from whyrl.core.branch import Branch, BranchResult, BranchRunner
from whyrl.core.episode import Episode
from whyrl.io.memmap import move_images_to_disk
from whyrl.runners.serial import SerialRunner

#: Yields (index of a job, its result) as each job finishes, in any order.
IndexedResults = Generator[tuple[int, Any]]


class Job(Protocol):
    """A picklable unit of work. Its result does not depend on the process that runs it."""

    @property
    def description(self) -> str:
        """What an error message calls the job, such as "seed 5"."""

    def run(self, runner: SerialRunner) -> Any:
        """Return the result, using the environment and agent of `runner`."""


@dataclass(frozen=True)
class RunnerConfig:
    """How jobs are executed. No field changes a result.

    Attributes:
        workers: The number of local processes. None uses every core, once there is enough work.
        ray: The address of a running Ray cluster.
        hang_timeout: Seconds, beyond 1000 times the mean job, after which a worker has hung. 0: no limit.
        min_snapshot_seconds: The least mean duration of a prefix for which branches share snapshots.
    """

    workers: int | None
    ray: str | None
    hang_timeout: int
    min_snapshot_seconds: float


class JobRunner(BranchRunner):
    """Runs batches of branches or of other jobs. A subclass implements `iterate_results`."""

    #: Sentences for the user about how the jobs were run.
    notes: Sequence[str] = ()
    #: The mean duration of a job so far, or 0 if that is not measured.
    mean_job_seconds: float = 0.0

    @abstractmethod
    def iterate_results(self, jobs: Sequence[Job] | Sequence[Branch], label: str) -> IndexedResults:
        """Run `jobs`, which are all of one type. `label` names the progress bar."""

    def run_jobs(self, jobs: Sequence[Job] | Sequence[Branch], label: str) -> list[Any]:
        """Return the result of each job, in order. Image observations are moved to disk as they arrive."""
        results: list[Any] = [None] * len(jobs)
        with closing(self.iterate_results(jobs, label)) as indexed_results:
            for index, result in indexed_results:
                results[index] = move_images_to_disk(result) if isinstance(result, Episode) else result
        return results

    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        return self.run_jobs(branches, label)

    def close(self) -> None:
        """Release any workers. A later batch must start new ones from the serial runner's current mode."""
