"""Shapley values by permutation sampling (Castro, Gómez and Tejada, 2009)."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

_MAX_BATCHED_FEATURES = 1000  # with more, each coalition is evaluated in a call of its own, to bound memory


def sample_permutations(size: int, count: int, random_state: int) -> Iterator[list[int]]:
    """Yield `count` permutations of `range(size)`, by Fisher-Yates shuffles on MT19937.

    They equal those of successive calls to `torch.randperm(size)` after `torch.manual_seed(random_state)`.
    """
    rng = np.random.RandomState(random_state % 2**32)
    for _ in range(count):
        permutation = list(range(size))
        for index, draw in enumerate(rng.randint(2**32, size=size - 1, dtype=np.uint32).tolist()):
            other = index + draw % (size - index)
            permutation[index], permutation[other] = permutation[other], permutation[index]
        yield permutation


def estimate_shapley_values(
    evaluate: Callable[[np.ndarray], np.ndarray],
    state: np.ndarray,
    baselines: np.ndarray,
    groups: np.ndarray,
    permutations: Iterable[Sequence[int]],
) -> np.ndarray:
    """Return the mean marginal contribution of each group of features to `evaluate(state)`.

    Args:
        evaluate: Maps states with shape (rows, features) to values with shape (rows,).
        state: The state to explain, with shape (features,).
        baselines: The states that supply the features outside a coalition, with shape (baselines, features).
        groups: The group index of each feature, with shape (features,).
        permutations: The orders in which groups join the coalition. With all of them, the result is exact.

    Returns:
        Shape (groups,). The values sum to `evaluate(state)` minus the mean over `baselines`.
    """
    baseline_values = evaluate(baselines)
    contributions = []
    for permutation in permutations:
        positions = np.argsort(permutation)
        coalitions = (
            np.where(positions[groups] <= position, state, baselines) for position in range(len(permutation))
        )
        if len(state) < _MAX_BATCHED_FEATURES:
            values = evaluate(np.concatenate(list(coalitions))).reshape(len(permutation), len(baselines))
        else:
            values = np.array([evaluate(coalition) for coalition in coalitions])
        gains = np.diff(values, axis=0, prepend=baseline_values[None])
        contributions.append(gains.mean(axis=1)[positions])
    return np.mean(contributions, axis=0)
