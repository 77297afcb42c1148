"""The result of `bench --surrogates`: table 1 and figure 2 of the BET paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whyrl.core.episode import Episodes
from whyrl.core.evidence import Estimate
from whyrl.results.result import Result


class SurrogateScore(NamedTuple):
    """How one policy performed. The teacher has no `agreement`, `size` or `fit_seconds`.

    Attributes:
        method: The name of the surrogate, or of the teacher.
        mean_return: The mean return on new seeds.
        win_rate: The fraction of those episodes that did not fail, or None with no failure rule.
        agreement: The fraction of unseen steps at which it takes the teacher's action.
        size: The model's size, with its unit.
        fit_seconds: The time that fitting took.
    """

    method: str
    mean_return: Estimate
    win_rate: Estimate | None
    agreement: Estimate | None = None
    size: str | None = None
    fit_seconds: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class SurrogateBenchmarkResult(Result):
    """The return and agreement of each surrogate, beside its teacher's return.

    Attributes:
        entries: The teacher's score, then each surrogate's.
        episodes: The teacher's recorded episodes.
        is_binned: Whether agreement is measured on bins of actions.
        played: The number of new seeds that each policy ran.
        failure: The expression of the failure rule, or None if there is no rule.
        random_state: The seed of the benchmark.
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
    """

    entries: Sequence[SurrogateScore]
    episodes: Episodes
    is_binned: bool
    played: int
    failure: str | None
    random_state: int
    notes: Sequence[str]
    assumptions: Sequence[str]

    @property
    def teacher_entry(self) -> SurrogateScore:
        """The score of the agent that the surrogates copy."""
        return self.entries[0]

    @property
    def best_entry(self) -> SurrogateScore:
        """The score of the surrogate with the highest agreement."""
        agreements = {index: entry.agreement for index, entry in enumerate(self.entries) if entry.agreement}
        return self.entries[max(agreements, key=agreements.__getitem__)]
