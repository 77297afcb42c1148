"""Counts the simulator runs and steps that an analysis has spent."""

from collections.abc import Sequence

from whyrl.core.branch import Branch, BranchResult, BranchRunner
from whyrl.core.episode import Episode


class CountingRunner(BranchRunner):
    """Wraps `runner`. A branch counts at its full length, even if a snapshot or the cache shortened it.

    Attributes:
        branches: The number of branches and replays.
        steps: Their total length.
    """

    def __init__(self, runner: BranchRunner) -> None:
        self._runner = runner
        self.capabilities = runner.capabilities
        self.branches = 0
        self.steps = 0

    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        results = self._runner.run_branches(branches, label)
        self.branches += len(results)
        self.steps += sum(result.ending.length for result in results)
        return results

    def count_replays(self, episodes: Sequence[Episode]) -> None:
        """Count one run of each episode."""
        self.branches += len(episodes)
        self.steps += sum(episode.length for episode in episodes)
