"""Clusters failures by their last state, and describes each cluster with a short rule."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.core.limits import MAX_FEATURE_COUNT
from whyrl.core.region import Region

_MIN_FAILURE_COUNT = 4
_MIN_GROUP_SIZE = 3
_MAX_CLUSTER_COUNT = 3
_MIN_SILHOUETTE = 0.3


class GroupRule(NamedTuple):
    """A region of states that separates a group from all other episodes.

    Attributes:
        region: The rule.
        group_fraction: The fraction of the group for which it holds.
        other_fraction: The fraction of the other episodes for which it holds.
    """

    region: Region
    group_fraction: float
    other_fraction: float


class FailureGroup(NamedTuple):
    """Failures that ended alike.

    Attributes:
        episodes: The failures, in ascending order of return.
        kind: How they ended.
        ending: The rule over their last states.
    """

    episodes: list[Episode]
    kind: str
    ending: GroupRule


def group_failures(episodes: Episodes, kinds: Mapping[Episode, str], random_state: int) -> list[FailureGroup]:
    """Return the groups of failures, largest first.

    Args:
        episodes: All episodes, including those that did not fail.
        kinds: The kind of ending of each failure. A group never mixes kinds.
        random_state: Seeds the clustering.
    """
    if len(kinds) < _MIN_FAILURE_COUNT or episodes.observation.size > MAX_FEATURE_COUNT:
        return []
    last_states = np.array([episode.states[-1] for episode in episodes], float)
    points = (last_states - last_states.mean(axis=0)) / (last_states.std(axis=0) + 1e-9)
    groups = []
    for kind in sorted(set(kinds.values())):
        rows = np.array([index for index, episode in enumerate(episodes) if kinds.get(episode) == kind])
        labels = _cluster_points(points[rows], random_state)
        for label in np.unique(labels):
            indices = rows[labels == label].tolist()
            members = sorted((episodes[index] for index in indices), key=lambda episode: episode.total_reward)
            groups.append(FailureGroup(members, kind, fit_group_rule(last_states, indices)))
    return sorted(groups, key=lambda group: -len(group.episodes))


def fit_group_rule(states: np.ndarray, indices: Sequence[int]) -> GroupRule:
    """Return a rule that separates the rows at `indices` from the rest of `states` (rows, features)."""
    inside = states[list(indices)]
    outside = np.delete(states, indices, axis=0)
    region = Region.fit_separating(inside, outside)
    other_fraction = float(region.contains(outside).mean()) if len(outside) else 0.0
    return GroupRule(region, float(region.contains(inside).mean()), other_fraction)


def _cluster_points(points: np.ndarray, random_state: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score
    from threadpoolctl import threadpool_limits

    best_labels = np.zeros(len(points), int)
    best_score = _MIN_SILHOUETTE
    max_count = min(_MAX_CLUSTER_COUNT, len(points) // _MIN_GROUP_SIZE, len(np.unique(points, axis=0)))
    with threadpool_limits(1):
        for count in range(2, max_count + 1):
            labels = KMeans(count, n_init=4, random_state=random_state).fit_predict(points)
            if np.bincount(labels).min() < max(_MIN_GROUP_SIZE, 0.1 * len(points)):
                continue
            score = silhouette_score(points, labels, sample_size=2000, random_state=random_state)
            if score > best_score:
                best_labels = labels
                best_score = score
    return best_labels
