"""One finding of `explain` as JSON fields. docs/explain.md describes them."""

from typing import Any

from whyrl.analysis.counterfactual import Fix
from whyrl.analysis.finding import Finding
from whyrl.core.evidence import Status
from whyrl.core.spaces import SpaceSpec
from whyrl.reporting.document import to_json_value
from whyrl.reporting.finding_text import describe_candidate, describe_finding
from whyrl.reporting.tables import serialize_episode
from whyrl.results.study import Study


def serialize_finding(study: Study, finding: Finding) -> dict[str, Any]:
    """Return the JSON fields of `finding`, which belongs to `study`."""
    diagnosis = finding.diagnosis
    profile = finding.risk_profile
    action_spec = study.episodes.action
    lines = describe_finding(study, finding)
    return serialize_episode(finding.episode, finding.failed) | {
        "verified": finding.verified,
        "cause": finding.cause,
        "cause_window": to_json_value(finding.cause_window),
        "cause_status": diagnosis.status if finding.failed else None,
        "cause_evidence": to_json_value(diagnosis.evidence),
        "ending": finding.ending.text,
        "failure_probability": to_json_value(diagnosis.probability),
        "onset": _serialize_onset(finding),
        "onset_features": [
            {
                "feature": study.episodes.observation.get_entry_name(change.feature_index),
                "before": change.before,
                "after": change.after,
            }
            for change in finding.feature_changes
        ],
        "jitter": to_json_value(diagnosis.jitter),
        "verdict": finding.verdict,
        "alternative": _serialize_fix(diagnosis.fix, finding, action_spec) if diagnosis.fix else None,
        "own_actions": _serialize_control(finding),
        "other_fixes": [
            _serialize_fix(fix, finding, action_spec)
            for fix in diagnosis.part_fixes
            if fix is not diagnosis.fix
        ],
        "point_of_no_return": to_json_value(diagnosis.point_of_no_return),
        "critical": to_json_value(finding.critical),
        "critical_status": finding.critical_status,
        "critical_evidence": to_json_value(finding.sensitivity),
        "proof": _serialize_sensitivity_test(finding),
        "member": finding.member,
        "member_effects": finding.blame,
        "features": to_json_value(finding.attributions),
        "features_step": finding.decision_step if finding.attributions else None,
        "importance": finding.explanation.importance.tolist(),
        "risk": to_json_value(profile.risk.round(4)) if profile else None,
        "confused_with": to_json_value(profile.rivals) if profile else None,
        "hazards": [hazard.step for hazard in finding.hazards] if profile else None,
        "flips": to_json_value(finding.flips),
        "group": study.group_numbers.get(finding.episode),
        "headline": lines[0],
        "summary": " ".join(lines),
    }


def _serialize_onset(finding: Finding) -> dict[str, Any] | None:
    onset = finding.diagnosis.onset
    if onset is None:
        return None
    return {**to_json_value(onset.window), "evidence": to_json_value(onset.evidence)}


def _serialize_fix(fix: Fix, finding: Finding, action_spec: SpaceSpec) -> dict[str, Any]:
    candidate = fix.candidate
    evidence = fix.evidence
    member_names = list(action_spec.members or ())
    return {
        **to_json_value(candidate.window),
        "actions": to_json_value(candidate.actions),
        "description": describe_candidate(candidate, finding.episode, action_spec),
        "member": None if candidate.member is None else member_names[candidate.member],
        "value": 1 - evidence.estimate.value if finding.failed else evidence.estimate.value,
        "p_value": evidence.p_value,
        "beats_agent": fix.is_confirmed,
        "evidence": to_json_value(evidence),
        "other_episodes": to_json_value(fix.transfer),
    }


def _serialize_control(finding: Finding) -> dict[str, Any] | None:
    """Return the result of the agent's own actions from the start of the fix, or else from step 0."""
    if fix := finding.diagnosis.fix:
        step = fix.candidate.window.start
        run_count = fix.evidence.sample_count
        value = fix.evidence.control.value
    elif start_evidence := finding.diagnosis.start:
        step = 0
        run_count = start_evidence.sample_count
        value = start_evidence.estimate.value
    else:
        return None
    return {
        "from_step": step,
        "runs": run_count,
        "measure": "success rate" if finding.failed else "mean return",
        "value": 1 - value if finding.failed else value,
    }


def _serialize_sensitivity_test(finding: Finding) -> dict[str, Any] | None:
    """Return the test of this episode's own critical window against random windows, if it was run."""
    evidence = finding.sensitivity
    if evidence is None or evidence.status is Status.UNTESTED:
        return None
    return {
        "critical": to_json_value(evidence.estimate),
        "anywhere": to_json_value(evidence.control),
        "draws": evidence.sample_count,
    }
