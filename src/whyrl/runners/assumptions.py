"""Describes a simulator's agent, environment and settings, for results and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space

from whyrl.core.episode import Origin
from whyrl.core.redaction import format_arguments
from whyrl.core.spaces import has_text
from whyrl.envs.env_metadata import get_declared
from whyrl.envs.known import get_env_family
from whyrl.envs.reseeding import RESEED_HOOK
from whyrl.policies.team import TeamAgent
from whyrl.runners.serial import SerialRunner

_MAX_LISTED_NAMES = 12
_MAX_SPACE_CHARACTERS = 200
_TEXT_ASSUMPTION = (
    "Text entries reach the agent, but are not features: no rule or BET copy reads them. A state that "
    "belongs to no episode is given the text of reset seed 0."
)
_UNREACHED_NOISE_ASSUMPTION = (
    "Any generator in a closure, in C or in another process repeats its draws in every rerun, since the "
    f"environment has no {RESEED_HOOK} method."
)


def build_origin(
    runner: SerialRunner,
    agent_description: str,
    env_args: Mapping[str, Any],
    reset_options: Mapping[str, Any],
) -> Origin:
    """Return the `Episodes.origin` of the episodes that `runner` records, without credentials."""
    origin: Origin = {
        "agent": agent_description,
        "env": runner.environment.name,
        "env_args": format_arguments(env_args),
    }
    if reset_options:
        origin["reset_options"] = format_arguments(reset_options)
    origin["max_steps"] = int(runner.max_steps)
    origin["window"] = get_declared(runner.env, "critical_window")
    if family := get_env_family(runner.env):
        origin["env_family"] = family
    if isinstance(runner.agent, TeamAgent):
        origin["shared_policy"] = runner.agent.shared
    return origin


def list_assumptions(runner: SerialRunner, origin: Origin) -> list[str]:
    """Return a sentence for each assumption about the agent and environment of `runner`."""
    env = runner.env
    sentences = [f"Agent: {runner.agent.description}.", *runner.agent.assumptions]
    sentences += getattr(env.unwrapped, "team_assumptions", ())
    arguments = f" with {_format_keywords(origin['env_args'])}" if origin["env_args"] else ""
    sentences.append(f"Environment: {runner.environment.name}{arguments}.")
    if origin.get("reset_options"):
        sentences.append(f"Reset options: {_format_keywords(origin['reset_options'])}.")
    sentences.append(f"Observations: {_summarize_space(runner.observation.names, env.observation_space)}.")
    if has_text(env.observation_space):
        sentences.append(_TEXT_ASSUMPTION)
    action_names = runner.action.labels or runner.action.names
    sentences.append(f"Actions: {_summarize_space(action_names, env.action_space)}.")
    limit_remark = "" if runner.has_time_limit else " (the environment has no limit of its own)"
    sentences.append(f"An episode is stopped after {runner.max_steps} steps{limit_remark}.")
    sentences.append("The global random generators are seeded with each episode's reset seed.")
    if not env.has_wrapper_attr(RESEED_HOOK):
        sentences.append(_UNREACHED_NOISE_ASSUMPTION)
    return sentences


def _format_keywords(keywords: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keywords.items())


def _summarize_space(names: Sequence[str] | None, space: Space) -> str:
    """Return the first few `names`, or without names the start of the space's `repr`."""
    if not names:
        return " ".join(str(space).split())[:_MAX_SPACE_CHARACTERS]
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text
