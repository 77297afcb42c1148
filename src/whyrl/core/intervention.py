"""Interventions: data that describes which actions replace the agent's inside a window."""

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Window
from whyrl.core.masks import get_mask_slices, select_best_values
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec, create_encoder, decode_value, is_legal

_MAX_SAMPLE_ATTEMPTS = 100  # to draw an action that differs from the agent's

#: (steps into the window, the agent's action, the legal actions or None, the observation) -> an action
Override = Callable[[int, Any, np.ndarray | None, np.ndarray], Any]


class Intervention(Protocol):
    """What replaces the agent's actions inside a branch's window."""

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        """Return the override for one rollout.

        Args:
            space: The action space.
            seed: The episode's reset seed.
            window: The steps at which the override is called.
        """


@dataclass(frozen=True)
class RandomActions:
    """Uniform legal actions. A single discrete step takes one that differs from the agent's.

    Attributes:
        random_state: The analysis's seed.
        stream: The random stream, which separates search from confirmation.
        draw: The index of the sample for this episode and window.
    """

    random_state: int
    stream: Stream
    draw: int = 0

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        step_count = window.stop - window.start
        key = (self.random_state, self.stream, seed, *window)
        if isinstance(space, spaces.Discrete) and step_count == 1:
            return self._create_choice_override(space, np.random.default_rng(key))
        rng = np.random.default_rng((*key, self.draw + 1))
        if isinstance(space, spaces.Discrete):
            quantiles = rng.random(step_count)
            all_indices = np.arange(space.n)

            def select_action(
                step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray
            ) -> Any:
                legal = all_indices if mask is None else all_indices[mask]
                if len(legal) == 0:
                    return agent_action
                return int(space.start + legal[int(quantiles[step] * len(legal))])

            return select_action
        sample = _create_sampler(space, rng)
        if step_count == 1:
            return _create_differing_override(space, sample)
        return lambda step, agent_action, mask, state: sample(mask)

    def _create_choice_override(self, space: spaces.Discrete, rng: np.random.Generator) -> Override:
        """Successive draws go through the other actions in one random order, so none is a repeat."""
        order = rng.permutation(int(space.n))

        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            others = order[order != agent_action - space.start]
            if mask is not None:
                others = others[mask[others]]
            return int(space.start + others[self.draw % len(others)]) if len(others) else agent_action

        return select_action


@dataclass(frozen=True, eq=False)
class FixedActions:
    """The given actions, the last one held to the end of the window. The agent's replaces an illegal one.

    Attributes:
        actions: Encoded actions, of shape (steps, ...).
    """

    actions: np.ndarray

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            action = decode_value(space, np.asarray(self.actions[min(step, len(self.actions) - 1)]))
            return action if mask is None or is_legal(space, action, mask) else agent_action

        return select_action


@dataclass(frozen=True)
class ByMember:
    """An intervention on one member of a team. The other members' actions are unchanged.

    Attributes:
        index: The member's index in the joint action.
        intervention: What replaces that member's actions.
    """

    index: int
    intervention: Intervention

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        assert isinstance(space, spaces.MultiDiscrete | spaces.Tuple)
        index = self.index
        member_override = self.intervention.create_override(space[index], seed, window)
        mask_slice = get_mask_slices(space)[index]

        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            member_mask = None if mask is None else mask[mask_slice]
            joint = list(agent_action)
            joint[index] = member_override(step, agent_action[index], member_mask, state)
            return tuple(joint) if isinstance(space, spaces.Tuple) else np.array(joint)

        return select_action


def add_jitter(
    override: Override | None, width: int, space: spaces.Space, std: Sequence[float], seed: Sequence[int]
) -> Override:
    """Return an override that applies `override` for `width` steps, and at every step adds Gaussian noise
    with standard deviation `std` to the action's entries, within their bounds."""
    rng = np.random.default_rng((Stream.JITTER, *seed))
    spec = SpaceSpec.create(space)
    encode = create_encoder(space)
    scale = np.array(std)

    def select_action(step: int, action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
        if override and step < width:
            action = override(step, action, mask, state)
        entries = encode(action).ravel()
        # An entry that is already out of bounds stays there: some environments do not clip it.
        low = np.minimum(spec.low, entries)
        high = np.maximum(spec.high, entries)
        jittered = entries + scale * rng.standard_normal(len(scale))
        return decode_value(space, np.minimum(np.maximum(jittered, low), high))

    return select_action


def create_open_window(step: int) -> Window:
    """Return the window from `step` to the end of the branch."""
    return Window(step, sys.maxsize)


def restrict_to_member(member: int | None, intervention: Intervention) -> Intervention:
    """Return `intervention` applied to the team member with index `member`, or to all if that is None."""
    return intervention if member is None else ByMember(member, intervention)


def _create_sampler(space: spaces.Space, rng: np.random.Generator) -> Callable[[np.ndarray | None], Any]:
    """Return a function from a mask to a uniform legal action. Common spaces avoid the slower `sample`."""
    if isinstance(space, spaces.Box) and space.is_bounded() and np.dtype(space.dtype).kind == "f":
        return lambda mask: rng.uniform(space.low, space.high).astype(space.dtype)
    slices = get_mask_slices(space)
    if isinstance(space, spaces.Tuple):
        samplers = list(zip((_create_sampler(part, rng) for part in space), slices, strict=True))
        return lambda mask: tuple(sample(None if mask is None else mask[part]) for sample, part in samplers)
    if slices:

        def sample_choices(mask: np.ndarray | None) -> Any:
            scores = rng.random(slices[-1].stop) + (0 if mask is None else mask)
            return select_best_values(space, scores, slices)[()]  # a scalar for a Discrete

        return sample_choices
    seeded_space = copy.deepcopy(space)
    seeded_space.seed(int(rng.integers(2**31)))
    return lambda mask: seeded_space.sample()


def _create_differing_override(space: spaces.Space, sample: Callable[[np.ndarray | None], Any]) -> Override:
    encode = create_encoder(space)

    def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
        for _ in range(_MAX_SAMPLE_ATTEMPTS):
            action = sample(mask)
            if not np.array_equal(encode(action), encode(agent_action)):
                return action
        return agent_action

    return select_action
