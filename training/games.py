"""Train the bundled agents of the games and battles, and overwrite their files.

    python training/games.py [TASK ...]

Each keeps the checkpoint that does best on selection seeds, and takes a few minutes on one core.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from masked_dqn import FIRST_TRAINING_SEED, InputScaling
from qmix import train_qmix
from security_tasks import select_checkpoint

from whyrl.tasks import TASKS, get_agent_path


class SingleAgentBatch:
    """Single-agent environments as a batch of one-member teams, in the interface of `train_qmix`."""

    def __init__(self, env_id, env_count, reward_scale=1.0, **env_args):
        self.envs = [gym.make(env_id, disable_env_checker=True, **env_args) for _ in range(env_count)]
        self.reward_scale = reward_scale
        self.spaces = self.envs[0].observation_space, self.envs[0].action_space

    def reset(self):
        observations = [env.reset(seed=FIRST_TRAINING_SEED + index)[0] for index, env in enumerate(self.envs)]
        return self._stack_results([(observation, 0, False) for observation in observations])

    def step(self, actions):
        pairs = zip(self.envs, actions, strict=True)
        return self._stack_results([self._step_env(env, member_actions) for env, member_actions in pairs])

    def _step_env(self, env, member_actions):
        observation, reward, terminated, truncated, _ = env.step(self._join_actions(member_actions))
        reward = self._transform_reward(observation, reward)
        done = terminated or truncated
        if done:
            observation, _ = env.reset()
        return observation, reward, done

    def _stack_results(self, results):
        observations, rewards, dones = zip(*results, strict=True)
        member_observations = np.array([self._split_observation(observation) for observation in observations])
        masks = np.ones((*member_observations.shape[:2], self.spaces[1].n), bool)
        return member_observations, masks, np.array(rewards), np.array(dones)

    def _join_actions(self, member_actions):
        return int(member_actions[0])

    def _split_observation(self, observation):
        return [observation]

    def _transform_reward(self, observation, reward):
        return self.reward_scale * reward


class PredatorBatch(SingleAgentBatch):
    """Predator teams. Collisions are rare at first, so the distance to the prey is penalized too."""

    def __init__(self, env_id, env_count):
        super().__init__(env_id, env_count)
        self.spaces = get_member_spaces(self.envs[0])

    def _join_actions(self, member_actions):
        return member_actions

    def _split_observation(self, observation):
        return [features for _, features in observation]

    def _transform_reward(self, observation, reward):
        prey_distances = [np.hypot(*features[12:14]) for _, features in observation]
        return reward / 10 - 0.05 * sum(prey_distances)


class BattleBatch:
    """SMAX battles, vectorized with JAX, in the interface of `train_qmix`."""

    def __init__(self, env_id, env_count):
        import jax

        env = gym.make(env_id)
        dynamics = env.unwrapped.env.dynamics
        self.spaces = get_member_spaces(env)
        self._draw_keys = partial(
            np.random.default_rng(0).integers, 2**32, size=(env_count, 2), dtype=np.uint32
        )

        def step_with_autoreset(key, state, actions):
            step_result = dynamics.step(key, state, actions)
            reward, done = step_result[1]["reward"], step_result[1]["done"]
            state, outputs = jax.tree.map(partial(jax.numpy.where, done), dynamics.reset(key), step_result)
            return state, outputs | {"reward": reward, "done": done}

        self._reset = jax.jit(jax.vmap(dynamics.reset))
        self._step = jax.jit(jax.vmap(step_with_autoreset))

    def reset(self):
        self._state, outputs = self._reset(self._draw_keys())
        return self._convert_outputs(outputs)

    def step(self, actions):
        self._state, outputs = self._step(self._draw_keys(), self._state, actions.astype(np.int32))
        return self._convert_outputs(outputs)

    def _convert_outputs(self, outputs):
        arrays = {name: np.array(value) for name, value in outputs.items()}
        return arrays["observations"], arrays["masks"], 5 * arrays["reward"], arrays["done"]


def get_member_spaces(env):
    """Return the observation and action space that the members of a team environment share."""
    return next(iter(env.unwrapped.member_spaces.values()))


class TrainingConfig(NamedTuple):
    make_envs: Callable[[str], Any]  # takes the environment id
    algorithm: str  # for the agent's description
    hyperparameters: dict[str, Any]  # of `train_qmix`


FLAPPY_BIRD_SCALING = InputScaling(0.35, np.array([0.3, 0.1, 0.1] * 3 + [0.1, 0.6, 0.4]))
SMAX_SCALING = InputScaling(scale=0.3)
CONFIGS = {
    "lunar-lander": TrainingConfig(
        partial(SingleAgentBatch, env_count=8, reward_scale=0.03),
        "DQN",
        {"updates": 100_000, "hidden_size": 96, "discount": 0.995, "scaling": InputScaling(scale=0.4)},
    ),
    "flappy-bird": TrainingConfig(
        partial(SingleAgentBatch, env_count=16, max_episode_steps=5000),
        "DQN",
        {"updates": 80_000, "hidden_size": 64, "discount": 0.97, "scaling": FLAPPY_BIRD_SCALING},
    ),
    "predator-prey": TrainingConfig(
        partial(PredatorBatch, env_count=4),
        "QMIX",
        {"updates": 50_000, "hidden_size": 64, "discount": 0.9, "epsilon": 0.1},
    ),
    "smax-3m": TrainingConfig(
        partial(BattleBatch, env_count=32),
        "QMIX",
        {"updates": 40_000, "hidden_size": 64, "discount": 0.97, "scaling": SMAX_SCALING},
    ),
    "smax-2s-vs-1sc": TrainingConfig(
        partial(BattleBatch, env_count=32),
        "QMIX",
        {"updates": 50_000, "hidden_size": 64, "discount": 0.99, "scaling": SMAX_SCALING, "n_steps": 5},
    ),
}

if __name__ == "__main__":
    for task in sys.argv[1:] or CONFIGS:
        config = CONFIGS[task]
        env_id = TASKS[task].env
        checkpoints = list(train_qmix(config.make_envs(env_id), **config.hyperparameters))
        agent = select_checkpoint(checkpoints[-16:], env_id)
        replace(agent, description=f"bundled {config.algorithm}").save(get_agent_path(task))
