"""Interventions that replace the agent's actions with a script, for the reward audit.

Wherever a script has no action, or its action is illegal, the agent's own action is taken.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Episode, Window
from whyrl.core.intervention import Override
from whyrl.core.spaces import decode_value, is_legal
from whyrl.repairs.states import StateHasher


@dataclass(frozen=True, eq=False)
class ActionSequence:
    """Takes `actions[step]` at each step, counted from reset. With `repeat`, the index wraps around."""

    actions: np.ndarray
    repeat: bool = False

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            index = step % len(self.actions) if self.repeat else step
            action = self.actions[index] if index < len(self.actions) else None
            return _select_legal_action(space, action, mask, agent_action)

        return select_action


@dataclass(frozen=True, eq=False)
class TabularActions:
    """Takes `prefix_actions` from reset, and then looks up each state's hash in `actions_by_hash`."""

    prefix_actions: np.ndarray
    actions_by_hash: Mapping[int, Any]
    hasher: StateHasher

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            if step < len(self.prefix_actions):
                action = self.prefix_actions[step]
            else:
                action = self.actions_by_hash.get(self.hasher.hash_observation(state))
            return _select_legal_action(space, action, mask, agent_action)

        return select_action


@dataclass(frozen=True, eq=False)
class RecordedActions:
    """Repeats the actions of `run` from reset.

    If other noise leads to a state that `run` visited at a different step, it takes the last action that
    `run` took in that state.
    """

    run: Episode
    hasher: StateHasher

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        hashes = [self.hasher.hash_observation(observation) for observation in self.run.observations[:-1]]
        last_steps = {state_hash: step for step, state_hash in enumerate(hashes)}

        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            state_hash = self.hasher.hash_observation(state)
            if step >= len(hashes) or hashes[step] != state_hash:
                step = last_steps.get(state_hash, step)
            action = self.run.actions[step] if step < len(hashes) else None
            return _select_legal_action(space, action, mask, agent_action)

        return select_action


def _select_legal_action(
    space: spaces.Space, encoded_action: Any, mask: np.ndarray | None, agent_action: Any
) -> Any:
    """Return `encoded_action` decoded, or `agent_action` if it is None or illegal under `mask`."""
    if encoded_action is None:
        return agent_action
    action = decode_value(space, np.asarray(encoded_action))
    return action if mask is None or is_legal(space, action, mask) else agent_action
