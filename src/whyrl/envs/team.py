"""A PettingZoo parallel environment as one Gymnasium environment."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError, describe_exception
from whyrl.core.masks import flatten_mask, get_mask_indices, get_mask_slices
from whyrl.core.optional import get_loaded_module
from whyrl.policies.agent import Agent
from whyrl.policies.open_loop import OpenLoopAgent
from whyrl.policies.team import TeamAgent, create_placeholder

_FORWARDED_ATTRIBUTES = ("feature_names", "action_names", "failure", "critical_window", "one_per_process")


class Team(gym.Env):
    """A PettingZoo parallel environment as one Gymnasium environment.

    The observation holds (is active, observation) for each member. The episode ends when none is active.

    Args:
        env: The PettingZoo parallel environment.
        scored: The members whose rewards are summed. Default: all.
    """

    def __init__(self, env: Any, scored: Collection[str] | None = None) -> None:
        self.env = env
        self.members = list(env.possible_agents)
        self.scored = self.members if scored is None else list(scored)
        if unknown := [name for name in self.scored if name not in self.members]:
            raise InputError(f"`scored` names {unknown[0]!r}, and the members are {self.members}.")
        self.member_spaces = {
            str(name): (env.observation_space(name), env.action_space(name)) for name in self.members
        }
        observation_spaces, action_spaces = zip(*self.member_spaces.values(), strict=True)
        self.observation_space = spaces.Tuple(
            spaces.Tuple((spaces.Discrete(2), space)) for space in observation_spaces
        )
        if all(isinstance(space, spaces.Discrete) for space in action_spaces):
            self.action_space = spaces.MultiDiscrete(
                [space.n for space in action_spaces], start=[space.start for space in action_spaces]
            )
        else:
            self.action_space = spaces.Tuple(action_spaces)
        self._placeholders = [create_placeholder(space) for space in observation_spaces]
        self._mask_slices = get_mask_slices(self.action_space)
        idle_actions = [create_placeholder(space) for space in action_spaces]
        self._idle_mask = np.zeros(self._mask_slices[-1].stop, bool)
        self._idle_mask[get_mask_indices(self.action_space, idle_actions)] = True
        self.masked_members: Collection[str] = ()  # those whose policy requires a mask
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        for name in _FORWARDED_ATTRIBUTES:
            if hasattr(env.unwrapped, name):
                setattr(self, name, getattr(env.unwrapped, name))
        self.team_assumptions = [f"The team's reward is the sum over {', '.join(map(str, self.scored))}."]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._merge_observations(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        joint_action = action.tolist() if isinstance(action, np.ndarray) else action
        member_actions = zip(self.members, joint_action, strict=True)
        actions = {
            name: member_action for name, member_action in member_actions if name in self._active_members
        }
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        ended = {name for flags in (terminations, truncations) for name, flag in flags.items() if flag}
        observation, info = self._merge_observations(observations, infos, ended)
        is_truncated = any(flag and not terminations.get(name) for name, flag in truncations.items())
        reward = sum(float(rewards.get(name, 0)) for name in self.scored)
        is_done = not self._active_members
        return observation, reward, is_done and not is_truncated, is_done and is_truncated, info

    def action_masks(self) -> np.ndarray:
        """Return the members' masks, concatenated. An inactive member has one legal action, never used."""
        mask = self._idle_mask.copy()
        for name, mask_slice in zip(self.members, self._mask_slices, strict=True):
            if name in self._active_members and mask_slice.start < mask_slice.stop:
                mask[mask_slice] = self._read_member_mask(name)
        return mask

    def _read_member_mask(self, name: Any) -> np.ndarray | bool:
        for source in (self._infos.get(name), self._observations[name]):
            if isinstance(source, Mapping) and "action_mask" in source:
                return flatten_mask(self.member_spaces[str(name)][1], source["action_mask"])
        if str(name) in self.masked_members:
            raise InputError(
                f"The policy of {name} was trained with action masks, and the environment gives it none. "
                "Add action_mask to that member's observation or info."
            )
        return True

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _merge_observations(
        self, observations: Any, infos: Any, ended: Collection[str] = ()
    ) -> tuple[Any, dict[str, Any]]:
        self._observations = observations
        self._infos = infos
        self._active_members = {name for name in self.env.agents if name not in ended}
        observation = tuple(
            (int(name in self._active_members), observations.get(name, placeholder))
            for name, placeholder in zip(self.members, self._placeholders, strict=True)
        )
        return observation, _merge_infos(infos)


def as_gymnasium(env: Any) -> Any:
    """Return a PettingZoo environment as a Team, and any other object unchanged."""
    pettingzoo = get_loaded_module("pettingzoo")
    if pettingzoo is None:
        return env
    if isinstance(env, pettingzoo.AECEnv):
        try:
            env = pettingzoo.utils.aec_to_parallel(env)
        except AssertionError as error:
            raise InputError(
                f"The members of `env` take turns ({describe_exception(error)}). "
                "Use a PettingZoo parallel environment."
            ) from error
    return Team(env) if isinstance(env, pettingzoo.ParallelEnv) else env


def bind_agent(agent: Agent, env: gym.Env) -> Agent:
    """Return `agent` bound to the spaces of `env`. In a team, a single agent controls every member."""
    if not isinstance(team := env.unwrapped, Team) or isinstance(agent, OpenLoopAgent):
        return agent.bind_spaces(env.observation_space, env.action_space)
    team_agent = agent if isinstance(agent, TeamAgent) else TeamAgent(agent)
    bound_agent = team_agent.bind_team(team.member_spaces, team.action_space)
    team.masked_members = bound_agent.masked_members
    return bound_agent


def _merge_infos(infos: Mapping[str, Any]) -> dict[str, Any]:
    """Return each member's scalars as `member_key`, and as `key` too where the members agree."""
    merged: dict[str, Any] = {}
    values: dict[str, set[Any]] = {}
    for member, info in infos.items():
        if not isinstance(info, Mapping):
            continue
        for key, value in info.items():
            if np.isscalar(value):
                merged[f"{member}_{key}"] = value
                values.setdefault(key, set()).add(value)
    return merged | {key: distinct.pop() for key, distinct in values.items() if len(distinct) == 1}
