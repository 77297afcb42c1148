"""The result of `explain` for one episode."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from whyrl.analysis.attribution import FeatureAttribution
from whyrl.analysis.cause import Cause, Diagnosis
from whyrl.analysis.features import FeatureChange
from whyrl.analysis.hazards import Flip, RiskProfile
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Evidence, Status
from whyrl.envs.known import EndingDescription
from whyrl.explainers.base import Explanation


class Verdict(enum.StrEnum):
    """A coarser summary than the cause, which also covers episodes that did not fail."""

    BETTER_ACTION = "better action"  # a fix was confirmed
    LUCK = "luck"  # the cause is chance
    CRITICAL_WINDOW = "critical window"  # neither, and there is a critical window
    NO_STEP = "no step stands out"


@dataclass(frozen=True, eq=False)
class Finding:
    """The result of `explain` for one episode. The field of an experiment that was not run is None.

    Attributes:
        episode: The episode.
        failed: Whether the failure rule holds for it.
        ending: How it ended.
        explanation: The explainer's importance for each step, and its best window.
        verified: The episode replayed, and was branched in the simulator.
        diagnosis: The cause of a failure, and the fix.
        critical: The window to which the return is most sensitive. None unless it differs from others.
        critical_status: The result of the test of that window.
        sensitivity: The test of the explainer's window against random ones.
        blame: For a team, each member's effect on the return in `critical`.
        feature_changes: The features that changed unusually at the onset.
        attributions: The features behind the decision at `decision_step`.
        risk_profile: The effect of observation noise on each decision.
        flips: The flips that were tested as hazards.
    """

    episode: Episode
    failed: bool
    ending: EndingDescription
    explanation: Explanation
    verified: bool = False
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    critical: Window | None = None
    critical_status: Status = Status.UNTESTED
    sensitivity: Evidence | None = None
    blame: Mapping[str, float] | None = None
    feature_changes: Sequence[FeatureChange] = ()
    attributions: Sequence[FeatureAttribution] = ()
    risk_profile: RiskProfile | None = None
    flips: Sequence[Flip] | None = None

    def __repr__(self) -> str:
        return f"Finding({self.episode.name}: cause={self.cause}, cause_window={self.cause_window})"

    @property
    def cause(self) -> Cause | None:
        """The class of the failure, or None if the episode did not fail."""
        return self.diagnosis.cause or (Cause.UNDETERMINED if self.failed else None)

    @property
    def cause_window(self) -> Window | None:
        """The steps in which the cause lies, if it is localized."""
        return self.diagnosis.window

    @property
    def decision_step(self) -> int | None:
        """The step to attribute: the first that a mistake's fix changes, or else the first critical one."""
        fix = self.diagnosis.confirmed_fix
        if self.cause is not Cause.MISTAKE or fix is None:
            return self.critical.start if self.critical else None
        window = fix.candidate.window
        actions = fix.candidate.actions
        if actions is None or actions.ndim > 1 or fix.candidate.member is not None:
            return window.start
        return window.start + int((self.episode.actions[slice(*window)] != actions[0]).argmax())

    @property
    def hazards(self) -> list[Flip]:
        """The flips that were confirmed to be harmful."""
        return [flip for flip in self.flips or () if flip.evidence.is_confirmed]

    @property
    def member(self) -> str | None:
        """The team member with the largest effect on the return in `critical`. None if no member has one."""
        if not self.blame or not any(self.blame.values()):
            return None
        return max(self.blame, key=self.blame.__getitem__)

    @property
    def verdict(self) -> Verdict:
        """The strongest statement that the experiments support."""
        if self.diagnosis.confirmed_fix:
            return Verdict.BETTER_ACTION
        if self.cause is Cause.CHANCE:
            return Verdict.LUCK
        return Verdict.CRITICAL_WINDOW if self.critical else Verdict.NO_STEP


def sort_worst_first(findings: Sequence[Finding]) -> list[int]:
    """Return the indices of tested failures, other failures and the rest, each by ascending return."""

    def get_priority(index: int) -> tuple[bool, bool, float]:
        finding = findings[index]
        return not finding.failed, finding.diagnosis.status is Status.UNTESTED, finding.episode.total_reward

    return sorted(range(len(findings)), key=get_priority)
