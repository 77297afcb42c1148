"""The result of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from whyrl.evaluation.pairing import Pairing, Verdict
from whyrl.results.result import Result
from whyrl.runners.rendering import VideoClip

#: The titles of the two video clips of a seed.
TITLES = ("Old agent", "New agent")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Two agents on the same seeds, and whether the new one regressed.

    Attributes:
        pairing: The episodes of both agents.
        clips: The two video clips of each rendered seed, by episode index.
        max_drop: The drop in mean return that is allowed.
        max_failure_rise: The rise in the failure rate that is allowed, from 0 to 1.
        notes: Warnings for the user.
        assumptions: What was inferred about the agents and the environment.
    """

    pairing: Pairing
    clips: Mapping[int, Sequence[VideoClip]]
    max_drop: float
    max_failure_rise: float
    notes: Sequence[str]
    assumptions: Sequence[str]

    @property
    def regressed(self) -> bool:
        """Whether the whole interval of a change lies past `max_drop` or `max_failure_rise`."""
        return self.pairing.regressed(self.max_drop, self.max_failure_rise)

    @property
    def verdict(self) -> Verdict:
        """What the episodes show, given `max_drop` and `max_failure_rise`."""
        return self.pairing.get_verdict(self.max_drop, self.max_failure_rise)

    @property
    def verified(self) -> bool:
        """Whether there were enough seeds for a verdict."""
        return self.verdict is not Verdict.TOO_FEW_SEEDS
