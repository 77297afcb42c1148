"""The result of `explain`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from whyrl.analysis.cause import Cause
from whyrl.analysis.failure_groups import FailureGroup, GroupRule, fit_group_rule
from whyrl.analysis.failure_model import FailureModel
from whyrl.analysis.finding import Finding, sort_worst_first
from whyrl.core.episode import Episode, Episodes
from whyrl.core.evidence import Status
from whyrl.core.failure import FailureRule
from whyrl.evaluation.fidelity import Fidelity
from whyrl.results.finding_details import classify_cause
from whyrl.results.result import Result
from whyrl.runners.rendering import VideoClip

#: The titles of an episode's video clips.
RECORDED_TITLE = "What happened"
COUNTERFACTUAL_TITLE = "What would have worked"


@dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """A finding for each episode, and how the findings were reached.

    Attributes:
        episodes: The episodes that were explained.
        rule: The failure rule.
        method: The name of the explainer.
        random_state: The seed of the experiments.
        findings: One for each of `episodes`, in the same order.
        groups: The failures, grouped by how they ended.
        budget: The limit on simulator branches, as the user gave it.
        branches: The simulator branches that were run.
        simulator_steps: The simulator steps that were run.
        is_open_loop: Whether branches continued with the logged actions, because no agent was given.
        logs_method: The explainer behind the findings that are not verified.
        failure_model: The model behind the failure probability of those findings.
        bet: The small BET behind the risk, if one was fitted.
        fit: How well the model of returns predicted held-out episodes.
        fidelity: The fidelity of the explainer's windows, then that of the controls.
        clips: The video clips of each rendered episode: the recording, then any counterfactual.
        notes: Warnings for the user.
        assumptions: What was inferred about the source.
        risk_description: The sentence that defines risk, if risk was measured.
    """

    episodes: Episodes
    rule: FailureRule
    method: str
    random_state: int
    findings: Sequence[Finding] = ()
    groups: Sequence[FailureGroup] = ()
    budget: int | None = None
    branches: int = 0
    simulator_steps: int = 0
    is_open_loop: bool = False
    logs_method: str | None = None
    failure_model: FailureModel | None = None
    bet: Any = None
    fit: Mapping[str, Any] | None = None
    fidelity: Sequence[Fidelity] = ()
    clips: Mapping[Episode, Sequence[VideoClip]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    risk_description: str | None = None

    @property
    def failure(self) -> str | None:
        """The expression of the failure rule, or None if there is no rule."""
        return self.rule.expression

    @property
    def verified(self) -> bool:
        """Whether every episode replayed, and was branched in the simulator."""
        return all(finding.verified for finding in self.findings)

    @property
    def headline(self) -> str:
        """One sentence on the worst episode, after an overview if there are several episodes."""
        return self._get_renderer().format_headline(self)

    @cached_property
    def sorted_findings(self) -> list[Finding]:
        """The findings, worst first."""
        return [self.findings[index] for index in sort_worst_first(self.findings)]

    @property
    def budget_limited_findings(self) -> list[Finding]:
        """The failures for which the budget ran out before a cause was found, worst first."""
        return [
            finding
            for finding in self.sorted_findings
            if finding.failed
            and finding.verified
            and (finding.diagnosis.status is Status.UNTESTED or finding.diagnosis.is_budget_limited)
        ]

    @cached_property
    def group_numbers(self) -> dict[Episode, int]:
        """The number of each failed episode's group, counted from 1."""
        return {episode: number for number, group in enumerate(self.groups, 1) for episode in group.episodes}

    def count_claims(self) -> dict[str, dict[Status, int]]:
        """Return how many "causes", "critical_windows" and "hazards" have each status."""
        statuses_by_kind = {
            "causes": [finding.diagnosis.status for finding in self.findings if finding.failed],
            "critical_windows": [finding.critical_status for finding in self.findings],
            "hazards": [flip.evidence.status for finding in self.findings for flip in finding.flips or ()],
        }
        return {
            kind: {status: statuses.count(status) for status in Status}
            for kind, statuses in statuses_by_kind.items()
        }

    def count_causes(self, group: FailureGroup) -> Counter[Cause | Status | None]:
        """Return how many episodes of `group` have each result of `classify_cause`."""
        return Counter(classify_cause(self._findings_by_episode[episode]) for episode in group.episodes)

    def fit_critical_rule(self, group: FailureGroup) -> GroupRule | None:
        """Return a rule on the state at the start of the critical window, which separates `group` from the
        other episodes. It is None if no episode of `group` has a critical window."""
        findings = [finding for finding in self.findings if finding.critical]
        members = set(group.episodes)
        member_indices = [index for index, finding in enumerate(findings) if finding.episode in members]
        if not member_indices:
            return None
        states = [finding.episode.states[finding.explanation.window.start] for finding in findings]
        return fit_group_rule(np.array(states, float), member_indices)

    @cached_property
    def _findings_by_episode(self) -> dict[Episode, Finding]:
        return {finding.episode: finding for finding in self.findings}
