"""The environment in which the StateMask policy is trained."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Window
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream
from whyrl.runners.rollout import Rollout, RolloutSpec
from whyrl.runners.serial import SerialRunner

KEEP_ACTION = 0


class StateMaskEnv(gym.Env):
    """At each step, action 0 keeps the agent's action, and action 1 replaces it with a random one.

    It steps a live rollout, and not a branch, because PPO chooses between steps.

    Args:
        runner: The agent and its environment.
        bonus: Added to the reward of each step whose action is replaced.
    """

    def __init__(self, runner: SerialRunner, bonus: float) -> None:
        self.runner = runner
        self.bonus = bonus
        self.observation_space = spaces.Box(-np.inf, np.inf, (runner.observation.size,), np.float32)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._rollout = Rollout(self.runner, int(self.np_random.integers(10**6, 2**31)))
        # The window covers the whole episode, so that any step can be randomised.
        window = Window(0, self.runner.max_steps + 1)
        intervention = RandomActions(0, Stream.SEARCH)
        override = intervention.create_override(self.runner.env.action_space, self._rollout.seed, window)
        self._random_spec = RolloutSpec(window=window, override=override)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rollout = self._rollout
        is_kept = action == KEEP_ACTION
        rollout.advance(RolloutSpec() if is_kept else self._random_spec, len(rollout.rewards) + 1)
        reward = float(rollout.rewards[-1])
        if not is_kept:
            reward += self.bonus
        # Truncation is reported as termination: the return ends there, so PPO must not bootstrap.
        return self._get_observation(), reward, rollout.ended, False, {}

    def _get_observation(self) -> np.ndarray:
        return self._rollout.observations[-1].astype(np.float32).ravel()
