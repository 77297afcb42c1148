"""Builds the data of the page's player: a timeline per episode, linked to frames, features and actions.

A track is one entry of the player. It shows one or two video clips side by side.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from whyrl.analysis.endings import describe_ending
from whyrl.analysis.features import rank_by_deviation
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.spaces import SpaceSpec
from whyrl.reporting.charts import pack_series
from whyrl.reporting.document import Exhibit
from whyrl.reporting.sentences import capitalize_first_letter, format_number
from whyrl.runners.rendering import VideoClip

_MAX_FEATURES = 8
_MAX_ACTION_ENTRIES = 4
# These two limits keep a report under 15 MB.
_MAX_TOTAL_STEPS = 160_000
_MAX_TRACKS = 1000
FRAMES_CAPTION = (
    "Choose an episode to play it. Those without frames show their features. "
    f"Past {_MAX_TOTAL_STEPS:,} steps in all, the rest are only listed."
)


def build_track(
    lines: Sequence[str],
    clips: Sequence[VideoClip],
    episodes: Episodes,
    bands: Mapping[str, Window],
    *,
    outcomes: Sequence[str] | None = None,
    feature_indices: Sequence[int] = (),
    action_indices: Sequence[int] = (),
) -> dict[str, Any]:
    """Return the track of one episode.

    Args:
        lines: The headline, then the evidence.
        clips: The episode, and optionally a second run to show beside it.
        episodes: The source of the observation space, the action space and the environment's metadata.
        bands: The windows to shade on the timeline, by name.
        outcomes: How each clip ended. Default: its ending, with no mention of failure.
        feature_indices: The features to show first. After them come those that are most unusual in the
            first band, or else at the last step.
        action_indices: The same, for the entries of a continuous action.
    """
    episode = clips[0].episode
    window = _get_ranking_window(episode, bands)
    features = _select_features(episode, episodes.observation, window, feature_indices)
    action_entries = _select_action_entries(episode, episodes.action, window, action_indices)
    outcomes = outcomes or [describe_ending(clip.episode, episodes).text for clip in clips]
    return {
        "story": list(lines),
        "names": [episodes.observation.get_entry_name(index) for index in features],
        "takes": [
            _serialize_clip(clip, outcome, episodes.action, features, action_entries)
            for clip, outcome in zip(clips, outcomes, strict=True)
        ],
        "bands": dict(bands),
    }


def build_player(tracks: Iterable[dict[str, Any]]) -> list[Exhibit]:
    """Return one exhibit with as many of `tracks` as fit the size limits, or none if there are no tracks."""
    kept_tracks: list[dict[str, Any]] = []
    step_count = 0
    for track in tracks:
        step_count += sum(clip["length"] for clip in track["takes"])
        if kept_tracks and (step_count > _MAX_TOTAL_STEPS or len(kept_tracks) == _MAX_TRACKS):
            break
        kept_tracks.append(track)
    return [{"kind": "player", "tracks": kept_tracks}] if kept_tracks else []


def format_frames_cell(clips: Sequence[VideoClip] | None) -> str:
    """Return the cell in a table's "frames" column for an episode with these `clips`."""
    return "yes" if clips and clips[0].frames else ""


def encode_frame(frame: bytes) -> str:
    """Return the WebP image `frame` as base64."""
    return base64.b64encode(frame).decode()


def _get_ranking_window(episode: Episode, bands: Mapping[str, Window]) -> Window:
    """Return the first band, made to hold at least one step of `episode`, or else the last step."""
    last_step = episode.length - 1
    start, stop = next(iter(bands.values()), (last_step, episode.length))
    start = min(start, last_step)
    return Window(start, max(start + 1, stop))


def _select_features(
    episode: Episode, spec: SpaceSpec, window: Window, preferred_indices: Sequence[int]
) -> list[int]:
    if spec.is_image:
        return []
    if spec.size <= _MAX_FEATURES:
        return list(range(spec.size))
    ranked = [*preferred_indices, *rank_by_deviation(episode.states, window)]
    return list(dict.fromkeys(ranked))[:_MAX_FEATURES]


def _select_action_entries(
    episode: Episode, spec: SpaceSpec, window: Window, preferred_indices: Sequence[int]
) -> list[int]:
    entries = list(range(spec.size))
    if spec.size > _MAX_ACTION_ENTRIES and not spec.discrete.all():
        ranked = rank_by_deviation(episode.actions.reshape(episode.length, -1), window)
        entries = list(dict.fromkeys([*preferred_indices, *ranked, *entries]))
    return entries[:_MAX_ACTION_ENTRIES]


def _serialize_clip(
    clip: VideoClip, outcome: str, action_spec: SpaceSpec, features: list[int], action_entries: list[int]
) -> dict[str, Any]:
    episode = clip.episode
    observations = episode.observations.reshape(episode.length + 1, -1)[:, features]
    return {
        "title": f"{clip.title}: return {format_number(episode.total_reward)}",
        "length": episode.length,
        "rewards": pack_series(episode.rewards),
        "features": [pack_series(column) for column in observations.T],
        "frames": [[step, encode_frame(frame)] for step, frame in clip.frames.items()],
        **_serialize_actions(episode, action_spec, action_entries),
        "outcome": capitalize_first_letter(outcome),
    }


def _serialize_actions(episode: Episode, spec: SpaceSpec, entries: list[int]) -> dict[str, Any]:
    if spec.discrete.all():
        distinct_actions, label_indices = np.unique(episode.actions, axis=0, return_inverse=True)
        labels = [spec.format_action(action) for action in distinct_actions]
        return {"labels": labels, "choices": pack_series(label_indices.ravel())}
    columns = episode.actions.reshape(episode.length, -1).T
    return {
        "controls": {spec.get_entry_name(entry, "action"): pack_series(columns[entry]) for entry in entries}
    }
