"""One finding of `explain` as sentences, which the text, the JSON and the page all use."""

from dataclasses import replace

from whyrl.analysis.candidates import Candidate
from whyrl.analysis.cause import Cause, Diagnosis
from whyrl.analysis.counterfactual import Fix
from whyrl.analysis.finding import Finding
from whyrl.analysis.reruns import JITTER_FRACTION
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.evidence import Estimate, Evidence, Source, Status
from whyrl.core.spaces import SpaceSpec
from whyrl.reporting.sentences import (
    capitalize_first_letter,
    format_actions,
    format_count,
    format_number,
    format_state,
    format_steps,
)
from whyrl.results.finding_details import find_changed_entries, select_attributions
from whyrl.results.study import Study

_CAUSE_PHRASES = {
    Cause.MISTAKE: "by a mistake",
    Cause.CHANCE: "by chance",
    Cause.SYSTEMATIC: "systematically, not at any one step",
    Cause.INITIAL_STATE: "from an initial state that predicts failure",
}
#: What varied between reruns.
_VARIATION_PHRASES = {
    Source.FRESH_NOISE: "with fresh noise",
    Source.JITTER: f"with fresh noise and {JITTER_FRACTION:.0%} action jitter",
    Source.DETERMINISTIC: "which were identical",
}


def format_finding_headline(study: Study, finding: Finding) -> str:
    """Return the cause of `finding`, its window and how the episode ended. `finding` belongs to `study`."""
    diagnosis = finding.diagnosis
    name = capitalize_first_letter(finding.episode.name)
    ending = finding.ending.text
    qualifier = " (open-loop)" if study.is_open_loop else ""
    if finding.cause is None:
        subject = name if study.failure is None else f"{name} did not fail: it"
        return f"{subject} {ending}, with return {format_number(finding.episode.total_reward)}."
    if finding.cause in _CAUSE_PHRASES:
        location = f" at {format_steps(diagnosis.window)}" if diagnosis.window else ""
        if finding.cause is Cause.CHANCE and diagnosis.is_random_event:
            location = f", through a random event{location}"
        return f"{name} failed {_CAUSE_PHRASES[finding.cause]}{location}{qualifier}: it {ending}."
    if diagnosis.status is Status.UNTESTED:
        text = f"{name} failed: it {ending}."
        if diagnosis.onset:
            text += f" Failure became predictable at {format_steps(diagnosis.onset.window)}."
        return f"{text} The cause was not tested."
    return f"{name} failed for an undetermined cause{qualifier}: it {ending}."


def describe_finding(study: Study, finding: Finding) -> list[str]:
    """Return the headline of `finding`, then a line per piece of evidence. `finding` belongs to `study`."""
    episodes = study.episodes
    control_name = "the logged actions" if study.is_open_loop else "the agent's own actions"
    return [
        format_finding_headline(study, finding),
        *_describe_probability(finding, episodes.observation),
        *_describe_fix(finding, episodes, control_name),
        *_describe_cause(finding.diagnosis),
        *_describe_sensitivity(finding, episodes),
        *_describe_attributions(finding),
        *_describe_hazards(finding, episodes.action),
    ]


def describe_candidate(candidate: Candidate, episode: Episode, action_spec: SpaceSpec) -> str:
    """Return the actions that an intervention takes.

    Args:
        candidate: An intervention that replaces the actions in a window.
        episode: The recorded episode that it changes.
        action_spec: The action space.
    """
    assert candidate.actions is not None
    is_continuous_vector = action_spec.size > 1 and not action_spec.discrete.any()
    if candidate.member is None and is_continuous_vector and not candidate.actions.any():
        return "zero on every action entry"
    entries = find_changed_entries(candidate, episode, action_spec) or None
    return format_actions(candidate.actions, action_spec, candidate.member, entries)


def _describe_probability(finding: Finding, observation_spec: SpaceSpec) -> list[str]:
    if onset := finding.diagnosis.onset:
        evidence = onset.evidence
        basis = "learned from the logs; the failure may have been decided earlier"
        if evidence.source is not Source.HELD_OUT:
            basis = f"{evidence.sample_count} reruns before and after, {_VARIATION_PHRASES[evidence.source]}"
        line = (
            f"When: the failure probability rose from {evidence.control.value:.0%} to "
            f"{evidence.estimate.value:.0%} at {format_steps(onset.window)} ({basis})."
        )
        changes = ", ".join(
            f"{observation_spec.get_entry_name(change.feature_index)} "
            f"from {format_number(change.before)} to {format_number(change.after)}"
            for change in finding.feature_changes
        )
        return [f"{line} What changed most there: {changes}." if changes else line]
    start_evidence = finding.diagnosis.start
    if start_evidence is None:
        return []
    if start_evidence.source is Source.DETERMINISTIC:
        return ["When: every rerun from any step repeats the failure exactly, so they count as one sample."]
    return [
        f"When: the failure probability was {_format_probability(start_evidence.estimate)} at step 0, over "
        f"{start_evidence.sample_count} reruns {_VARIATION_PHRASES[start_evidence.source]}. "
        "No later window was shown to raise it."
    ]


def _describe_fix(finding: Finding, episodes: Episodes, control_name: str) -> list[str]:
    """`control_name` is what the fix was compared with, such as "the logged actions"."""
    fix = finding.diagnosis.fix
    candidate_count = finding.diagnosis.candidate_count
    candidates = format_count(candidate_count, "change")
    if fix is None:
        goal = "lower the failure probability" if finding.failed else "raise the return"
        return [f"Of {candidates} of action tried, none was shown to {goal}."] if candidate_count else []
    actions = describe_candidate(fix.candidate, finding.episode, episodes.action)
    change = f"{actions} at {format_steps(fix.candidate.window)}"
    effect = _describe_effect(fix.evidence, finding.failed, control_name)
    if not fix.evidence.is_confirmed:
        return [f"No fix was confirmed among {candidates} of action. The best was {change}: it {effect}."]
    if not fix.is_confirmed:
        reason = "There were too few other episodes to rule out hindsight."
        if fix.transfer:
            reason = f"That is hindsight. {_describe_transfer(fix, finding.failed)}"
        return [f"No fix was confirmed. In this episode alone, {change} {effect}. {reason}"]
    heading = "What would have worked" if finding.failed else "What would have worked better"
    recorded_actions = _format_replaced_actions(fix.candidate, finding.episode, episodes.action)
    lines = [f"{heading}: {change}, where it chose {recorded_actions}. That {effect}."]
    if not episodes.action.members:
        step = fix.candidate.window.start
        if finding.cause is Cause.MISTAKE and finding.decision_step is not None:
            step = finding.decision_step
        state = format_state(finding.episode, step, episodes.observation)
        lines.append(f"At step {step} the agent saw {state}.")
    if fix.transfer:
        lines.append(_describe_transfer(fix, finding.failed))
    return lines


def _format_replaced_actions(candidate: Candidate, episode: Episode, action_spec: SpaceSpec) -> str:
    """Return the recorded actions of `episode` that `candidate` replaces."""
    actions = action_spec.select_member(episode.actions[slice(*candidate.window)], candidate.member)
    entries = find_changed_entries(candidate, episode, action_spec) or None
    return format_actions(actions, action_spec, candidate.member, entries)


def _describe_effect(evidence: Evidence, is_failure: bool, control_name: str) -> str:
    """`evidence` estimates the failure probability if `is_failure`, and otherwise the mean return."""
    estimate = evidence.estimate.value
    control = evidence.control.value
    if evidence.source is Source.DETERMINISTIC:
        if is_failure:
            effect = "does not avoid the failure" if estimate > 0 else "avoids the failure"
        else:
            effect = f"returns {format_number(estimate)}, against {format_number(control)} for {control_name}"
        return f"{effect} (the reruns were identical, and count as one)"
    run_count = evidence.sample_count
    reruns = f"{run_count} reruns {_VARIATION_PHRASES[evidence.source]}"
    if is_failure:
        effect = (
            f"avoids the failure in {round(run_count * (1 - estimate))} of {reruns}, "
            f"against {round(run_count * (1 - control))} of {run_count}"
        )
    else:
        effect = f"returns {format_number(estimate)} on average in {reruns}, against {format_number(control)}"
    return f"{effect} for {control_name} ({_format_p_value(evidence)})"


def _describe_transfer(fix: Fix, is_failure: bool) -> str:
    """Return the effect of `fix` on other episodes."""
    transfer = fix.transfer
    assert transfer is not None
    episode_count = transfer.evidence.sample_count
    subject = f"In {episode_count} other episodes, made at their most similar state, the same change"
    if not is_failure:
        return (
            f"{subject} raises the return in {transfer.helped_count} "
            f"and lowers it in {transfer.harmed_count}."
        )
    failure_count = round(transfer.evidence.control.value * episode_count)
    if not failure_count:
        new_failures = format_count(transfer.harmed_count, "failure")
        return f"{subject} causes {new_failures}; none of them fails without it."
    failures = format_count(failure_count, "failure")
    return f"{subject} prevents {transfer.helped_count} of {failures} and causes {transfer.harmed_count}."


def _describe_cause(diagnosis: Diagnosis) -> list[str]:
    """Return the evidence for the cause that the lines on the probability and the fix do not give."""
    evidence = diagnosis.evidence
    lines = []
    if len(diagnosis.part_fixes) == 1:
        lines.append("No one step is at fault: the fix had to be held through much of the episode.")
    elif diagnosis.part_fixes:
        windows = ", ".join(format_steps(fix.candidate.window) for fix in diagnosis.part_fixes)
        lines.append(f"No one step is at fault: separate fixes were confirmed at {windows}.")
    elif evidence and diagnosis.cause is Cause.INITIAL_STATE:
        lines.append(
            f"On other seeds the first observation predicts the outcome: {evidence.estimate.value:.0%} of "
            f"the {evidence.sample_count} episodes that start like this one failed, against "
            f"{evidence.control.value:.0%} of the rest."
        )
    elif evidence and evidence.source is Source.OTHER_EPISODES:
        lines.append(
            f"On {evidence.sample_count} other seeds the agent fails in "
            f"{_format_probability(evidence.estimate)} of episodes, and their first observations do not "
            "predict this failure."
        )
    elif evidence and diagnosis.cause is Cause.CHANCE and diagnosis.onset:
        success_count = round(evidence.sample_count * (1 - evidence.estimate.value))
        lines.append(f"From the same start, {success_count} of {evidence.sample_count} reruns succeed.")
    if point := diagnosis.point_of_no_return:
        lines.append(f"Point of no return: not before step {point.step}, the last with a confirmed fix.")
    return lines


def _describe_sensitivity(finding: Finding, episodes: Episodes) -> list[str]:
    window = finding.critical
    if window is None:
        if finding.failed:
            return []
        if finding.critical_status is Status.UNTESTED:
            return ["No window is marked critical."]
        return ["Sensitivity: no window was shown to move the return more than the others do."]
    heading = "Sensitivity, a separate question from the cause" if finding.failed else "Sensitivity"
    unconfirmed_claim = f"the return is estimated to be most sensitive to {format_steps(window)}"
    evidence = finding.sensitivity
    if evidence is None:
        return [f"{heading}: {unconfirmed_claim} (untested)."]
    effects = (
        f"by {format_number(evidence.estimate.value)} on average, "
        f"against {format_number(evidence.control.value)} elsewhere"
    )
    if evidence.is_confirmed:
        claim = (
            f"random actions at {format_steps(window)} move the return most, {effects} "
            f"({evidence.sample_count} new draws each)"
        )
    elif evidence.status is Status.NOT_CONFIRMED:
        claim = (
            f"{unconfirmed_claim}. Random actions there move it {effects}, "
            f"which {evidence.sample_count} draws did not confirm"
        )
    else:
        claim = (
            f"{unconfirmed_claim} (untested). "
            f"In a sample of episodes, random actions in such windows move it {effects}"
        )
    return [f"{heading}: {claim}.", *_describe_members(finding, episodes, window)]


def _describe_members(finding: Finding, episodes: Episodes, window: Window) -> list[str]:
    """Return which member of a team matters most in the critical `window`, and what it saw and did."""
    if not finding.blame:
        return []
    name = finding.member
    if name is None:
        return ["No one member's actions moved the return there: it took several at once."]
    assert episodes.observation.members and episodes.action.members
    member_index = list(finding.blame).index(name)
    episode = finding.episode
    columns = episodes.observation.get_member_slices(flag=1)[member_index]
    member_episode = replace(episode, observations=episode.observations[:, columns])
    state = format_state(member_episode, window.start, episodes.observation.members[name])
    member_actions = episodes.action.select_member(episode.actions[slice(*window)], member_index)
    actions = format_actions(member_actions, episodes.action.members[name])
    effects = ", ".join(f"{format_number(effect)} for {member}" for member, effect in finding.blame.items())
    return [
        f"{name} mattered most there. Random actions by one member alone move the return by {effects}.",
        f"At step {window.start} {name} saw {state}. It chose {actions}.",
    ]


def _describe_attributions(finding: Finding) -> list[str]:
    attributions = select_attributions(finding)
    if not attributions:
        return []
    features = ", ".join(f"{item.feature} ({item.weight:+.0%})" for item in attributions)
    return [f"What drove the decision at step {finding.decision_step} (added probability): {features}."]


def _describe_hazards(finding: Finding, action_spec: SpaceSpec) -> list[str]:
    profile = finding.risk_profile
    lines = []
    for hazard in finding.hazards:
        assert profile is not None
        action = action_spec.format_action(finding.episode.actions[hazard.step])
        flipped_action = action_spec.format_action(profile.rivals[hazard.step])
        if action_spec.members:
            action, flipped_action = _select_differing_member(action, flipped_action)
        before = hazard.evidence.control.value
        after = hazard.evidence.estimate.value
        if hazard.measures_failure:
            effect = f"raises the failure probability from {before:.0%} to {after:.0%}"
        else:
            effect = f"lowers the return from {format_number(before)} to {format_number(after)}"
        lines.append(
            f'Hazard at step {hazard.step}: "{action}" flips with risk {profile.risk[hazard.step]:.0%}, '
            f'most likely to "{flipped_action}", which {effect}.'
        )
    return lines


def _select_differing_member(team_label: str, other_team_label: str) -> tuple[str, str]:
    """Return the parts of two team actions' labels for the first member whose action differs."""
    for label, other_label in zip(team_label.split("; "), other_team_label.split("; "), strict=False):
        if label != other_label:
            return label, other_label
    return team_label, other_team_label


def _format_probability(estimate: Estimate) -> str:
    return f"{estimate.value:.0%} ({100 * estimate.low:.0f}-{estimate.high:.0%})"


def _format_p_value(evidence: Evidence) -> str:
    assert evidence.p_value is not None
    return "p < 0.001" if evidence.p_value < 0.001 else f"p = {evidence.p_value:.3f}"
