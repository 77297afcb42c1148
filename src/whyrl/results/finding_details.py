"""Which parts of a finding are worth reporting, and in what order."""

import numpy as np

from whyrl.analysis.attribution import FeatureAttribution
from whyrl.analysis.candidates import Candidate
from whyrl.analysis.cause import Cause
from whyrl.analysis.finding import Finding
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Status
from whyrl.core.spaces import SpaceSpec

MAX_ATTRIBUTION_COUNT = 3
_MIN_ATTRIBUTION_WEIGHT = 0.05


def classify_cause(finding: Finding) -> Cause | Status | None:
    """Return the cause of `finding`, `Status.UNTESTED` for an untested failure, or None for no failure."""
    if finding.cause is not None and finding.diagnosis.status is Status.UNTESTED:
        return Status.UNTESTED
    return finding.cause


def get_failure_window(finding: Finding) -> Window | None:
    """Return when `finding` went wrong: its cause's window, or else the onset that the logs predict."""
    if finding.cause_window:
        return finding.cause_window
    onset = finding.diagnosis.onset
    return onset.window if onset and not finding.verified else None


def select_attributions(finding: Finding) -> list[FeatureAttribution]:
    """Return the strongest attributions of `finding`, or none if it failed other than by a mistake."""
    if finding.cause not in (None, Cause.MISTAKE):
        return []
    strongest = finding.attributions[:MAX_ATTRIBUTION_COUNT]
    return [attribution for attribution in strongest if attribution.weight >= _MIN_ATTRIBUTION_WEIGHT]


def find_changed_entries(candidate: Candidate, episode: Episode, action_spec: SpaceSpec) -> list[int]:
    """Return the indices of the action entries that `candidate` changes, the largest mean change first.

    Args:
        candidate: An intervention that replaces the actions in a window.
        episode: The recorded episode that it changes.
        action_spec: The action space.
    """
    assert candidate.actions is not None
    recorded = action_spec.select_member(episode.actions[slice(*candidate.window)], candidate.member)
    rows = np.minimum(np.arange(len(recorded)), len(candidate.actions) - 1)  # the last action is held
    differences = candidate.actions[rows] - recorded.astype(float)
    changes = np.abs(differences).reshape(len(recorded), -1).mean(axis=0)
    return [entry for entry in np.argsort(-changes, kind="stable").tolist() if changes[entry] > 0]
