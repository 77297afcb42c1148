"""`check`: list what was assumed about the episodes, and test whether they replay."""

from dataclasses import dataclass
from typing import Any, Unpack

from whyrl.core.episode import Episodes
from whyrl.core.failure import create_failure_rule
from whyrl.envs.factory import EnvSource
from whyrl.results.check import Check
from whyrl.runners.simulator import Simulator
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.replay import ReplayResult, needs_approximate_replay, replay_episodes
from whyrl.workflows.sources import open_replay_simulator


@dataclass(frozen=True)
class CheckConfig:
    """The settings of `check`, which documents them."""

    fail: str | None = None
    replay: bool = True


def check(
    episodes: Episodes,
    agent: Any = None,
    env: EnvSource | None = None,
    *,
    fail: str | None = None,
    replay: bool = True,
    **options: Unpack[RunOptions],
) -> Check:
    """List every assumption about the episodes, the agent and the environment, and test the replay.

    Args:
        episodes: The episodes, from `record` or `read_episodes`.
        agent: The agent that produced them, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. Without it, no episode is rerun.
        fail: The failure rule, such as "return < 0". Default: the environment's.
        replay: Whether to rerun episodes that whyrl recorded. Another program's log is always rerun.
        **options: How the agent is loaded and simulated.

    Returns:
        The assumptions, and for each episode whether it failed and whether it replays.
    """
    require_known_keywords(check, options, RunOptions)
    config = CheckConfig(fail=fail, replay=replay)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return run_check(episodes, simulator, config)


def run_check(episodes: Episodes, simulator: Simulator | None, config: CheckConfig) -> Check:
    """Run `check` with a simulator that is already open, or with none."""
    origin = episodes.origin
    replayed = ReplayResult(episodes, None, [])
    if simulator and (config.replay or needs_approximate_replay(episodes, simulator)):
        replayed = replay_episodes(episodes, simulator)

    assumptions = list(origin.get("reading", ()))
    notes = [*origin.get("notes", ()), *replayed.notes]
    if simulator:
        assumptions += simulator.assumptions()
        notes += simulator.notes
    elif not assumptions:
        assumptions = [f"Recorded with {key}: {value}." for key, value in origin.items() if value]

    rule = create_failure_rule(config.fail, replayed.episodes)
    failed = [rule(episode.ending) for episode in replayed.episodes]
    return Check(replayed.episodes, failed, rule.expression, assumptions, replayed.replays, notes)
