"""Opens a source (an agent, a bundled task or a log) as episodes and a simulator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError
from whyrl.envs.factory import EnvSource
from whyrl.io.readers import read_episodes
from whyrl.policies.agent import Agent
from whyrl.policies.open_loop import OpenLoopAgent
from whyrl.runners.simulator import Simulator
from whyrl.tasks import TASKS
from whyrl.workflows.agent_source import AgentLoadOptions, is_log_source, locate_source
from whyrl.workflows.options import (
    LoadOptions,
    RunOptions,
    SimulatorOptions,
    require_known_keywords,
    select_options,
)

DEFAULT_SEEDS = range(20)


@dataclass(frozen=True)
class Source:
    """Where a command gets its episodes: an agent that is run, or a log that is read.

    Attributes:
        name: The path of an agent or a log, `module:function`, or the name of a bundled task.
        agent: For a log: the agent that produced it.
        env: The environment's id or factory.
        seeds: The reset seeds to run, or to select from a log. None selects the command's default.
        read_options: For a log: the keywords of `read_episodes`.
        run_options: How the agent is loaded and simulated.
    """

    name: str
    agent: str | None = None
    env: EnvSource | None = None
    seeds: Sequence[int] | None = None
    read_options: Mapping[str, Any] = field(default_factory=dict)
    run_options: RunOptions = field(default_factory=RunOptions)

    def get_input_paths(self) -> set[Path]:
        """Return the absolute paths of the inputs, which no output may replace."""
        names = (self.name, self.agent, self.run_options.get("original"))
        return {Path(name).resolve() for name in names if name}

    def find_log_path(self) -> Path | None:
        """Return the path of the log, or None if the source is an agent."""
        path = locate_source(self.name)
        return path if path and is_log_source(path) else None


def load_agent(
    source: Any,
    env: EnvSource | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    **options: Unpack[LoadOptions],
) -> Agent:
    """Load an agent.

    Args:
        source: The path of an agent's file, "module:function", the name of a bundled task, a model with a
            `predict` method, a torch module, or a function from an observation to an action.
        env: The environment's id or factory. If given, the agent is checked against its spaces.
        env_args: Keyword arguments for the environment's constructor.
        **options: What the agent's file does not determine.

    Returns:
        The agent. With `env`, it is ready to `act`.
    """
    require_known_keywords(load_agent, options, LoadOptions)
    agent = AgentLoadOptions(**options).open(source)
    if env is None:
        return agent
    with open_simulator(agent, env, env_args=env_args, workers=1) as simulator:
        return simulator.agent


@contextmanager
def open_source(
    source: Source, default_seeds: Sequence[int] = DEFAULT_SEEDS
) -> Iterator[tuple[Episodes, Simulator | None]]:
    """Yield the episodes of `source`, and its simulator, which is None for a log without an environment."""
    if log_path := source.find_log_path():
        episodes = _select_seeds(read_episodes(log_path, **source.read_options), source)
        with open_replay_simulator(episodes, source.agent, source.env, **source.run_options) as simulator:
            yield episodes, simulator
        return
    if not source.run_options.get("lenient"):
        for name, value in {"agent": source.agent, **source.read_options}.items():
            if value:
                raise InputError(f"`{name}` goes with a log, and {source.name} is an agent. Leave it out.")
    with open_simulator(source.name, source.env, **source.run_options) as simulator:
        yield simulator.record(source.seeds or default_seeds), simulator


def open_simulator(source: Any, env: EnvSource | None, **options: Unpack[RunOptions]) -> Simulator:
    """Load the agent `source`, and return its simulator for a `with` block.

    Only a bundled task has a default `env`. A file never selects one, because creating it can import code.
    """
    require_known_keywords(open_simulator, options, RunOptions)
    agent = AgentLoadOptions(**select_options(options, LoadOptions)).open(source)
    if env is None and isinstance(source, str) and source in TASKS:
        env = TASKS[source].env
    if env is None:
        raise InputError("An agent needs its environment. Set `env` to a Gymnasium id or to module:factory.")
    return Simulator(agent, env, **select_options(options, SimulatorOptions))


@contextmanager
def open_replay_simulator(
    episodes: Episodes, agent: Any, env: EnvSource | None, **options: Unpack[RunOptions]
) -> Iterator[Simulator | None]:
    """Yield a simulator that can rerun `episodes`, or None if there is neither an agent nor an environment.

    Without `agent`, the simulator replays the recorded actions. An `agent` that is an open Simulator is
    yielded itself, and stays open.
    """
    if not isinstance(episodes, Episodes) or not episodes:
        actual = "no episodes" if isinstance(episodes, Episodes) else type(episodes).__name__
        raise InputError(
            f"`episodes` must be a non-empty Episodes, got {actual}. "
            "Get one from whyrl.record or whyrl.read_episodes."
        )
    if isinstance(agent, Simulator):
        for name, value in {"env": env, **options}.items():
            if value is not None:
                raise InputError(f"`{name}` cannot change a Simulator that is already open. Leave it out.")
        yield agent
    elif agent is None and env is None:
        for name in ("env_args", "reset_options"):
            if options.get(name):
                raise InputError(f"`{name}` needs the environment. Set `env`, or leave it out.")
        if options.get("max_steps"):
            raise InputError(
                "`max_steps` cannot shorten recorded episodes. Leave it out, or record them again."
            )
        yield None
    else:
        options["max_steps"] = options.get("max_steps") or episodes.origin.get("max_steps")
        with open_simulator(OpenLoopAgent() if agent is None else agent, env, **options) as simulator:
            yield simulator


def require_agent(simulator: Simulator | None, command: str) -> Simulator:
    """Return `simulator`, or raise InputError if it has no agent for `command` to run."""
    if simulator is None or not simulator.has_agent:
        raise InputError(f"{command} runs the agent. Set `agent` and `env`.")
    return simulator


def get_agent_simulator(simulator: Simulator | None) -> Simulator | None:
    """Return `simulator` if it has an agent, and None if it is absent or only replays recorded actions."""
    return simulator if simulator and simulator.has_agent else None


def _select_seeds(episodes: Episodes, source: Source) -> Episodes:
    if source.seeds is None:
        return episodes
    seeds = set(source.seeds)
    if missing_seeds := seeds - {episode.seed for episode in episodes}:
        raise InputError(
            f"{source.name} has no episode with seed {min(missing_seeds)}. `whyrl check` lists its seeds."
        )
    return episodes.with_items(episode for episode in episodes if episode.seed in seeds)
