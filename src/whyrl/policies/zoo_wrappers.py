"""The environment wrappers of the RL Zoo and sb3-contrib, with their class names and parameters.

Unlike the originals, these leave the wrapped environment's spaces unchanged and import no torch.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_DICT_KEY = "observation"  # the entry that is extended in a goal-conditioned environment
_VELOCITY_INDICES = {
    "CartPole": [1, 3],
    "LunarLander": [2, 3, 5],
    "LunarLanderContinuous": [2, 3, 5],
    "MountainCar": [1],
    "MountainCarContinuous": [1],
    "Pendulum": [2],
}

type StepResult = tuple[Any, Any, bool, bool, dict[str, Any]]


class _VectorWrapper(gym.Wrapper):
    """Replaces a vector observation, or the vector under "observation" in a Dict."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        vector_space = space[_DICT_KEY] if isinstance(space, spaces.Dict) else space
        if not isinstance(vector_space, spaces.Box) or len(vector_space.shape) != 1:
            raise TypeError(f"observations must be a one-dimensional Box, got {space}")
        self._vector_space = vector_space

    def _set_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        dtype = self._vector_space.low.dtype
        box = spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
        space = self.env.observation_space
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict(list({**space.spaces, _DICT_KEY: box}.items()))
        else:
            self.observation_space = box

    def _convert(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return {**observation, _DICT_KEY: self._extend(observation[_DICT_KEY])}
        return self._extend(observation)

    def _extend(self, vector: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class TimeFeatureWrapper(_VectorWrapper):
    """Appends the fraction of `max_steps` that remains, or the constant 1 with `test_mode`."""

    def __init__(self, env: gym.Env, max_steps: int = 1000, test_mode: bool = False) -> None:
        super().__init__(env)
        self._set_bounds(np.hstack([self._vector_space.low, [0]]), np.hstack([self._vector_space.high, [1]]))
        self._time_limit = max_steps
        self._is_constant = test_mode
        self._step_count = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._step_count = 0
        observation, info = self.env.reset(**arguments)
        return self._convert(observation), info

    def step(self, action: Any) -> StepResult:
        self._step_count += 1
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._convert(observation), reward, terminated, truncated, info

    def _extend(self, vector: np.ndarray) -> np.ndarray:
        remaining = 1.0 if self._is_constant else 1 - self._step_count / self._time_limit
        return np.append(vector, np.array(remaining, self._vector_space.dtype))


class HistoryWrapper(_VectorWrapper):
    """Observes the last `horizon` observations, then the last `horizon` actions, padded with zeros."""

    def __init__(self, env: gym.Env, horizon: int = 2) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise TypeError(f"actions must be a Box, got {env.action_space}")
        boxes = self._vector_space, env.action_space
        self._set_bounds(
            np.concatenate([np.tile(box.low, horizon) for box in boxes]),
            np.concatenate([np.tile(box.high, horizon) for box in boxes]),
        )
        self._observations, self._actions = (np.zeros((horizon, *box.shape), box.dtype) for box in boxes)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._observations.fill(0)
        self._actions.fill(0)
        observation, info = self.env.reset(**arguments)
        return self._convert(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._actions[:] = [*self._actions[1:], action]
        return self._convert(observation), reward, terminated, truncated, info

    def _extend(self, vector: np.ndarray) -> np.ndarray:
        self._observations[:] = [*self._observations[1:], vector]
        return np.concatenate([self._observations.ravel(), self._actions.ravel()])


class FrameSkip(gym.Wrapper):
    """Repeats each action `skip` times and sums the rewards."""

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        super().__init__(env)
        self._repeat_count = skip

    def step(self, action: Any) -> StepResult:
        rewards: list[float] = []
        terminated = truncated = False
        while len(rewards) < self._repeat_count and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
        return observation, sum(rewards), terminated, truncated, info


class ActionSmoothingWrapper(gym.Wrapper):
    """Applies the moving average of the actions, in which the past has weight `smoothing_coef`."""

    def __init__(self, env: gym.Env, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self._decay = smoothing_coef
        self._average: Any = 0.0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._average = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> StepResult:
        self._average = self._decay * self._average + (1 - self._decay) * action
        return self.env.step(self._average)


class ActionNoiseWrapper(gym.ActionWrapper):
    """Adds Gaussian noise with standard deviation `noise_std`, from NumPy's global generator."""

    def __init__(self, env: gym.Env, noise_std: float = 0.1) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise TypeError(f"actions must be a Box, got {env.action_space}")
        self._std = noise_std
        self._low = env.action_space.low
        self._high = env.action_space.high

    def action(self, action: np.ndarray) -> np.ndarray:
        noise = np.random.normal(0, self._std, np.shape(action))  # each rollout seeds that generator
        return np.clip(action + noise, self._low, self._high)


class DelayedRewardWrapper(gym.Wrapper):
    """Returns the accumulated reward at every `delay`-th step and at the last step, and 0 otherwise."""

    def __init__(self, env: gym.Env, delay: int = 10) -> None:
        super().__init__(env)
        self._delay = delay
        self._pending_rewards: list[float] = []

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._pending_rewards = []
        return self.env.reset(**arguments)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._pending_rewards.append(float(reward))
        total = 0.0
        if terminated or truncated or len(self._pending_rewards) == self._delay:
            total = sum(self._pending_rewards)
            self._pending_rewards = []
        return observation, total, terminated, truncated, info


class TruncatedOnSuccessWrapper(gym.Wrapper):
    """Adds `reward_offset` to each reward, and truncates after `n_successes` consecutive `is_success`."""

    def __init__(self, env: gym.Env, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self._offset = reward_offset
        self._required_count = n_successes
        self._success_count = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._success_count = 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._success_count = self._success_count + 1 if info.get("is_success") else 0
        truncated = truncated or self._success_count >= self._required_count
        return observation, float(reward) + self._offset, terminated, truncated, info


class MaskVelocityWrapper(gym.ObservationWrapper):
    """Sets the velocity entries of a classic control or lander observation to zero."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        name = env.unwrapped.spec.name if env.unwrapped.spec else type(env.unwrapped).__name__
        if name not in _VELOCITY_INDICES:
            raise ValueError(f"the velocity entries of {name} are not known")
        self._indices = _VELOCITY_INDICES[name]

    def observation(self, observation: np.ndarray) -> np.ndarray:
        masked = np.array(observation)
        masked[self._indices] = 0
        return masked


class ZeroBasedActions(gym.Wrapper):
    """Declares discrete actions as 0 to n - 1, and passes them on unchanged.

    Stable-Baselines3 ignores a space's `start`, so those are the values that it sent during training."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        if isinstance(space, spaces.Discrete):
            self.action_space = spaces.Discrete(int(space.n))
        elif isinstance(space, spaces.MultiDiscrete):
            self.action_space = spaces.MultiDiscrete(space.nvec)
        if self.action_space != space:
            self.action_names = ()  # the environment's names count from `start`
