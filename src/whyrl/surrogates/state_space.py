"""The valid states of a data set: their scale, their bounds and their discrete features."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from whyrl.core.errors import InputError
from whyrl.core.spaces import SpaceSpec

#: The default standard deviation of the noise behind risk, as a fraction of each feature's.
NOISE_FRACTION = 0.02

_MAX_DISCRETE_VALUES = 10  # a non-integer feature with at most this many repeated values is discrete
_MIN_ROWS_PER_VALUE = 20
_MAX_COMBINATIONS = 2048
_NOISE_NEIGHBOR_COUNT = 4


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Standardises and perturbs states, which have shape (states, features).

    Discrete features change only together, to a recorded combination. That keeps one-hot groups and other
    constraints between them valid. The field names are keys in saved BET files, and must not change.

    Attributes:
        centre: Each feature's mean.
        scale: Each feature's standard deviation, or 1 for a constant.
        low: Each feature's lower bound.
        high: Each feature's upper bound.
        varies: Whether each feature takes more than one value.
        discrete: Whether each feature is discrete or constant.
        combinations: The most frequent values of the discrete features, of shape (count, discrete features).
    """

    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    varies: np.ndarray
    discrete: np.ndarray
    combinations: np.ndarray

    @classmethod
    def create(cls, states: np.ndarray, space: SpaceSpec | None) -> Self:
        """Describe `states`. The bounds are those of `space`, or the range of `states` if it is None."""
        if space is not None and space.size != states.shape[1]:
            raise InputError(f"`space` has {space.size} entries and each state has {states.shape[1]}.")
        minimum = states.min(axis=0)
        maximum = states.max(axis=0)
        varies = minimum < maximum
        discrete = (minimum == maximum) | np.array([_is_discrete(column) for column in states.T])
        sample = states[:: len(states) // 100_000 + 1, discrete]
        combinations, counts = np.unique(sample, axis=0, return_counts=True)
        return cls(
            centre=states.mean(axis=0),
            scale=np.where(varies, states.std(axis=0), 1.0),
            low=minimum if space is None else space.low,
            high=maximum if space is None else space.high,
            varies=varies,
            discrete=discrete,
            combinations=combinations[np.argsort(-counts, kind="stable")[:_MAX_COMBINATIONS]],
        )

    def standardize(self, states: np.ndarray) -> np.ndarray:
        return (states - self.centre) / self.scale

    def move_states(self, states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Add `offsets`, in standard deviations, to the continuous features, and clip them to the bounds."""
        return np.where(self.discrete, states, np.clip(states + offsets * self.scale, self.low, self.high))

    def find_neighbors(self, states: np.ndarray, count: int) -> np.ndarray:
        """Return copies of each state with the nearest other combinations, as (states, ≤ count, features)."""
        count = min(count, len(self.combinations) - 1)
        neighbors = np.repeat(states[:, None], count, axis=1)
        if not count:
            return neighbors
        queries, inverse = np.unique(states[:, self.discrete], axis=0, return_inverse=True)
        scale = self.scale[self.discrete]
        nearest = []
        for chunk in np.array_split(queries, len(queries) // 1024 + 1):
            distances = cdist(chunk / scale, self.combinations / scale)
            distances[distances == 0] = np.inf
            nearest.append(np.argsort(distances, axis=1, kind="stable")[:, :count])
        neighbors[:, :, self.discrete] = self.combinations[np.concatenate(nearest)[inverse.ravel()]]
        return neighbors

    def add_noise(self, states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Move `states` by Gaussian `offsets`. If every feature is discrete, move to a random neighbour."""
        if not self.discrete.all() or len(self.combinations) == 1:
            return self.move_states(states, offsets)
        neighbors = self.find_neighbors(states, _NOISE_NEIGHBOR_COUNT)
        # The low-order digits of a Gaussian draw are uniform.
        choices = (np.abs(offsets[..., 0]) * 1e6).astype(int) % neighbors.shape[1]
        return neighbors[np.arange(len(states)), choices]


def _is_discrete(column: np.ndarray) -> bool:
    if (column == column.round()).all():
        return True
    # A subsample rejects most continuous features without sorting the whole column.
    value_count = len(np.unique(column[:: len(column) // 10_000 + 1]))
    if value_count > _MAX_DISCRETE_VALUES or _MIN_ROWS_PER_VALUE * value_count > len(column):
        return False
    return len(np.unique(column)) <= _MAX_DISCRETE_VALUES
