"""The result of `audit`."""

from collections.abc import Sequence
from dataclasses import dataclass

from whyrl.core.episode import Episodes
from whyrl.repairs.reward_defects import DefectKind, RewardDefect
from whyrl.results.result import Result
from whyrl.runners.rendering import VideoClip

#: For each kind of defect that has a second run (`RewardDefect.other`), the title of that run's clip.
OTHER_RUN_TITLES = {
    DefectKind.IDLE_PAY: "Without that step",
    DefectKind.TRAP: "With one other action",
    DefectKind.OUTSCORED: "The best success",
}


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """The defects that were found in a reward function.

    Attributes:
        episodes: The recorded episodes from which the search started.
        findings: The confirmed defects, at most one of each kind.
        unconfirmed_kinds: The kinds that some run suggested, and that fresh noise did not confirm.
        clips: For each finding, the video clips of its runs.
        goal: The failure rule that holds when the goal is missed, or None if no goal is known.
        runs: The number of runs with which the reward was probed.
        random_state: The seed of the search.
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
    """

    episodes: Episodes
    findings: Sequence[RewardDefect]
    unconfirmed_kinds: Sequence[DefectKind]
    clips: Sequence[Sequence[VideoClip]]
    goal: str | None
    runs: int
    random_state: int
    notes: Sequence[str]
    assumptions: Sequence[str]

    @property
    def verified(self) -> bool:
        """Whether the reward could be audited, which takes a goal other than the return."""
        return self.goal is not None
