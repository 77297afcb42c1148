"""The stages of `explain` that follow the experiments: risk, feature attributions and video clips."""

from dataclasses import replace
from functools import partial

import numpy as np

from whyrl.analysis.agent_risk import measure_risk
from whyrl.analysis.attribution import attribute_decision, has_state_dependent_actions
from whyrl.analysis.features import find_feature_changes
from whyrl.analysis.finding import sort_worst_first
from whyrl.analysis.hazards import RiskProfile
from whyrl.core.branch import Branch
from whyrl.core.episode import Episode
from whyrl.core.errors import InputError
from whyrl.results.study import COUNTERFACTUAL_TITLE, RECORDED_TITLE, Study
from whyrl.runners.rendering import RENDERED_EPISODE_COUNT, VideoClip
from whyrl.runners.simulator import Simulator
from whyrl.workflows.explain_logs import describe_missing_torch

_MAX_ATTRIBUTED_COUNT = 5
_MAX_DESCRIBED_ONSETS = 1000


def add_risk(study: Study, simulator: Simulator | None) -> Study:
    """Return `study` with a risk profile for its findings, or with a note that says why one is missing.

    Args:
        study: A study that has its findings.
        simulator: A simulator whose agent is queried. With None, a small BET is fitted to the episodes.
    """
    try:
        return _add_agent_risk(study, simulator) if simulator else _add_surrogate_risk(study)
    except InputError as error:
        return replace(study, notes=(*study.notes, f"Risk is left out. {error}"))


def add_feature_changes(study: Study) -> Study:
    """Return `study` with the features that changed unusually at each onset."""
    findings = list(study.findings)
    for index in sort_worst_first(findings)[:_MAX_DESCRIBED_ONSETS]:
        if onset := findings[index].diagnosis.onset:
            changes = find_feature_changes(findings[index].episode, onset.window, study.episodes)
            findings[index] = replace(findings[index], feature_changes=changes)
    return replace(study, findings=findings)


def add_attributions(study: Study, simulator: Simulator | None) -> Study:
    """Return `study` with the features behind one decision in each of the worst episodes.

    Args:
        study: A study that has its findings.
        simulator: A simulator whose agent is queried. With None, `study.bet` is, if there is one.
    """
    findings = list(study.findings)
    episodes = study.episodes
    notes = study.notes
    steps = {
        index: step
        for index in sort_worst_first(findings)
        if (step := findings[index].decision_step) is not None
    }
    if episodes.action.members or not steps:
        return study
    if simulator is None:
        if study.bet is None or not has_state_dependent_actions(episodes):
            return study
        notes = (*notes, "What drove a decision was measured on BET's copy of the policy.")

    def predict_actions(episode: Episode, step: int, states: np.ndarray) -> np.ndarray:
        if simulator is None:
            return study.bet.predict_unchecked(states, None)
        masks = None if episode.masks is None else episode.masks[[step] * len(states)]
        return simulator.predict_actions(states, masks, (episode, step))

    try:
        for index, step in list(steps.items())[:_MAX_ATTRIBUTED_COUNT]:
            episode = findings[index].episode
            predictor = partial(predict_actions, episode, step)
            attributions = attribute_decision(episodes, episode, step, predictor, study.random_state)
            findings[index] = replace(findings[index], attributions=attributions)
    except InputError as error:
        return replace(study, notes=(*study.notes, f"The features behind decisions are left out. {error}"))
    return replace(study, findings=findings, notes=notes)


def add_clips(study: Study, simulator: Simulator) -> Study:
    """Return `study` with video clips of each verified episode and of its example branch.

    Args:
        study: A study that has its findings. Only the worst episodes get rendered frames.
        simulator: Reruns and renders the episodes.
    """
    clips = {}
    for rank, index in enumerate(sort_worst_first(study.findings)):
        finding = study.findings[index]
        fix = finding.diagnosis.confirmed_fix
        onset = finding.diagnosis.onset
        if not finding.verified:
            continue
        runs: list[tuple[str, Episode, Branch | None]] = [(RECORDED_TITLE, finding.episode, None)]
        if example := finding.diagnosis.example:
            (result,) = simulator.run_branches([example._replace(keep=True)])
            assert result.episode is not None
            title = COUNTERFACTUAL_TITLE if fix else f"With other noise from step {example.window.start}"
            runs.append((title, result.episode, example))
        focus = finding.critical
        if fix:
            focus = fix.candidate.window
        elif onset:
            focus = onset.window
        clips[finding.episode] = [
            simulator.render_clip(title, episode, focus, branch)
            if rank < RENDERED_EPISODE_COUNT
            else VideoClip(title, episode, {})
            for title, episode, branch in runs
        ]
    return replace(study, clips=clips)


def _add_agent_risk(study: Study, simulator: Simulator) -> Study:
    episodes = study.episodes.with_items(
        study.findings[index].episode for index in sort_worst_first(study.findings)
    )
    recorded_sizes = (episodes.observation.size, episodes.action.size)
    agent_sizes = (simulator.observation.size, simulator.action.size)
    if recorded_sizes != agent_sizes:
        raise InputError(
            f"The episodes' observations and actions have sizes {recorded_sizes}, and the agent's have "
            f"{agent_sizes}."
        )
    measured = measure_risk(
        episodes,
        simulator.predict_actions,
        is_reactive=simulator.agent.reactive,
        random_state=study.random_state,
    )
    omissions = {
        "the agent does not repeat their recorded actions when it is queried, so a flip cannot be attributed "
        "to observation noise": measured.unreproduced_count,
        "they exceed the limit on queries to the agent, which go to the worst episodes first": (
            measured.over_limit_count
        ),
    }
    notes = [
        f"Risk is left out for {count:,} of {len(episodes):,} episodes: {reason}."
        for reason, count in omissions.items()
        if count
    ]
    return replace(
        study,
        findings=[
            replace(finding, risk_profile=measured.profiles.get(finding.episode))
            for finding in study.findings
        ],
        notes=(*study.notes, *notes),
        risk_description=measured.description if measured.profiles else None,
    )


def _add_surrogate_risk(study: Study) -> Study:
    if problem := describe_missing_torch("Risk without an agent"):
        raise InputError(problem)
    from whyrl.surrogates.episode_risk import compute_confusions
    from whyrl.workflows.distill import fit_small_bet  # scikit-learn is slow to import

    bet, notes = fit_small_bet(study.episodes, None, study.random_state)
    findings = [
        replace(finding, risk_profile=RiskProfile(*confusion))
        for finding, confusion in zip(study.findings, compute_confusions(bet, study.episodes), strict=True)
    ]
    return replace(
        study,
        findings=findings,
        notes=(*study.notes, *notes),
        bet=bet,
        risk_description=(
            f"Risk is BET's estimate of the chance that {bet.noise_description} flips a decision."
        ),
    )
