"""An environment's feature names, action names and default failure rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym

from whyrl.core.episode import Episode
from whyrl.core.spaces import SpaceSpec
from whyrl.core.team import build_team_specs
from whyrl.envs.accidents import find_accident_keys
from whyrl.envs.known import KnownEnv, get_env_family, get_known_env
from whyrl.envs.naming import infer_names
from whyrl.envs.team import Team


def build_space_specs(env: gym.Env) -> tuple[SpaceSpec, SpaceSpec]:
    """Return the observation and action specs, named wherever the number of names fits."""
    feature_names = get_declared(env, "feature_names")
    action_names = get_declared(env, "action_names")
    if isinstance(team := env.unwrapped, Team):
        members = {
            name: _build_named_specs(
                *spaces, _get_for_member(name, feature_names), _get_for_member(name, action_names), KnownEnv()
            )
            for name, spaces in team.member_spaces.items()
        }
        return build_team_specs(members)
    if action_names is None and hasattr(env.unwrapped, "get_action_meanings"):
        action_names = env.unwrapped.get_action_meanings()
    return _build_named_specs(
        env.observation_space, env.action_space, feature_names, action_names, infer_names(env)
    )


def get_default_failure(env: gym.Env, episodes: Sequence[Episode]) -> str | None:
    """Return the first that applies of: the environment's own rule, a built-in one, `is_success`, a
    termination with a fall or crash in the info, and the reward threshold."""
    declared = get_declared(env, "failure")
    if isinstance(declared, str) and declared:
        return declared
    if rule := get_known_env(get_env_family(env)).failure:
        return rule
    if any("is_success" in episode.info for episode in episodes):
        return "not ('is_success' in info and info['is_success'])"
    if keys := sorted({key for episode in episodes for key in find_accident_keys(episode.info)}):
        accidents = " or ".join(f"{key!r} in info and info[{key!r}] != 0" for key in keys)
        return f"terminated and ({accidents})"
    threshold = env.unwrapped.spec and env.unwrapped.spec.reward_threshold
    return None if threshold is None else f"return < {threshold}"


def get_declared(env: gym.Env, name: str) -> Any:
    """Return what `env` declares as the attribute or metadata entry `name`, or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else env.metadata.get(name)


def _build_named_specs(
    observation_space: gym.Space,
    action_space: gym.Space,
    feature_names: Any,
    action_names: Any,
    known: KnownEnv,
) -> tuple[SpaceSpec, SpaceSpec]:
    observation = SpaceSpec.create(observation_space)
    action = SpaceSpec.create(action_space)
    names = _select_names(feature_names, known.feature_names, observation.size)
    observation = replace(observation, names=names or observation.names)
    if action.is_choice:
        labels = _select_names(action_names, known.action_names, action.choices)
        return observation, replace(action, labels=labels)
    names = _select_names(action_names, known.control_names, action.size)
    return observation, replace(action, names=names or action.names)


def _get_for_member(member: str, declared: Any) -> Any:
    return declared.get(member) if isinstance(declared, Mapping) else declared


def _select_names(declared: Any, built_in: Sequence[str], count: int) -> tuple[str, ...] | None:
    names = built_in if declared is None or callable(declared) else declared
    return tuple(map(str, names)) if len(names) == count else None
