"""The runner interfaces that the searches in this package depend on, in place of `Simulator`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from whyrl.core.branch import Branch, BranchResult
from whyrl.core.episode import Episode


class StepCountingRunner(Protocol):
    """A branch runner that counts the simulator steps it has spent."""

    @property
    def steps(self) -> int: ...

    def run_branches(self, branches: Sequence[Branch], label: str = ...) -> list[BranchResult]: ...


class QueryableRunner(StepCountingRunner, Protocol):
    """A branch runner whose agent can also be queried outside an episode."""

    def predict_actions(self, states: np.ndarray, masks: np.ndarray | None, /) -> np.ndarray: ...


def record_branches(
    runner: StepCountingRunner, branches: Sequence[Branch], label: str = "Branching"
) -> list[Episode]:
    """Run `branches` and return the whole episode of each, in order. `label` names the progress bar."""
    results = runner.run_branches([branch._replace(keep=True) for branch in branches], label)
    return [result.episode for result in results if result.episode]
