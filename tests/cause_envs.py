"""Environments in which the cause of every failure is known. The agent always takes action 0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTH = 36
EVENT_STEP = 14


class CourseEnv(gym.Env):
    """Observes (time, signal, noise). Subclasses set `is_safe` in `start` and `apply`."""

    feature_names = ("time", "signal", "noise")
    action_names = ("coast", "brake", "boost")
    failure = "not info['safe']"
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(3)
    noise_std = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        self.signal = 0.0
        self.is_safe = False
        self.start()
        return self.observe(), {}

    def step(self, action):
        reward = self.apply(action) or 0.0
        self.step_index += 1
        return self.observe(), reward, self.step_index == LENGTH, False, {"safe": bool(self.is_safe)}

    def observe(self):
        noise = self.noise_std and self.noise_std * self.np_random.normal()
        return np.array([self.step_index / LENGTH, self.signal, noise], np.float32)

    def start(self):
        pass

    def apply(self, action):
        pass


class MissedBrakeEnv(CourseEnv):
    """Only braking at the event is safe. Step 3 moves the return far more, and never the outcome."""

    def apply(self, action):
        self.is_safe |= self.step_index == EVENT_STEP and action == 1
        return -9.0 if self.step_index == 3 and action != 0 else 0.0


class DelayedRiskEnv(CourseEnv):
    """Braking at the event cuts the risk from 45% to 2%. The outcome is drawn 15 steps later."""

    def apply(self, action):
        if self.step_index == EVENT_STEP:
            self.risk = 0.02 if action == 1 else 0.45
        if self.step_index == EVENT_STEP + 15:
            self.is_safe = self.np_random.random() > self.risk


class GustEnv(CourseEnv):
    """A gust at the event makes 30% of episodes fail, and shows in the signal. No action matters."""

    noise_std = 1.0

    def apply(self, action):
        if self.step_index == EVENT_STEP:
            self.signal = self.draw_uniform()
            self.is_safe = self.signal < 0.7

    def draw_uniform(self):
        return self.np_random.random()


class RecoverableGustEnv(GustEnv):
    """Braking in the two steps after the gust recovers from it."""

    def apply(self, action):
        super().apply(action)
        self.is_safe |= EVENT_STEP < self.step_index <= EVENT_STEP + 2 and action == 1


class HiddenGustEnv(GustEnv):
    """The gust leaves no trace in the observation."""

    def apply(self, action):
        super().apply(action)
        self.signal = 0.0


class HiddenLaneEnv(CourseEnv):
    """One lane is open, drawn at reset and not shown. It is the agent's in 70% of episodes."""

    noise_std = 1.0

    def start(self):
        self.open_lane = self.np_random.choice(3, p=[0.7, 0.15, 0.15])

    def apply(self, action):
        if self.step_index == EVENT_STEP:
            self.is_safe = action == self.open_lane


class NoisyHiddenLaneEnv(HiddenLaneEnv):
    """Noise in the reward makes reruns differ, though the lane stays the same."""

    noise_std = 0.0

    def apply(self, action):
        super().apply(action)
        return self.np_random.normal()


class UnreliableBrakeEnv(CourseEnv):
    """Coasting always fails, with no noise. Braking at the event works 60% of the time."""

    def apply(self, action):
        if self.step_index == EVENT_STEP and action == 1:
            self.is_safe = self.np_random.random() < 0.6


class SteadyDrainEnv(CourseEnv):
    """Only boosting for more than half of the episode is safe."""

    def apply(self, action):
        if action == 2:
            self.signal += 1
        self.is_safe = self.signal > LENGTH / 2


class SignedLaneEnv(HiddenLaneEnv):
    """The open lane is shown, and the agent ignores it."""

    def start(self):
        super().start()
        self.signal = self.open_lane


class OverloadEnv(CourseEnv):
    """The load at reset, which is shown, alone decides the outcome."""

    noise_std = 1.0

    def start(self):
        self.signal = self.np_random.random()
        self.is_safe = self.signal < 0.65


class DrainEnv(CourseEnv):
    """Coasting drains a little at every step, and two boosts at any time make up for it."""

    def apply(self, action):
        self.signal += (1.0 if action == 2 else -0.04) + 0.01 * self.np_random.normal()
        self.is_safe = self.signal > 0


class NoiseConsumingEnv(CourseEnv):
    """An action only consumes random numbers, so under the recorded noise it seems to matter."""

    def apply(self, action):
        self.is_safe = self.np_random.random(1 + action)[-1] < 0.7


class LeakyInfoEnv(MissedBrakeEnv):
    """Braking at the event sets a flag that `reset` leaves set. Only the last info shows it."""

    has_braked = False

    def apply(self, action):
        self.has_braked |= self.step_index == EVENT_STEP and action == 1
        self.is_safe = self.has_braked


class ArmEnv(CourseEnv):
    """Of six joints, the fifth must be high at the event, while the others stay near zero."""

    action_names = tuple(f"joint_{index}" for index in range(6))
    action_space = spaces.Box(-1, 1, (6,), np.float32)

    def apply(self, action):
        if self.step_index == EVENT_STEP:
            self.is_safe = action[4] > 0.6 and np.abs(np.delete(action, 4)).max() < 0.3


class ChaoticEnv(CourseEnv):
    """Deterministic, but any small change of action draws the outcome anew. 75% of outcomes are safe."""

    action_names = ("throttle",)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def start(self):
        self.phase = self.np_random.random()

    def apply(self, action):
        self.phase = (5.77 * self.phase + 1301 * float(action[0])) % 1
        self.is_safe = self.phase < 0.75


class FlatSensitivityEnv(ChaoticEnv):
    """Every step moves the return equally, and no episode fails."""

    def apply(self, action):
        self.is_safe = True
        return float(action[0])


def select_coast(observation):
    return 0


def create_idle_policy(env_class):
    space = env_class.action_space
    return (
        select_coast if isinstance(space, spaces.Discrete) else lambda observation: np.zeros(space.shape, "f")
    )
