"""The effect model: predicts a window's effect on the return from branches run in other episodes."""

import warnings
from collections.abc import Sequence

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.effect_posterior import WindowPosterior

MIN_EPISODES = 8  # with fewer, there is too little training data, and each episode has many branches
_FOLD_COUNT = 4
_MAX_TRAINING_ROWS = 10_000
_MAX_ENTRIES = 64  # of an observation or an action
_MAX_ONE_HOT_ACTIONS = 16


def predict_effects(
    episodes: Episodes, posteriors: Sequence[WindowPosterior], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the out-of-fold prediction for each episode's windows, of shape (windows,).

    Args:
        episodes: The episodes. Each is predicted by a model that was not trained on it.
        posteriors: For each episode, its windows and the effects measured so far.
        rng: Subsamples the rows and seeds the regressors.
    """
    entries = _select_informative_entries(episodes)
    features = [
        _compute_window_features(item.episode, item.starts, item.width, entries, episodes.action)
        for item in posteriors
    ]
    predictions: dict[int, np.ndarray] = {}
    for fold in range(_FOLD_COUNT):
        test_indices = range(fold, len(posteriors), _FOLD_COUNT)
        training_indices = [index for index in range(len(posteriors)) if index % _FOLD_COUNT != fold]
        inputs = np.concatenate([features[index][posteriors[index].indices] for index in training_indices])
        targets = np.concatenate([posteriors[index].effects for index in training_indices])
        rows = rng.permutation(len(targets))[:_MAX_TRAINING_ROWS]
        queries = np.concatenate([features[index] for index in test_indices])
        predicted = _fit_and_predict(inputs[rows], targets[rows], queries, int(rng.integers(2**31)))
        boundaries = np.cumsum([len(features[index]) for index in test_indices])[:-1]
        predictions.update(zip(test_indices, np.split(predicted, boundaries), strict=True))
    return [predictions[index] for index in range(len(posteriors))]


def _select_informative_entries(episodes: Episodes) -> np.ndarray:
    """Return the indices of the `_MAX_ENTRIES` observation entries that vary most within episodes."""
    total_std = sum(episode.states[:: episode.length // 64 + 1].std(axis=0) for episode in episodes[:100])
    return np.sort(np.argsort(-np.asarray(total_std), kind="stable")[:_MAX_ENTRIES])


def _compute_window_features(
    episode: Episode, starts: np.ndarray, width: int, entries: np.ndarray, action: SpaceSpec
) -> np.ndarray:
    """Return (windows, features): states and rewards in and after each window, its time and mean action."""
    length = episode.length
    states = episode.observations.reshape(length + 1, -1)[:, entries]
    actions = episode.actions.reshape(length, -1)[:, :_MAX_ENTRIES]
    if action.is_choice and action.high[0] - action.low[0] < _MAX_ONE_HOT_ACTIONS:
        actions = actions == np.arange(action.low[0], action.high[0] + 1)
    cumulative_rewards = np.concatenate([[0], np.cumsum(episode.rewards)])
    cumulative_actions = np.vstack([np.zeros(actions.shape[1]), np.cumsum(actions, axis=0)])
    probe_steps = [np.minimum(starts + multiple * width, length) for multiple in (0, 1, 2, 4)]
    stops = probe_steps[1]
    total_reward = cumulative_rewards[-1]
    episode_features = np.concatenate([states[-1], [length, total_reward, episode.rewards[-1]]])
    columns = [
        *(states[steps] for steps in probe_steps),
        starts,
        starts / length,
        length - starts,
        total_reward - cumulative_rewards[starts],
        total_reward - cumulative_rewards[stops],
        *np.diff(cumulative_rewards[probe_steps], axis=0),
        (cumulative_actions[stops] - cumulative_actions[starts]) / width,
        np.tile(episode_features, (len(starts), 1)),
    ]
    return np.column_stack(columns).clip(-1e15, 1e15).astype(np.float32)


def _fit_and_predict(inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, seed: int) -> np.ndarray:
    """Average extra trees, which fit discontinuities, and a small network, which fits smooth trends."""
    if not np.ptp(targets):
        return np.full(len(queries), targets[0])
    # Imported on use, since scikit-learn takes about a second to import.
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor
    from threadpoolctl import threadpool_limits

    mean = inputs.mean(axis=0)
    std = inputs.std(axis=0) + 1e-6
    inputs = np.clip((inputs - mean) / std, -8, 8)
    queries = np.clip((queries - mean) / std, -8, 8)
    scaled_targets = (targets / targets.mean()).astype(np.float32)
    forest = ExtraTreesRegressor(60, min_samples_leaf=4, max_features=0.4, random_state=seed)
    network = MLPRegressor(
        hidden_layer_sizes=(64, 64),
        alpha=1.0,
        max_iter=40,  # stops before convergence on purpose
        learning_rate_init=3e-3,
        batch_size=min(128, len(targets)),
        random_state=seed,
    )
    # One thread: these matrices are small, and the result then does not depend on the core count.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        predictions = [
            model.fit(inputs, scaled_targets).predict(queries).clip(0) for model in (forest, network)
        ]
    return np.mean(predictions, axis=0) * targets.mean()
