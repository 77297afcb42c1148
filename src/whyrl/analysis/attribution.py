"""Attributes one decision to observation features, by Shapley values with the agent as a black box."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whyrl.analysis.features import sample_episodes, select_columns
from whyrl.analysis.shapley import estimate_shapley_values, sample_permutations
from whyrl.core.episode import Episode, Episodes
from whyrl.core.spaces import SpaceSpec

#: Returns the agent's action for each of some flattened states, substituted for the recorded one.
ActionPredictor = Callable[[np.ndarray], np.ndarray]

_MAX_GROUP_COUNT = 48  # more features than this are replaced in groups
_PATCHES_PER_SIDE = 4
_QUERY_COUNT = 2500
_BASELINE_COUNT = 32
_MIN_WEIGHT = 1e-6
_MAX_CHECKED_STEPS = 200  # per episode
_MAX_CHECKED_ACTIONS = 16
_MIN_EXPLAINED_VARIANCE = 0.05


class FeatureAttribution(NamedTuple):
    """The contribution of a feature, or of a group of features, to one decision.

    Attributes:
        feature: The name of the feature or group.
        value: The feature's value at the decision. None for a group.
        weight: The probability that this value adds to the action, relative to values from other steps.
    """

    feature: str
    value: float | None
    weight: float


def attribute_decision(
    episodes: Episodes, episode: Episode, step: int, predict_actions: ActionPredictor, random_state: int = 0
) -> list[FeatureAttribution]:
    """Return the features that affect one action, in descending order of weight.

    Continuous actions are compared with a Gaussian kernel, and discrete ones for equality.

    Args:
        episodes: The episodes from which baseline states are sampled.
        episode: The episode that holds the decision.
        step: The index of the decision.
        predict_actions: Maps states with shape (rows, features) to the agent's actions.
        random_state: Seeds the baselines and the permutations.
    """
    state = episode.states[step].astype(float)
    baselines, baseline_actions = _sample_baselines(episodes, np.random.default_rng(random_state))
    action_std = baseline_actions.reshape(_BASELINE_COUNT, -1).std(axis=0) + 1e-9
    own_action = predict_actions(state[None]).reshape(1, -1)

    def compute_similarity(states: np.ndarray) -> np.ndarray:
        actions = predict_actions(states).reshape(len(states), -1)
        kernel = np.exp(-(((actions - own_action) / action_std) ** 2))
        return np.where(episodes.action.discrete, actions == own_action, kernel).mean(axis=1)

    groups, names = _group_features(episodes.observation, (baselines != state).any(axis=0))
    permutation_count = max(2, _QUERY_COUNT // _BASELINE_COUNT // len(names))
    permutations = sample_permutations(len(names), permutation_count, random_state)
    weights = estimate_shapley_values(compute_similarity, state, baselines, groups, permutations)
    attributions = []
    for group, (name, weight) in enumerate(zip(names, weights.tolist(), strict=True)):
        if abs(weight) > _MIN_WEIGHT:
            values = state[groups == group]
            attributions.append(FeatureAttribution(name, values.item() if len(values) == 1 else None, weight))
    return sorted(attributions, key=lambda attribution: -attribution.weight)


def has_state_dependent_actions(episodes: Episodes) -> bool:
    """Return whether states predict the actions of held-out `episodes`. If not, a surrogate fits noise."""
    from sklearn.ensemble import ExtraTreesRegressor

    sample = sample_episodes(episodes)
    if len(sample) < 2:
        return False
    values, counts = np.unique(np.concatenate([episode.actions for episode in sample]), return_counts=True)
    frequent_actions = values[np.argsort(-counts)[:_MAX_CHECKED_ACTIONS]]

    def build_dataset(subset: list[Episode]) -> tuple[np.ndarray, np.ndarray]:
        states = []
        actions = []
        for episode in subset:
            stride = math.ceil(episode.length / _MAX_CHECKED_STEPS)
            states.append(select_columns(episode.states[::stride]))
            actions.append(episode.actions.reshape(episode.length, -1)[::stride])
        targets = np.concatenate(actions)
        if episodes.action.is_choice:
            targets = targets == frequent_actions  # one-hot
        return np.concatenate(states), targets.astype(float)

    training_states, training_targets = build_dataset(sample[::2])
    test_states, test_targets = build_dataset(sample[1::2])
    forest = ExtraTreesRegressor(16, min_samples_leaf=5, max_features=0.5, random_state=0)
    forest.fit(training_states, training_targets.squeeze())
    error = np.mean((forest.predict(test_states).reshape(test_targets.shape) - test_targets) ** 2)
    return bool(error < (1 - _MIN_EXPLAINED_VARIANCE) * test_targets.var(axis=0).mean())


def _sample_baselines(episodes: Episodes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the states and the actions of random steps of random episodes."""
    states = []
    actions = []
    for index in rng.integers(len(episodes), size=_BASELINE_COUNT):
        episode = episodes[index]
        step = int(rng.integers(episode.length))
        states.append(episode.states[step])
        actions.append(episode.actions[step])
    return np.array(states, float), np.array(actions, float)


def _group_features(observation: SpaceSpec, is_varying: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each feature's group index, and the names of the groups."""
    if observation.is_image:
        return _group_pixels(observation)
    uses_all = observation.size <= _MAX_GROUP_COUNT or not is_varying.any()
    indices = np.arange(observation.size) if uses_all else np.flatnonzero(is_varying)
    parts = np.array_split(indices, min(len(indices), _MAX_GROUP_COUNT))
    groups = np.full(observation.size, len(parts))
    names = []
    for group, part in enumerate(parts):
        groups[part] = group
        first_name = observation.get_entry_name(part[0])
        names.append(
            first_name if len(part) == 1 else f"{first_name} to {observation.get_entry_name(part[-1])}"
        )
    if len(indices) < observation.size:
        names.append("the constant features")
    return groups, names


def _group_pixels(image: SpaceSpec) -> tuple[np.ndarray, list[str]]:
    """Return each pixel's patch index in a square grid, and the names of the patches."""
    side = _PATCHES_PER_SIDE
    coordinates = np.indices(image.shape).reshape(len(image.shape), -1)
    rows, columns = (coordinates[axis] * side // image.shape[axis] for axis in image.image_axes)
    names = [
        f"the patch in row {row + 1}, column {column + 1} of {side}" for row, column in np.ndindex(side, side)
    ]
    return rows * side + columns, names
