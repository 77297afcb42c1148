"""One finding of `explain` as a track of the page's player."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from whyrl.analysis.cause import Cause
from whyrl.analysis.endings import describe_ending
from whyrl.analysis.finding import Finding
from whyrl.core.episode import Episode, Window
from whyrl.core.spaces import SpaceSpec
from whyrl.reporting.charts import pack_series
from whyrl.reporting.finding_text import describe_finding
from whyrl.reporting.player import build_track
from whyrl.results.finding_details import MAX_ATTRIBUTION_COUNT, find_changed_entries, get_failure_window
from whyrl.results.study import RECORDED_TITLE, Study
from whyrl.runners.rendering import VideoClip


def build_finding_track(study: Study, finding: Finding) -> dict[str, Any]:
    """Return the track of `finding`, which belongs to `study`, with the series of its timeline."""
    episode = finding.episode
    diagnosis = finding.diagnosis
    clips = study.clips.get(episode) or [VideoClip(RECORDED_TITLE, episode, {})]
    bands = _collect_bands(finding)
    action_indices = []
    if (fix := diagnosis.confirmed_fix) and fix.candidate.member is None:
        action_indices = find_changed_entries(fix.candidate, episode, study.episodes.action)
    track = build_track(
        describe_finding(study, finding),
        clips,
        study.episodes,
        bands,
        outcomes=[_describe_outcome(study, clip.episode) for clip in clips],
        feature_indices=_list_mentioned_features(finding, study.episodes.observation),
        action_indices=action_indices,
    )
    return track | {
        "key": episode.id if episode.seed is None else episode.seed,  # identifies the track in a link
        "probability": [
            [point.step, *np.round([point.value, point.low, point.high], 3).tolist()]
            for point in diagnosis.probability
        ],
        "importance": pack_series(finding.explanation.importance),
        "risk": pack_series(finding.risk_profile.risk) if finding.risk_profile else None,
        "hazards": [hazard.step for hazard in finding.hazards],
        "focus": _get_opening_step(finding, bands),
        "noReturn": diagnosis.point_of_no_return.step if diagnosis.point_of_no_return else None,
    }


def _collect_bands(finding: Finding) -> dict[str, Window]:
    bands = {}
    if fix := finding.diagnosis.confirmed_fix:
        bands["better action"] = fix.candidate.window
    if onset := finding.diagnosis.onset:
        bands["onset"] = onset.window
    if finding.critical:
        bands["most sensitive"] = finding.critical
    return bands


def _list_mentioned_features(finding: Finding, spec: SpaceSpec) -> list[int]:
    """Return the indices of the features that changed at the onset, then of those behind the decision."""
    indices = [change.feature_index for change in finding.feature_changes]
    attributions = [item for item in finding.attributions[:MAX_ATTRIBUTION_COUNT] if item.value is not None]
    if attributions:
        names = [spec.get_entry_name(index) for index in range(spec.size)]
        indices += [names.index(item.feature) for item in attributions if item.feature in names]
    return indices


def _describe_outcome(study: Study, episode: Episode) -> str:
    ending = describe_ending(episode, study.episodes, study.rule).text
    if study.failure is None:
        return ending
    return f"Failed: {ending}" if study.rule(episode.ending) else f"Did not fail: {ending}"


def _get_opening_step(finding: Finding, bands: Mapping[str, Window]) -> int:
    """Return the first step that the headline names, or else the start of the first band."""
    if window := get_failure_window(finding):
        return window.start
    if finding.cause is Cause.INITIAL_STATE:
        return 0
    if finding.failed and not finding.diagnosis.confirmed_fix:
        return finding.episode.length - 1
    return next(iter(bands.values())).start if bands else 0
