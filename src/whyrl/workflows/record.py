"""`record`: run an agent, and keep its episodes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError
from whyrl.envs.factory import EnvSource
from whyrl.io.files import require_writable_parent
from whyrl.results.check import Check
from whyrl.runners.simulator import Simulator
from whyrl.workflows.check import CheckConfig, run_check
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.sources import DEFAULT_SEEDS, Source, open_simulator


@dataclass(frozen=True)
class RecordConfig:
    """How recorded episodes are saved.

    Attributes:
        path: The output path, from `resolve_output_path`.
        format: "whyrl" or "minari".
        fail: The failure rule that is stored with the episodes. Default: the environment's.
    """

    path: Path
    format: str = "whyrl"
    fail: str | None = None


def record(
    agent: Any,
    env: EnvSource | None = None,
    seeds: int | Iterable[int] = DEFAULT_SEEDS,
    **options: Unpack[RunOptions],
) -> Episodes:
    """Run the agent for one episode from each reset seed.

    Args:
        agent: The agent, as `load_agent` takes it.
        env: The environment's id or factory. A bundled task has a default.
        seeds: The reset seeds, or a single seed.
        **options: How the agent is loaded and simulated.

    Returns:
        The episodes, in the order of `seeds`. `write_episodes` saves them.
    """
    require_known_keywords(record, options, RunOptions)
    with open_simulator(agent, env, **options) as simulator:
        return simulator.record(seeds)


def resolve_output_path(path: Path, format: str, source: Source) -> Path:
    """Return the path that the episodes of `source` are written to, or raise InputError if it is unsafe."""
    from whyrl.io.episode_store import require_replaceable  # Arrow is slow to import

    path = require_replaceable(path, format)
    require_writable_parent(path)
    log_path = source.find_log_path()
    if log_path and path.exists() and log_path.resolve() in (path.resolve(), path.resolve().parent):
        raise InputError(f"The output path, {path}, is the source itself. Choose another path.")
    return path


def run_record(episodes: Episodes, simulator: Simulator | None, config: RecordConfig) -> Check:
    """Save `episodes` with their failure rule, and return their summary."""
    from whyrl.io.episode_store import write_episodes  # Arrow is slow to import

    summary = run_check(episodes, simulator, CheckConfig(fail=config.fail, replay=False))
    write_episodes(replace(episodes, failure=summary.failure), config.path, config.format)
    return summary
