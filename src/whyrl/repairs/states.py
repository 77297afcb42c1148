"""State identity for the reward audit: when two observations are equal, and where a run has a cycle."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from whyrl.core.episode import Episode, Window

MIN_CYCLE_STEPS = 4
#: Two continuous states are equal if no feature differs by more than this many standard deviations.
_STATE_TOLERANCE = 0.05
#: A cycle starts and stops within this many steps of either end of the searched steps.
_ENDPOINT_COUNT = 200
_MAX_SCALE_RUN_COUNT = 200


class StateHasher:
    """Reduces observations to states, by dropping each feature that is only a step counter.

    Args:
        runs: A feature is a step counter if it changes at every step, identically in all of these.
    """

    def __init__(self, runs: Sequence[Episode]) -> None:
        longest = max(runs, key=lambda run: run.length).states.astype(float)
        always_changes = (np.diff(longest, axis=0) != 0).all(axis=0) & (len(longest) > 3)
        is_equal_in_all = np.all([(run.states == longest[: run.length]).all(axis=0) for run in runs], axis=0)
        self._features = np.flatnonzero(~(always_changes & is_equal_in_all))

    def hash_observation(self, observation: np.ndarray) -> int:
        """Return a hash of the state that is the same in every process."""
        return zlib.crc32(observation.ravel()[self._features].tobytes())

    def get_states(self, run: Episode) -> np.ndarray:
        """Return the states of `run`, the final one included, with shape (length + 1, features)."""
        return run.observations.reshape(run.length + 1, -1)[:, self._features]


class Cycle(NamedTuple):
    """Steps that end in the state where they started.

    Attributes:
        window: The steps.
        is_exact: Whether the two states are identical, and not only within the tolerance.
        rewards: The reward of each step in `window`.
    """

    window: Window
    is_exact: bool
    rewards: np.ndarray


class CycleDetector:
    """Finds cycles in runs that reach the time limit.

    Args:
        runs: The sample from which each feature's standard deviation is estimated.
        hasher: Reduces observations to states.
    """

    def __init__(self, runs: Sequence[Episode], hasher: StateHasher) -> None:
        self._hasher = hasher
        std = np.concatenate([hasher.get_states(run) for run in runs[:_MAX_SCALE_RUN_COUNT]]).std(axis=0)
        self._scale = np.where(std > 0, std, 1)

    def find_cycle(self, run: Episode, first_step: int, min_fraction: float) -> Cycle | None:
        """Return the longest cycle from `first_step` on, preferring an exact one.

        Returns:
            None if `run` terminated, or if no cycle covers `min_fraction` of the steps from `first_step` on.
        """
        if run.terminated:
            return None
        steps = np.arange(first_step, run.length + 1)
        if len(steps) >= 2 * _ENDPOINT_COUNT:
            steps = np.concatenate([steps[:_ENDPOINT_COUNT], steps[-_ENDPOINT_COUNT:]])
        states = self._hasher.get_states(run)[steps] / self._scale
        distances = cdist(states, states, "chebyshev")
        min_length = max(MIN_CYCLE_STEPS, min_fraction * (run.length - first_step))
        for tolerance in (0, _STATE_TOLERANCE):
            lengths = np.where(distances <= tolerance, steps - steps[:, None], 0)
            start, stop = np.unravel_index(lengths.argmax(), lengths.shape)
            if lengths[start, stop] >= min_length:
                window = Window(int(steps[start]), int(steps[stop]))
                return Cycle(window, tolerance == 0, run.rewards[slice(*window)])
        return None

    def find_final_cycle(self, run: Episode) -> Cycle | None:
        """Return a cycle that covers at least half of the second half of `run`, if there is one."""
        return self.find_cycle(run, run.length // 2, min_fraction=0.5)
