"""The paired comparison of two agents on the same seeds, by return and by failure rate."""

import enum
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whyrl.core.episode import Ending, Episode, Episodes
from whyrl.core.evidence import Estimate
from whyrl.core.failure import FailureRule
from whyrl.stats.paired import MIN_PAIR_COUNT, TAIL_PROBABILITY, estimate_mean, estimate_rate_change

#: The highest probability of reporting a regression, or a gain, between equal agents: one tail for the
#: return and one for the failure rate.
FALSE_POSITIVE_RATE = 2 * TAIL_PROBABILITY
_ROUNDING_TOLERANCE = float(np.finfo(np.float32).eps)


class Verdict(enum.StrEnum):
    """The new agent's performance relative to the old one. See `Pairing.get_verdict`."""

    TOO_FEW_SEEDS = "too_few_seeds"
    REGRESSED = "regressed"
    WORSE_WITHIN_THRESHOLDS = "worse_within_thresholds"
    BETTER = "better"
    IDENTICAL = "identical"
    NOT_CONFIRMED = "not_confirmed"


@dataclass(frozen=True)
class PenalizedReturn:
    """An objective that combines return and failure: the return, minus `penalty` if the episode failed.

    Attributes:
        rule: Decides whether an episode failed.
        penalty: The cost of a failure, usually one standard deviation of the returns.
    """

    rule: FailureRule
    penalty: float

    def __call__(self, ending: Ending) -> float:
        return ending.total_reward - self.penalty if self.rule(ending) else ending.total_reward

    def create(self, episodes: Episodes) -> np.ndarray:
        """Return the objective of each of `episodes`, of shape (episodes,)."""
        return np.array([self(episode.ending) for episode in episodes])


@dataclass(frozen=True, eq=False)
class Pairing:
    """The episodes of two agents, in the same order of seeds.

    Attributes:
        old: The baseline agent's episodes.
        new: The other agent's episodes.
        rule: Decides whether an episode failed.
        attempt_count: The number of comparisons that may each report a gain, for a Bonferroni correction.
    """

    old: Episodes
    new: Episodes
    rule: FailureRule
    attempt_count: int = 1

    @cached_property
    def failed(self) -> np.ndarray:
        """Whether each episode failed, of shape (2, episodes): `old` in row 0, and `new` in row 1."""
        return np.array([[self.rule(episode.ending) for episode in side] for side in (self.old, self.new)])

    @cached_property
    def return_differences(self) -> np.ndarray:
        """New minus old. A difference that storing the rewards as float32 could cause counts as zero."""
        differences = self.new.returns - self.old.returns
        magnitudes = np.array([np.abs(episode.rewards).sum() for episode in self.old])
        return np.where(np.abs(differences) <= _ROUNDING_TOLERANCE * magnitudes, 0.0, differences)

    @cached_property
    def return_change(self) -> Estimate:
        """The change in mean return, new minus old."""
        return estimate_mean(self.return_differences)

    @cached_property
    def failure_change(self) -> Estimate:
        """The change in failure rate, new minus old."""
        return estimate_rate_change(len(self.broken), len(self.fixed), len(self.old))

    @property
    def fixed(self) -> list[int]:
        """The indices of the episodes that failed in `old` only."""
        return np.flatnonzero(self.failed[0] & ~self.failed[1]).tolist()

    @property
    def broken(self) -> list[int]:
        """The indices of the episodes that failed in `new` only."""
        return np.flatnonzero(~self.failed[0] & self.failed[1]).tolist()

    @cached_property
    def improved(self) -> bool:
        """Whether return or failure rate has a confirmed gain, and neither is worse on average."""
        tail_probability = TAIL_PROBABILITY / self.attempt_count
        gain = estimate_mean(self.return_differences, tail_probability)
        failures = estimate_rate_change(len(self.broken), len(self.fixed), len(self.old), tail_probability)
        return gain.value >= 0 and failures.value <= 0 and (gain.low > 0 or failures.high < 0)

    def regressed(self, max_drop: float, max_failure_rise: float) -> bool:
        """Return whether the whole interval of either change lies past its threshold."""
        return self.return_change.high < -max_drop or self.failure_change.low > max_failure_rise

    def get_verdict(self, max_drop: float, max_failure_rise: float) -> Verdict:
        """Return what the episodes show, given the allowed drop in mean return and rise in failure rate."""
        if self.regressed(max_drop, max_failure_rise):
            return Verdict.REGRESSED
        if self.regressed(0, 0):
            return Verdict.WORSE_WITHIN_THRESHOLDS
        if self.improved:
            return Verdict.BETTER
        if len(self.old) <= MIN_PAIR_COUNT:  # at that count, no change in the failure rate can be confirmed
            return Verdict.TOO_FEW_SEEDS
        if all(np.array_equal(old.actions, new.actions) for old, new in zip(self.old, self.new, strict=True)):
            return Verdict.IDENTICAL
        return Verdict.NOT_CONFIRMED

    @cached_property
    def indices_by_change(self) -> list[int]:
        """Episode indices: `broken`, `fixed` and the rest, each by descending absolute change in return."""
        change = np.abs(self.new.returns - self.old.returns)
        old_failed, new_failed = self.failed
        return np.lexsort((-change, old_failed, old_failed == new_failed)).tolist()


def find_first_difference(old: Episode, new: Episode) -> int | None:
    """Return the first step at which the actions of `old` and `new` differ, or None if there is none."""
    length = min(old.length, new.length)
    differs = (old.actions[:length] != new.actions[:length]).reshape(length, -1).any(axis=1)
    return int(differs.argmax()) if differs.any() else None
