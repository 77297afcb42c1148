"""The batched `Policy` protocol, and the `Agent` base class that adapts a per-step `act` to it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from gymnasium import Env, Space

from whyrl.core.errors import InputError
from whyrl.io.files import StoredWeights
from whyrl.policies.env_setup import EnvSetup

#: One action mask, or None, for each observation of a batch. An array has shape (batch_size, mask_size).
type MaskBatch = Sequence[np.ndarray | None] | np.ndarray


class Policy(Protocol):
    """A mapping from a batch of observations to actions."""

    def act_batch(
        self,
        observations: Sequence[Any] | np.ndarray,
        masks: MaskBatch | None = None,
        rng: np.random.Generator | None = None,
    ) -> list[Any]:
        """Return one action for each observation. See `Agent.act_batch`."""


class Agent(ABC):
    """The base class of policies. Subclass it and implement `act` for memory, masks or randomness.

    Attributes:
        description: The agent's name in `whyrl check` and in reports.
        assumptions: What the loader assumed, one sentence each.
        reactive: Whether the action depends only on the observation and the mask. If so, a branch does
            not call the agent during the recorded prefix. Otherwise it does, to restore the agent's memory.
        requires_masks: Whether the agent was trained with action masks. If so, an environment that
            provides none is rejected.
        env_setup: The wrappers and arguments of the training environment that the agent's files record.
    """

    description: str = "custom agent"
    assumptions: tuple[str, ...] = ()
    reactive: bool = False
    requires_masks: bool = False
    env_setup: EnvSetup = EnvSetup()

    @abstractmethod
    def act(
        self,
        observation: Any,
        memory: Any = None,
        mask: np.ndarray | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Any, Any]:
        """Select the action for one step.

        Args:
            observation: One element of the observation space.
            memory: What the previous call returned, or None at the first step of an episode.
            mask: True for each legal action, of shape (mask_size,), or None if the environment has no mask.
            rng: The agent's own random generator, which is seeded for each episode.

        Returns:
            The action, and the memory to pass at the next step.
        """

    def act_batch(
        self,
        observations: Sequence[Any] | np.ndarray,
        masks: MaskBatch | None = None,
        rng: np.random.Generator | None = None,
    ) -> list[Any]:
        """Select an action for each of several independent observations.

        No memory is passed between them, so a recurrent agent treats each as the first step of an episode.
        The default calls `act` once per observation. An override that uses batched matrix products can
        differ from `act` in the last bits, and so break a near-tie differently. Rollouts must replay
        exactly, and always call `act`.

        Args:
            observations: Elements of the observation space, or an array of shape (batch_size, *shape).
            masks: One action mask or None for each observation. Default: every action is legal.
            rng: The random generator, which the observations consume in order.

        Returns:
            One action for each observation.
        """
        return [
            self.act(observation, None, mask, rng)[0]
            for observation, mask in zip(observations, list_masks(masks, len(observations)), strict=True)
        ]

    def action_values(self, observation: Any) -> np.ndarray | None:
        """Return the Q-values or logits, of shape (action_count,), or None if the agent has none."""
        return None

    def to_stored(self) -> StoredWeights | None:
        """Return the header and arrays of the agent's file, or None if whyrl cannot serialize the agent."""
        return None

    def wrap_env(self, env: Env) -> Env:
        """Return `env` inside the wrappers that the agent was trained with and that `env` lacks."""
        return self.env_setup.wrap(env)

    def with_env_setup(self, env_setup: EnvSetup) -> Self:
        """Return a copy that has `env_setup`, and lists it among its assumptions."""
        if not env_setup:
            return self
        agent = copy.copy(self)
        agent.env_setup = env_setup
        agent.assumptions = (*self.assumptions, *env_setup.list_assumptions())
        return agent

    def bind_spaces(self, observations: Space, actions: Space) -> Agent:
        """Return an agent that can act in an environment.

        Args:
            observations: The environment's observation space.
            actions: Its action space.

        Raises:
            InputError: If the agent is incompatible with either space.
        """
        return self

    def bind_member(self, name: str, team: Mapping[str, tuple[Space, Space]]) -> Agent:
        """Return an agent that can act as one member of a team.

        Args:
            name: The member.
            team: The observation space and the action space of every member, by name.
        """
        return self.bind_spaces(*team[name])


def list_masks(masks: MaskBatch | None, batch_size: int) -> list[np.ndarray | None]:
    """Return the `masks` argument of `act_batch` as a list of `batch_size` entries."""
    if masks is None:
        return [None] * batch_size
    if len(masks) != batch_size:
        raise InputError(f"`masks` has {len(masks)} entries, and `observations` has {batch_size}.")
    return list(masks)


def create_unbound_error() -> InputError:
    """Return the error for an agent that is asked to act before `bind_spaces`."""
    return InputError("This agent needs its environment before it can act. Pass `env` to load_agent.")
