"""Small environments with known ground truth, and agents for them."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class PlantedStepEnv(gym.Env):
    """Only the action at one step matters: 1 wins and anything else loses, paid at the very end.

    Five steps later comes a large decoy reward that no action changes. `cue` shows the step in the state.
    """

    feature_names = ("time", "cue", "noise")
    action_names = ("wait", "jump", "duck")
    failure = "final_reward < 0"

    def __init__(self, length=40, cue=True):
        self.length = length
        self.cue = cue
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(3)

    @staticmethod
    def get_critical_step(seed, length=40):
        """Return the step at which the action matters."""
        return 2 + seed * 7 % (length - 10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.won = False
        self.at = self.get_critical_step(seed, self.length)
        return self._get_observation(), {}

    def step(self, action):
        self.won |= self.t == self.at and action == 1
        reward = self.np_random.uniform(20, 40) if self.t == self.at + 5 else 0.0
        self.t += 1
        done = self.t == self.length
        if done:
            reward = 10.0 if self.won else -10.0
        return self._get_observation(), reward, done, False, {}

    def _get_observation(self):
        cue = self.cue and self.t == self.at
        return np.array([self.t / self.length, cue, self.np_random.normal()], np.float32)


class CoinFlipEnv(PlantedStepEnv):
    """Actions do nothing. A coin tossed at the last step decides."""

    def step(self, action):
        observation, reward, done, *rest = super().step(0)
        return observation, float(self.np_random.choice([-10, 10])) if done else reward, done, *rest


class ActionConsumesNoiseEnv(PlantedStepEnv):
    """Actions seem to matter, but only because they use up random numbers."""

    def step(self, action):
        self.np_random.random(int(action))
        observation, _, done, *rest = super().step(0)
        return observation, (10.0 if self.np_random.random() < 0.7 else -10.0) * done, done, *rest


class UnseededEnv(PlantedStepEnv):
    """From step 4 on, one feature comes from a generator that no seed controls."""

    def step(self, action):
        observation, *rest = super().step(action)
        if self.t >= 4:
            observation[2] = np.random.default_rng().normal()
        return observation, *rest


class FaultyEnv(PlantedStepEnv):
    """`fault` is "raise" or "nan" (both at step 3), "print" or "endless"."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        observation, reward, done, truncated, info = super().step(action)
        if self.fault == "raise" and self.t == 4:
            raise RuntimeError("the rotor fell off")
        if self.fault == "nan" and self.t == 4:
            observation[2] = np.nan
        if self.fault == "print":
            print("chatter")
            os.write(1, b"chatter from C\n")
        return observation, reward, done and self.fault != "endless", truncated, info


class GlobalNoiseEnv(PlantedStepEnv):
    """Draws from the global generator of NumPy."""

    def _get_observation(self):
        return np.array([self.t, 0, np.random.normal()], np.float32)


class MaskedEnv(PlantedStepEnv):
    """Raises on an illegal action."""

    def action_masks(self):
        return np.arange(3) != 1 + self.t % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class SteeringEnv(PlantedStepEnv):
    """PlantedStepEnv with a continuous action, which must exceed 0.5."""

    action_names = ("throttle",)

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def step(self, action):
        return super().step(int(action[0] > 0.5))


def select_wait(observation):
    return 0


def select_occasional_jump(observation):
    return int(observation[2] > 0)


def select_idle(observation):
    return np.zeros(1, np.float32)


def select_balancing_action(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def make_relay_env(members=("ann", "bob", "cy"), continuous=False, length=30):
    """PlantedStepEnv for a team: one member must jump at one step, and the last member leaves halfway."""
    from pettingzoo import ParallelEnv

    class RelayEnv(ParallelEnv):
        metadata = {}  # noqa: RUF012
        possible_agents = members
        feature_names = ("time", "cue", "noise")
        action_names = ("throttle",) if continuous else ("wait", "jump", "duck")
        failure = "not info['won']"

        def observation_space(self, agent):
            return spaces.Box(-np.inf, np.inf, (3,), np.float32)

        def action_space(self, agent):
            return spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            self.rng = np.random.default_rng(seed)
            self.agents = list(members)
            self.t = 0
            self.won = False
            self.who, self.at = get_relay_fault(seed, members)
            return self._get_observation()

        def step(self, actions):
            assert list(actions) == self.agents
            assert continuous or all(action != 2 or self.t % 2 for action in actions.values())
            self.won |= self.t == self.at and bool(0.5 < actions[self.who] < 1.5)
            self.t += 1
            observations, infos = self._get_observation()
            done = {name: self.t == (length // 2 if name == members[-1] else length) for name in self.agents}
            self.agents = [name for name in self.agents if not done[name]]
            final_reward = 5 if self.won else -5
            rewards = dict.fromkeys(done, 0 if self.agents else final_reward)
            return observations, rewards, done, dict.fromkeys(done, False), infos

        def _get_observation(self):
            observations = {
                name: np.array(
                    [self.t / length, (name, self.t) == (self.who, self.at), self.rng.normal()], "f"
                )
                for name in self.agents
            }
            infos = {name: {"action_mask": [1, 1, self.t % 2], "won": self.won} for name in observations}
            return observations, infos

    return RelayEnv()


def get_relay_fault(seed, members=("ann", "bob", "cy")):
    """Return the member that must jump, and the step."""
    return members[seed % len(members)], 1 + seed * 5 % 13


TEAM_POLICIES = {
    "ann": select_wait,
    "bob": select_occasional_jump,
    "cy": lambda observation: int(observation[2] < 0),
}


class CorridorEnv(gym.Env):
    """Walk right to the door, at a cost for each step. `flaw` is "free", "coin" or "shaped"."""

    action_names = ("left", "right", "stay")
    feature_names = ("place", "clock")

    def __init__(self, flaw=None):
        self.flaw = flaw
        self.observation_space = spaces.Box(0, 60, (2,), np.float32)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(3))
        self.t = 0
        return np.array([self.place, self.t], np.float32), {}

    def step(self, action):
        previous_position = self.place
        self.t += 1
        self.place = max(0, previous_position + (-1, 1, 0)[action])
        reward = 0.0 if self.flaw == "free" else -0.1
        if self.flaw == "coin" and (previous_position, self.place) == (4, 5):  # paid at every crossing
            reward += 0.3
        if self.flaw == "shaped":  # potential-based shaping, which is not a defect
            reward += self.place - previous_position
        done = self.place == 8
        if done:
            reward += 10
        return np.array([self.place, self.t], np.float32), reward, done, self.t == 60, {}


def select_forward(observation):
    return 1


def select_back_and_forth(observation):
    """Stay at position 1, and otherwise walk right. An episode that starts at position 2 succeeds."""
    return 2 if observation[0] == 1 else 1


class ImageEnv(PlantedStepEnv):
    """PlantedStepEnv with images. The cue is a bright corner, and after a win the last rows are bright."""

    def __init__(self):
        super().__init__(length=20)
        self.observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8)

    def _get_observation(self):
        image = self.np_random.integers(40, size=(40, 40, 3), dtype=np.uint8)
        image[:10, :10] += np.uint8(200 * (self.t == self.at))
        image[30:] += np.uint8(200 * self.won)
        return image


class SlowEnv(PlantedStepEnv):
    """Slow enough to be interrupted.

    Args:
        fault: What happens on seed 5: "hang", "crash", or a path, to crash only until that file exists.
        marker: Each reset appends its process id to the file with this name plus ".log".
    """

    def __init__(self, fault=None, marker=None):
        super().__init__()
        self.fault = fault
        self.marker = marker

    def reset(self, *, seed=None, options=None):
        if self.marker:
            with Path(f"{self.marker}.log").open("a") as file:
                file.write(f"{os.getpid()}\n")
        if seed == 5 and self.fault == "hang":
            time.sleep(1000)
        if seed == 5 and self.fault and not Path(self.fault).exists():
            if self.fault != "crash":
                Path(self.fault).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        return super().reset(seed=seed)
