"""Statistics of observed features, and which of them changed over a window."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.episode import Episode, Episodes, Window

_MAX_COLUMNS = 256
_MAX_SAMPLED_EPISODES = 50
_MAX_CHANGES = 3
_MIN_CHANGE_SCORE = 2.0


class FeatureChange(NamedTuple):
    """The change of one feature over a window.

    Attributes:
        feature_index: The index in the flattened observation.
        before: Its value at the start of the window.
        after: Its value at the stop.
        score: The absolute change, as a multiple of the root mean square change over as many steps.
    """

    feature_index: int
    before: float
    after: float
    score: float


def flatten_observations(episode: Episode) -> np.ndarray:
    """Return the observations with shape (T + 1, features)."""
    return episode.observations.reshape(episode.length + 1, -1)


def select_columns(observations: np.ndarray) -> np.ndarray:
    """Return `observations` (rows, features) as floats, subsampled to at most 256 evenly spaced features."""
    feature_count = observations.shape[-1]
    if feature_count > _MAX_COLUMNS:
        observations = observations[..., np.linspace(0, feature_count - 1, _MAX_COLUMNS).astype(int)]
    return observations.astype(float)


def sample_episodes(episodes: Sequence[Episode]) -> list[Episode]:
    """Return at most 50 evenly spaced episodes."""
    stride = math.ceil(len(episodes) / _MAX_SAMPLED_EPISODES)
    return [episodes[index] for index in range(0, len(episodes), stride)]


def compute_typical_change(observations: Sequence[np.ndarray], lag: int) -> np.ndarray:
    """Return each feature's root mean square change over `lag` steps, given (T + 1, features) arrays."""
    changes = np.concatenate(
        [rows[lag:].astype(float) - rows[:-lag] for rows in observations if len(rows) > lag]
    )
    return np.sqrt(np.mean(changes**2, axis=0))


def find_feature_changes(episode: Episode, window: Window, episodes: Episodes) -> list[FeatureChange]:
    """Return the features that changed unusually over `window`, most unusual first.

    Args:
        episode: The episode that holds `window`.
        window: The steps to compare across.
        episodes: The episodes that define a typical change. If they hold images, the result is empty.
    """
    if episodes.observation.is_image:
        return []
    sample = list(map(flatten_observations, dict.fromkeys([episode, *sample_episodes(episodes)])))
    before, after = sample[0][list(window)].astype(float)
    scores = np.abs(after - before) / (compute_typical_change(sample, window.stop - window.start) + 1e-12)
    return [
        FeatureChange(index, float(before[index]), float(after[index]), float(scores[index]))
        for index in np.argsort(-scores, kind="stable")[:_MAX_CHANGES].tolist()
        if scores[index] >= _MIN_CHANGE_SCORE
    ]


def rank_by_deviation(rows: np.ndarray, window: Window) -> list[int]:
    """Return the columns of `rows` (steps, entries) that vary, by how far `window` is from their median."""
    rows = rows.astype(float)
    std = rows.std(axis=0)
    deviations = np.abs(rows[slice(*window)] - np.median(rows, axis=0)).mean(axis=0) / (std + 1e-12)
    return [index for index in np.argsort(-deviations, kind="stable").tolist() if np.ptp(rows[:, index])]
