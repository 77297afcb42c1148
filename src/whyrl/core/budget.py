"""Limits on what an analysis may simulate."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from whyrl.core.branch import Branch, BranchResult, BranchRunner


class BudgetExhaustedError(Exception):
    """A batch of branches does not fit in the budget. The analysis that catches it keeps what it has."""


@dataclass(frozen=True)
class Budget:
    """An allowance that is passed down. Each limit is infinite by default.

    Attributes:
        branches: Simulator runs.
        steps: Simulator steps. A branch costs its whole length, even where a snapshot skips its prefix,
            so that results do not depend on how it was run.
        deadline: The `time.monotonic()` value after which no batch starts.
    """

    branches: float = math.inf
    steps: float = math.inf
    deadline: float = math.inf

    def scale(self, fraction: float) -> Budget:
        """Return `fraction` of the branches and steps, with the same deadline."""
        return replace(self, branches=self.branches * fraction, steps=self.steps * fraction)

    def spend(self, branches: float, steps: float = 0) -> Budget:
        """Return what remains after `branches` runs that took `steps` steps in total."""
        return replace(self, branches=self.branches - branches, steps=self.steps - steps)

    def limit_to(self, other: Budget) -> Budget:
        """Return the stricter of each limit."""
        return Budget(
            min(self.branches, other.branches),
            min(self.steps, other.steps),
            min(self.deadline, other.deadline),
        )

    def count_branches(self, branch_length: float, limit: int) -> int:
        """Return how many branches of `branch_length` steps fit, up to `limit`."""
        if time.monotonic() >= self.deadline:
            return 0
        return int(max(0, min(self.branches, self.steps / branch_length, limit)))


class BudgetedRunner(BranchRunner):
    """Charges each batch to `remaining`, and to any budgeted runner that it wraps."""

    def __init__(self, runner: BranchRunner, budget: Budget) -> None:
        self._runner = runner
        self.capabilities = runner.capabilities
        self.remaining: Budget = budget
        if isinstance(runner, BudgetedRunner):
            self.remaining = budget.limit_to(runner.remaining)

    def allocate(self, fraction: float) -> BudgetedRunner:
        """Return a runner for one stage, limited to `fraction` of what remains."""
        return BudgetedRunner(self, self.remaining.scale(fraction))

    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        """Raise BudgetExhaustedError unless the batch fits. Its steps are known only once it has run, so
        the last batch may exceed the step limit."""
        self.capabilities.require_support(branches)
        if self.remaining.count_branches(1, len(branches)) < len(branches):
            raise BudgetExhaustedError
        results = self._runner.run_branches(branches, label)
        self.branches += len(results)
        self.remaining = self.remaining.spend(len(results), sum(result.ending.length for result in results))
        return results
