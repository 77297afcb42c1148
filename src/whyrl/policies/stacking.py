"""Frame stacking, as Stable-Baselines3's VecFrameStack does it."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from whyrl.policies.agent import Agent
from whyrl.policies.feature_extractors import is_image_space
from whyrl.policies.network import NetworkAgent
from whyrl.policies.normalization import Normalizer
from whyrl.policies.signature import create_mismatch_error


class FrameStackAgent(Agent):
    """Passes recent observations to another agent. The stack is memory, so the environment needs no wrapper.

    Args:
        agent: The agent that was trained on stacked observations.
        frame_count: The number of observations in the stack.
        normalizer: The statistics that apply to each observation before it is stacked.
        axis: The axis along which observations are concatenated.
    """

    def __init__(
        self, agent: Agent, frame_count: int, normalizer: Normalizer | None = None, axis: int = -1
    ) -> None:
        self.agent = agent
        self.frame_count = frame_count
        self._normalizer = normalizer or Normalizer()
        self._axis = axis
        self.description = agent.description
        self.env_setup = agent.env_setup
        self.requires_masks = agent.requires_masks
        self.assumptions = (
            *agent.assumptions,
            f"It sees the last {frame_count} observations, after zeros at first.",
        )

    def wrap_env(self, env: Env) -> Env:
        return self.agent.wrap_env(env)

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        if not isinstance(observations, spaces.Box):
            raise create_mismatch_error(
                f"frames can be stacked only in a Box, and observations are {observations}"
            )
        agent = self.agent
        normalizer = self._normalizer
        if isinstance(agent, NetworkAgent):
            statistics_shapes = [mean.shape for mean, _ in agent.normalizer.moments.values()]
            if statistics_shapes == [observations.shape]:  # VecNormalize was inside VecFrameStack
                normalizer = agent.normalizer
                agent = replace(agent, normalizer=Normalizer())
        # VecNormalize turns an image space into a float one, which is stacked on its last axis.
        is_image = is_image_space(observations) and not normalizer.moments
        is_channels_first = is_image and np.argmin(observations.shape) == 0
        axis = 0 if is_channels_first else -1
        low = np.concatenate([observations.low] * self.frame_count, axis)
        high = np.concatenate([observations.high] * self.frame_count, axis)
        stacked_space = spaces.Box(low, high, dtype=low.dtype.type)
        return FrameStackAgent(agent.bind_spaces(stacked_space, actions), self.frame_count, normalizer, axis)

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        frame = np.array(self._normalizer.apply(observation))
        frames, agent_memory = memory or ([np.zeros_like(frame)] * self.frame_count, None)
        frames = [*frames[1:], frame]
        action, agent_memory = self.agent.act(np.concatenate(frames, self._axis), agent_memory, mask, rng)
        return action, (frames, agent_memory)
