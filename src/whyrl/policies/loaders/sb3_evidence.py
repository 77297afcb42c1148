"""What a model's last training observations show about VecNormalize.

Stable-Baselines3 keeps `_last_obs`, which the policy was given, and `_last_original_obs`, which is:

- with VecNormalize, the raw form of `_last_obs` (off-policy) or of the run's first observation (others);
- without it, the observation one step before `_last_obs` (off-policy) or None (others).
"""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError, describe_exception
from whyrl.io.pickles import get_mapping, read_array
from whyrl.policies.normalization import Normalizer

#: An array of shape (environment count, ...) for each key of a Dict observation, or under "".
type Batch = Mapping[str, np.ndarray]

_MAX_CIRCLE_FEATURES = 64
_CIRCLE_TOLERANCE = 3e-7
_PROBE_EPISODES = 30
_PROBE_STEPS = 100
_ACTION_CHANGE_PROBABILITY = 0.3
_RANGE_MARGIN = 2.0
_MIN_OUTLIER_FRACTION = 0.25


def to_batch(value: Any) -> Batch:
    """Return the arrays in `value`, which is an array, a dict of arrays, a stand-in for either, or None."""
    if value is None:
        return {}
    return {key: read_array(part) for key, part in (get_mapping(value) or {"": value}).items()}


@dataclass(frozen=True)
class TrainingEvidence:
    """The end of a training run.

    Attributes:
        last: `_last_obs`. It is empty before training, and after `load(path, env)`.
        original: `_last_original_obs`.
        observation_space: The policy's, if the model has one.
        is_trained: Whether `num_timesteps` is positive.
        is_off_policy: Whether the algorithm has a replay buffer.
        is_last_current: False for ARS, which never updates `_last_obs`.
        is_float32_output: Whether this version's VecNormalize returns float32, as from 1.2 on.
    """

    last: Batch
    original: Batch
    observation_space: spaces.Space | None
    is_trained: bool
    is_off_policy: bool
    is_last_current: bool = True
    is_float32_output: bool = True

    @property
    def can_verify(self) -> bool:
        """Whether `compute_error` can tell the right statistics from others."""
        return bool(self.last) and self.is_last_current

    def infer_normalization(self) -> bool | None:
        """Return whether the policy's observations were normalised, or None if the model does not show."""
        if not any(isinstance(space, spaces.Box | None) for space in self._get_spaces().values()):
            return False  # VecNormalize takes only Box observations
        if not self.original:
            return False if self.is_trained and not self.is_off_policy else None
        verdicts = {self._compare_entry(key) for key in self.last}
        if verdicts == {False}:
            return False  # no VecNormalize, or one for rewards only
        return True if True in verdicts or not self.is_off_policy else None

    def compute_error(self, normalizer: Normalizer, old_observations: Batch) -> float:
        """Return how far `normalizer` is from reproducing `last`, in standard deviations.

        Args:
            normalizer: The candidate statistics.
            old_observations: The `old_obs` saved with them: the last raw observations that they saw.
        """
        raw = self.original if self.is_off_policy else old_observations
        if not self.can_verify or raw.keys() != self.last.keys():
            return math.inf
        errors = []
        for key in normalizer.moments or raw:
            if key not in raw or (
                key in normalizer.moments and normalizer.moments[key][0].shape != raw[key].shape[1:]
            ):
                return math.inf
            expected = _get_last_frame(self.last[key], raw[key].shape[-1])
            if expected.shape != raw[key].shape:
                return math.inf
            errors.append(np.abs(normalizer.apply(raw[key], key) - expected.astype(np.float64)).max())
        return float(max(errors))

    def list_undecided_keys(self) -> list[str]:
        """Return the keys whose stored arrays could be either raw or normalised."""
        return [key for key in self.last if key in self.original and self._compare_entry(key) is None]

    def _get_spaces(self) -> Mapping[str, spaces.Space | None]:
        space = self.observation_space
        return space.spaces if isinstance(space, spaces.Dict) else {"": space}

    def _compare_entry(self, key: str) -> bool | None:
        if key not in self.original:  # a wrapper outside VecNormalize changed the keys
            return None
        last = self.last[key]
        original = self.original[key]
        space = self._get_spaces()[key]
        if last.dtype.kind != "f" or not isinstance(space, spaces.Box):
            return False
        if last.dtype != original.dtype:
            return True
        if last.dtype == np.float64 and self.is_float32_output:
            return False
        width = original.shape[-1]
        last, low, high = (_get_last_frame(array, width) for array in (last, space.low, space.high))
        if last.shape != original.shape:
            return None
        if ((last == original) & (original != 0)).any():  # a constant 0 stays 0 when it is normalised
            return False
        if (pairs := _find_unit_circle_pairs(original)).any():  # the cosine and sine of an angle
            return not (pairs & _find_unit_circle_pairs(last)).any()
        is_last_outside, is_original_outside = ((array < low) | (array > high) for array in (last, original))
        return True if is_last_outside.any() and not is_original_outside.any() else None


@dataclass
class RawObservationCheck:
    """Tests the assumption that an off-policy model's last observation is raw.

    If it is, it is one step after the original observation or follows a reset. The check steps the
    environment with random actions until it has seen steps that large, or resets that near.
    """

    evidence: TrainingEvidence
    message: str
    _is_passed: bool = field(default=False, init=False)

    def __call__(self, env: gym.Env) -> None:
        """Raise InputError with `message` if `env` cannot have produced the last observation."""
        if self._is_passed:
            return
        widths = self._get_frame_widths(env.observation_space)
        if widths is None:
            return  # another environment, which `bind_spaces` rejects
        try:
            self._is_passed = self._probe_env(env, widths)
        except Exception as error:  # an environment may reject random actions and accept the agent's
            warnings.warn(
                "whyrl could not check whether the agent needs VecNormalize statistics: with random actions, "
                f"the environment raised {describe_exception(error)}. It runs without any.",
                stacklevel=2,
            )
            self._is_passed = True
        if not self._is_passed:
            raise InputError(self.message)

    def _get_frame_widths(self, space: gym.Space) -> list[int] | None:
        """Return the size of the last axis of each undecided entry, or None if `space` is incompatible."""
        entries = space.spaces if isinstance(space, gym.spaces.Dict) else {"": space}
        widths = []
        for key in self.evidence.list_undecided_keys():
            shape = entries[key].shape if key in entries else None
            if not shape or self.evidence.last[key].shape[-1] % shape[-1]:
                return None
            widths.append(shape[-1])
        return widths

    def _probe_env(self, env: gym.Env, widths: list[int]) -> bool:
        """Return whether the last training observation can be a raw observation of `env`."""
        keys = self.evidence.list_undecided_keys()

        def join_entries(batch: Batch) -> np.ndarray:
            frames = (_get_last_frame(batch[key], width) for key, width in zip(keys, widths, strict=True))
            return np.hstack([frame.reshape(len(frame), -1) for frame in frames], dtype=np.float64)

        def encode_observation(observation: Any) -> np.ndarray:
            return join_entries({key: np.array([observation[key] if key else observation]) for key in keys})

        last = join_entries(self.evidence.last)
        original = join_entries(self.evidence.original)
        rng = np.random.default_rng(0)
        action_space = copy.deepcopy(env.action_space)
        action_space.seed(0)
        max_change = np.zeros(last.shape[1])
        starts = []
        is_suspect = last != np.round(last)  # until that feature is seen with a fractional value
        for seed in range(_PROBE_EPISODES):
            starts.append(state := encode_observation(env.reset(seed=seed)[0]))
            middle = np.mean([np.min(starts, 0), np.max(starts, 0)], 0)
            radius = np.ptp(starts, 0) / 2
            action = action_space.sample()
            for _ in range(_PROBE_STEPS):
                is_suspect &= state == np.round(state)
                follows_reset = _is_within(last - middle, radius, is_suspect)
                if np.mean(follows_reset | _is_within(last - original, max_change, is_suspect)) >= 0.5:
                    return True
                if rng.random() < _ACTION_CHANGE_PROBABILITY:  # held actions reach higher speeds
                    action = action_space.sample()
                observation, _, terminated, truncated, _ = env.step(action)
                previous = state
                state = encode_observation(observation)
                max_change = np.maximum(max_change, np.abs(state - previous)[0])
                if terminated or truncated:
                    break
        return False


def _is_within(differences: np.ndarray, limits: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
    """Return, for each row of `differences`, whether few entries are suspect or far beyond `limits`."""
    is_outlier = is_suspect | (np.abs(differences) > _RANGE_MARGIN * limits + 1e-6)
    return is_outlier.mean(axis=1) < _MIN_OUTLIER_FRACTION


def _get_last_frame(array: np.ndarray, width: int) -> np.ndarray:
    """VecFrameStack joins frames on the last axis, with the newest at the end."""
    return array[..., -width:]


def _find_unit_circle_pairs(batch: np.ndarray) -> np.ndarray:
    """Return a matrix that is true where two features' squares sum to 1 in every row of `batch`."""
    squares = np.square(batch.reshape(len(batch), -1)[:, :_MAX_CIRCLE_FEATURES], dtype=np.float64)
    squares[(squares == 0) | (squares == 1)] = np.nan  # a flag and a feature near 0 are not an angle
    return (np.abs(squares[:, :, None] + squares[:, None, :] - 1) < _CIRCLE_TOLERANCE).all(axis=0)
