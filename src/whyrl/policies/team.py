"""The policies of a team, combined into one agent with joint observations and actions."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.core.masks import get_mask_slices
from whyrl.core.spaces import SpaceSpec, decode_value
from whyrl.policies.agent import Agent
from whyrl.policies.signature import create_mismatch_error


class TeamAgent(Agent):
    """Each member has its own memory and random stream.

    A joint observation has one (is_active, observation) pair for each member.

    Args:
        policies: One policy that every member shares, or a policy for each member's name.

    Attributes:
        shared: Whether the members share one policy.
        masked_members: The members whose policy requires an action mask. Set by `bind_team`.
    """

    masked_members: set[str]
    _members: list[Agent]
    _placeholder_actions: list[Any]
    _mask_slices: list[slice]
    _join_actions: Callable[[list[Any]], Any]

    def __init__(self, policies: Agent | Mapping[str, Agent]) -> None:
        self.policies = policies
        self.shared = isinstance(policies, Agent)
        if isinstance(policies, Agent):
            self.description = f"{policies.description}, shared by every member"
        else:
            self.description = ", ".join(f"{name}: {policy.description}" for name, policy in policies.items())

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        raise create_mismatch_error(
            "it is a team, and the environment is not one of PettingZoo's parallel ones"
        )

    def bind_team(
        self, members: Mapping[str, tuple[spaces.Space, spaces.Space]], joint_actions: spaces.Space
    ) -> TeamAgent:
        """Return a copy that can act in a team's environment.

        Args:
            members: The observation space and the action space of every member, by name.
            joint_actions: The space of all members' actions.
        """
        policies = self.policies
        if isinstance(policies, Agent):
            policies = dict.fromkeys(members, policies)
        if policies.keys() != members.keys():
            raise create_mismatch_error(
                f"it has policies for {list(policies)}, and the members are {list(members)}"
            )
        for name, policy in policies.items():
            if policy.env_setup:
                raise InputError(
                    f"The policy of {name} was trained with environment wrappers or arguments, which cannot "
                    "be applied to one member of a team. Load it in your own code, and pass a function."
                )
        bound_policies = {name: policies[name].bind_member(name, members) for name in members}
        team = copy.copy(self)
        team._members = list(bound_policies.values())
        team.masked_members = {name for name, policy in bound_policies.items() if policy.requires_masks}
        team._placeholder_actions = [create_placeholder(actions) for _, actions in members.values()]
        team._mask_slices = get_mask_slices(joint_actions)
        team._join_actions = tuple if isinstance(joint_actions, spaces.Tuple) else np.array
        team.reactive = all(member.reactive for member in team._members)
        assumptions = [line for member in team._members for line in member.assumptions]
        team.assumptions = tuple(dict.fromkeys(assumptions))
        return team

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        member_count = len(self._members)
        actions = list(self._placeholder_actions)
        memories = list(memory or [None] * member_count)
        generators: list[Any] = [None] * member_count
        if rng is not None and not self.reactive:
            # New generators at each step, so that one member's draws do not shift another's.
            generators = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=member_count)]
        for index, (member, entry) in enumerate(zip(self._members, observation, strict=True)):
            is_active, member_observation = entry
            if not is_active:
                continue
            mask_slice = self._mask_slices[index]  # empty for a member with continuous actions
            has_mask = mask is not None and mask_slice.start != mask_slice.stop
            member_mask = mask[mask_slice] if has_mask else None
            actions[index], memories[index] = member.act(
                member_observation, memories[index], member_mask, generators[index]
            )
        return self._join_actions(actions), memories

    def action_values(self, observation: Any) -> np.ndarray | None:
        """Return the action values of the only active member, or None if several are active."""
        active_members = [
            (member, member_observation)
            for member, (is_active, member_observation) in zip(self._members, observation, strict=True)
            if is_active
        ]
        if len(active_members) != 1:
            return None
        member, member_observation = active_members[0]
        return member.action_values(member_observation)


def create_placeholder(space: spaces.Space) -> Any:
    """Return the element of `space` that is recorded for an inactive member's observation or action."""
    spec = SpaceSpec.create(space)
    return decode_value(space, np.where(spec.discrete, spec.low, np.clip(0, spec.low, spec.high)))
