"""The environment in which an agent is retrained. Some episodes start from a state of a recorded episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.seeding import Stream
from whyrl.envs import reseeding
from whyrl.runners.rollout import Rollout
from whyrl.runners.serial import SerialRunner

#: Reset seeds for training. They are above every seed that whyrl selects or evaluates on.
_SEED_RANGE = (2**32, 2**33)


@dataclass
class RestartPool:
    """The state that all copies of `RestartStateEnv` share.

    Attributes:
        starts: The (episode, step) pairs from which an episode may start.
        probability: The probability that an episode starts from one of `starts`, and not from a reset.
        step_count: The simulator steps spent so far, including those replayed to reach a start.
    """

    starts: Sequence[tuple[Episode, int]]
    probability: float
    step_count: int = 0


class RestartStateEnv(gym.Env):
    """The environment of `runner`, with restarts and with observations encoded for the network.

    Args:
        runner: Owns the live environment.
        pool: The restart states and the step counter.
        encode_observation: Maps an observation to the network's input, of shape (input_size,).
        input_size: The length of that input.
        action_space: The action space that the learner uses.
    """

    def __init__(
        self,
        runner: SerialRunner,
        pool: RestartPool,
        encode_observation: Callable[[Any], np.ndarray],
        input_size: int,
        action_space: gym.Space,
    ) -> None:
        self._runner = runner
        self._pool = pool
        self._encode_observation = encode_observation
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (input_size,), np.float32)
        self.action_space = action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng, pool = self.np_random, self._pool
        if pool.starts and rng.random() < pool.probability:
            episode, step = pool.starts[int(rng.integers(len(pool.starts)))]
            self._rollout = self._runner.resume_episode(episode, step)
            pool.step_count += step
            noise = (Stream.RESTART, int(rng.integers(2**63)))
            self._rollout.memory = reseeding.reseed_generators(
                self._runner.env, self._rollout.agent_rng, self._rollout.memory, noise
            )
        else:
            self._rollout = Rollout(self._runner, int(rng.integers(*_SEED_RANGE)))
        return self._encode_observation(self._rollout.observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rollout = self._rollout.step(self._runner.validate_action(action))
        self._pool.step_count += 1
        terminated = bool(rollout.terminated)
        truncated = rollout.ended and not terminated
        return (
            self._encode_observation(rollout.observation),
            float(rollout.rewards[-1]),
            terminated,
            truncated,
            {},
        )

    def action_masks(self) -> np.ndarray | None:
        return self._rollout.get_mask()
