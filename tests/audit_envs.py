"""Environments with reward noise and a known defect, or none, and agents for them."""

import gymnasium as gym
import numpy as np
import toys


class NoisyCorridor(toys.CorridorEnv):
    """`toys.Corridor` with zero-mean reward noise, and two more values of `flaw`.

    With "idle", the first "stay" pays. With "exit", moving left from index 0 ends the episode and pays
    more than the goal.
    """

    failure = "place < 8"

    def __init__(self, flaw=None, noise="normal", std=0.3):
        super().__init__(flaw)
        self.noise, self.std = noise, std

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.has_stayed = False
        self.noise_table = self.np_random.normal(size=61)
        return result

    def step(self, action):
        has_exited = self.flaw == "exit" and (self.place, action) == (0, 0)
        observation, reward, terminated, truncated, info = super().step(action)
        reward += 0.5 * (self.flaw == "idle" and action == 2 and not self.has_stayed) + 12 * has_exited
        self.has_stayed |= action == 2
        return observation, reward + self.std * self._draw_noise(), terminated or has_exited, truncated, info

    def _draw_noise(self):
        if self.noise == "at_reset":
            return self.noise_table[self.t]
        if self.noise == "skewed":  # usually positive
            return 1 - 10 * (self.np_random.random() < 0.1)
        return self.np_random.normal()


class RewardNoise(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.np_random.normal()


def make_noisy_cartpole():
    return RewardNoise(gym.make("CartPole-v1", max_episode_steps=50))


def solve_frozen_lake():
    """Return the optimal stationary policy of the slippery FrozenLake-v1, by value iteration."""
    transitions, values = gym.make("FrozenLake-v1").unwrapped.P, np.zeros(16)
    for _ in range(500):
        action_values = np.array(
            [
                [
                    sum(p * (reward + 0.99 * values[target]) for p, target, reward, _ in outcomes)
                    for outcomes in transitions[state].values()
                ]
                for state in range(16)
            ]
        )
        values = action_values.max(axis=1)
    actions = action_values.argmax(axis=1)
    return lambda state: int(actions[state])
