"""Environments and comparisons that the Stable-Baselines3 tests share."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class SampledEnv(gym.Env):
    """Its observations are seeded samples of `observation_space`. It keeps the actions that it receives."""

    def __init__(self, observation_space, action_space, step_count=30):
        self.observation_space, self.action_space = observation_space, action_space
        self.step_count = step_count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.observations, self.actions = [self.observation_space.sample()], []
        return self.observations[-1], {}

    def step(self, action):
        self.actions.append(action)
        self.observations.append(self.observation_space.sample())
        return self.observations[-1], 1.0, False, len(self.actions) == self.step_count, {}


def create_box(size=3):
    return spaces.Box(-3, 3, (size,))


def randomize_weights(model, seed=0):
    """Make the policy depend on its input and on each tensor: a new one would agree with most loaders."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.policy.state_dict().items():
            if name.endswith(("ra_var", "scale")):
                tensor.copy_(0.2 + torch.rand(tensor.shape, generator=generator))
            elif tensor.is_floating_point():
                std = 1.5 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
                tensor.copy_(std * torch.randn(tensor.shape, generator=generator))
    return model


def assert_same_actions(actual, expected):
    assert len(np.unique(np.round(expected, 4), axis=0)) > 1, "constant actions would prove nothing"
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def assert_acts_as(agent, model, space, normalize=lambda observation: observation):
    """Compare `agent` with `model.predict` on seeded samples of `space`."""
    space.seed(0)
    observations = [space.sample() for _ in range(30)]
    assert_same_actions(
        [agent.act(observation)[0] for observation in observations],
        [model.predict(normalize(observation), deterministic=True)[0] for observation in observations],
    )
