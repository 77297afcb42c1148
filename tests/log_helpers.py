"""Seeded rollouts that tests write in each log format, and the comparison with what whyrl reads back."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import whyrl


class Rollout(NamedTuple):
    observations: np.ndarray  # T + 1
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool

    @property
    def is_last(self):
        return np.arange(len(self.rewards)) == len(self.rewards) - 1


class RandomEnv(gym.Env):
    """Observations are seeded samples of any space. It terminates at random, or is truncated at step 6."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.step_count = 0
        return self.observation_space.sample(), {"is_success": False}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count > 1 and bool(self.np_random.random() < 0.2)
        truncated = self.step_count == 6 and not terminated
        reward = float(self.np_random.integers(1, 9)) / 4
        return self.observation_space.sample(), reward, terminated, truncated, {"is_success": terminated}


class RolloutRecorder(gym.Wrapper):
    """Records the true episodes, as the environment sees them."""

    def __init__(self, env, rollouts):
        super().__init__(env)
        self.rollouts = rollouts

    def reset(self, **arguments):
        observation, _ = self.env.reset(**arguments)
        self.observations = [observation]
        self.actions = []
        self.rewards = []
        return observation, {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self.observations.append(observation)
        self.actions.append(np.array(action))
        self.rewards.append(reward)
        if len(self.rewards) == 1:
            self.rollouts.append(None)
        self.rollouts[-1] = Rollout(
            *map(np.array, (self.observations, self.actions, self.rewards)), terminated
        )
        return observation, reward, terminated, truncated, {}


def create_box(*shape):
    return spaces.Box(-1, 1, shape)


def create_image_space(side=36):
    return spaces.Box(0, 255, (side, side, 3), np.uint8)


def collect_rollouts(observation_space, action_space, episode_count=8):
    """Return rollouts of RandomEnv, some terminated and at least two truncated."""
    env = RandomEnv(observation_space, action_space)
    action_space.seed(0)
    rollouts = []
    for seed in range(episode_count):
        observations = [env.reset(seed=seed)[0]]
        actions = []
        rewards = []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        rollouts.append(Rollout(np.array(observations), np.array(actions), np.array(rewards), terminated))
    assert 0 < sum(rollout.terminated for rollout in rollouts) < episode_count - 1
    return rollouts


def concatenate_steps(rollouts):
    return {
        "observations": np.concatenate([rollout.observations[:-1] for rollout in rollouts]),
        "actions": np.concatenate([rollout.actions for rollout in rollouts]),
        "rewards": np.concatenate([rollout.rewards for rollout in rollouts]),
        "terminals": np.concatenate([rollout.is_last & rollout.terminated for rollout in rollouts]),
        "timeouts": np.concatenate([rollout.is_last & (not rollout.terminated) for rollout in rollouts]),
    }


def assert_same_episodes(episodes, rollouts, *, finals=True, endings=True):
    """Compare the steps, and optionally the final observations and `terminated`."""
    assert [episode.length for episode in episodes] == [len(rollout.rewards) for rollout in rollouts]
    assert not finals or episodes.origin["final_observations"]
    for episode, rollout in zip(episodes, rollouts, strict=True):
        count = episode.length + 1 if finals else episode.length
        np.testing.assert_array_equal(
            episode.observations[:count].ravel(), rollout.observations[:count].ravel()
        )
        np.testing.assert_array_equal(episode.actions.ravel(), rollout.actions.ravel())
        np.testing.assert_allclose(episode.rewards, rollout.rewards, rtol=1e-6)
        assert not endings or episode.terminated == rollout.terminated


def get_lengths(source: Any, columns=None, **options):
    return [episode.length for episode in whyrl.read_episodes(source, columns, **options)]


def get_report(episodes):
    """Return the text that `whyrl check` prints about how the log was read."""
    return " ".join([*episodes.origin["reading"], *episodes.origin["notes"]])
