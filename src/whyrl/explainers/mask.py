"""The StateMask/RICE mask (Cheng et al., 2023 and 2024): learn where random actions cost no reward."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, require_count
from whyrl.core.threads import limit_torch_threads
from whyrl.envs.reseeding import preserve_globals
from whyrl.explainers.state_mask_env import KEEP_ACTION, StateMaskEnv
from whyrl.explainers.step_filter import StepScorer
from whyrl.runners.serial import SerialRunner

_ENV_COUNT = 32
_STEPS_PER_ROLLOUT = 2048  # over all environments
_DEFAULT_STEPS = 300_000


@runtime_checkable
class LiveEnvSource(Protocol):
    """What the mask needs of a simulator: environments to step, and a counter of the steps taken."""

    steps: int

    def open_live_runners(self, count: int, /) -> AbstractContextManager[list[SerialRunner]]:
        """Provide up to `count` environments in this process."""


@dataclass(eq=False)
class StateMask(StepScorer):
    """Trains a PPO policy to keep or randomise each action. A step's score is the probability of keeping.

    Args:
        steps: The simulator steps to train for.
        bonus: The reward for randomising an action, as a multiple of the mean absolute reward.
    """

    tuning_candidates = ({}, {"bonus": 0.02}, {"bonus": 0.5})

    keep: float = 1.0
    steps: int = _DEFAULT_STEPS
    bonus: float = 0.1

    @classmethod
    def match_step_budget(cls, step_count: int) -> dict[str, Any]:
        """Allow 10% more than `step_count`, and never less than the default."""
        return {"steps": max(_DEFAULT_STEPS, round(1.1 * step_count))}

    @limit_torch_threads()
    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        require_count("steps", self.steps)
        super().fit(episodes, simulator)
        source = self._require_simulator(simulator)
        if not isinstance(source, LiveEnvSource):
            raise InputError(
                "StateMask steps the environment, so `simulator` must be a whyrl.Simulator, not "
                f"{type(source).__name__}."
            )
        rewards = np.concatenate([episode.rewards for episode in episodes])
        bonus = self.bonus * float(np.abs(rewards).mean())
        with source.open_live_runners(_ENV_COUNT) as runners, preserve_globals():
            env_factories = [partial(StateMaskEnv, runner, bonus) for runner in runners]
            self._normalized_env = VecNormalize(DummyVecEnv(list(env_factories)))
            model = PPO(
                "MlpPolicy",
                self._normalized_env,
                learning_rate=1e-3,
                n_steps=_STEPS_PER_ROLLOUT // len(runners),
                batch_size=256,
                n_epochs=4,
                seed=self.random_state,
                device="cpu",
            )
            self.policy_ = model.learn(self.steps).policy
        source.steps += model.num_timesteps
        return self

    @limit_torch_threads()
    @torch.no_grad()
    def score_steps(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[np.ndarray]:
        self._require_fitted("policy_")
        probabilities = []
        for episode in episodes:
            states = self._normalized_env.normalize_obs(episode.states.astype(np.float32))
            distribution = self.policy_.get_distribution(torch.as_tensor(states))
            probabilities.append(distribution.log_prob(torch.tensor(KEEP_ACTION)).exp().numpy())
        return probabilities
