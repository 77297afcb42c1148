"""Resolves an agent source: a path, `module:name`, a task's name or a Python object.

`policies.loaders.registry` handles the formats of other libraries. This module adds what needs higher
layers: bundled tasks, surrogates, and whyrl's own files, which can hold a surrogate or a patch.
"""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import safetensors

from whyrl.core.errors import InputError, require_count
from whyrl.core.optional import get_loaded_module
from whyrl.io.files import AGENT_FILE, read_weights, wrap_read_errors
from whyrl.io.readers import is_log
from whyrl.policies import network, patched
from whyrl.policies.agent import Agent
from whyrl.policies.importing import import_reference, is_reference
from whyrl.policies.live import adapt_agent
from whyrl.policies.loaders import registry
from whyrl.policies.loaders.agents import CheckpointAgent
from whyrl.policies.loaders.checkpoint import detect_container
from whyrl.policies.loaders.file_loader import FileLoader
from whyrl.policies.loaders.q_table import is_npz_agent
from whyrl.policies.loaders.sb3_archive import is_archive
from whyrl.policies.loaders.sb3_live import adapt_model, has_predict
from whyrl.policies.loaders.unsupported import reject_unsupported_file
from whyrl.policies.stacking import FrameStackAgent
from whyrl.policies.team import TeamAgent
from whyrl.tasks import TASKS, get_agent_path
from whyrl.workflows import original_sources

_SOURCE_KINDS = f"an agent file, module:function, a log of episodes, or a bundled task ({', '.join(TASKS)})"


@dataclass(frozen=True)
class AgentLoadOptions:
    """The settings that an agent's file can leave open.

    Attributes:
        normalize: A file of observation statistics, or "none".
        activation: For a file of weights, the hidden activation, and after a comma that of the output.
        layers: For a file of weights, the names or prefixes of the policy's layers, separated by commas.
        frame_stack: The number of recent observations that the agent takes at once.
        stochastic: Whether actions are sampled from the policy's distribution.
        original: The agent under a patch, where the patch's file does not hold it.
        agent_config: The training configuration of an rsl_rl, rl_games or skrl checkpoint, or "none".
        action_output: For an exported model, the name or index of the output that holds the action.
        action_scale: For an exported model, "clip", "rescale" or "tanh": how its output maps to a Box.
        lenient: Whether several agents share these settings, so that each ignores those that do not apply.
    """

    normalize: str | Path | None = None
    activation: str | None = None
    layers: str | None = None
    frame_stack: int | None = None
    stochastic: bool = False
    original: Any = None
    agent_config: str | Path | None = None
    action_output: str | None = None
    action_scale: str | None = None
    lenient: bool = False

    def open(self, source: Any) -> Agent:
        """Return the agent for `source`: a path, `module:name`, a task's name or a Python object."""
        path = locate_source(source) if isinstance(source, str | os.PathLike) else None
        loader = _find_loader(path) if path else None
        agent = registry.load_file(path, loader, vars(self)) if path and loader else self._load_object(source)
        if self.lenient and isinstance(agent, patched.PatchedAgent):
            return agent  # its original was loaded with its own settings
        if self.stochastic:
            agent = _enable_sampling(agent)
        frame_count = self.frame_stack
        if frame_count is None and path and loader:
            frame_count = loader.read_frame_count(path)
        if frame_count is None:
            return agent
        require_count("frame_stack", frame_count)
        return FrameStackAgent(agent, frame_count) if frame_count > 1 else agent

    def _load_object(self, source: Any) -> Agent:
        if isinstance(source, str) and source in TASKS:
            source = import_reference(TASKS[source].loader or "")()
        if isinstance(source, str):
            source = import_reference(source)
        description = f"an agent of type {type(source).__name__}"
        if has_predict(source) and not isinstance(source, Agent | type):
            registry.reject_unused_options(vars(self), ["normalize"], description)
            return adapt_model(source, self.normalize)
        registry.reject_unused_options(vars(self), [], description)
        if isinstance(source, Mapping):
            return TeamAgent({member: AgentLoadOptions().open(policy) for member, policy in source.items()})
        return _adapt_object(source)


LOAD_OPTION_NAMES = tuple(field.name for field in fields(AgentLoadOptions))


def locate_source(source: str | os.PathLike[str]) -> Path | None:
    """Return the file or the directory of logs that `source` names, or None if it names code.

    Args:
        source: A path, `module:name` or a task's name. A directory resolves to the one agent file in it.
    """
    if isinstance(source, str) and source in TASKS:
        return None if TASKS[source].loader else get_agent_path(source)
    path = Path(source).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _search_directory(path)
    for name in (str(path), f"{path}.zip"):  # Stable-Baselines3 adds the suffix when it saves
        if os.path.isfile(name):  # noqa: PTH113
            return Path(name)
    if isinstance(source, str) and is_reference(source):
        return None
    raise InputError(f"{source} does not exist. Give {_SOURCE_KINDS}.")


def is_log_source(path: Path) -> bool:
    """Return whether `path` is a log. An .npz file that holds a Q-table or weights is an agent."""
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path) and is_npz_agent(path):
        return False
    return is_log(path)


def _search_directory(directory: Path) -> Path:
    """Return the only agent file in `directory`, or `directory` itself if it holds logs."""
    if (directory / AGENT_FILE).is_file():
        return directory / AGENT_FILE
    archives = list(directory.glob("*.zip"))
    if len(archives) > 1:  # a repository from the Hub also holds train_eval_metrics.zip
        archives = [path for path in archives if zipfile.is_zipfile(path) and is_archive(path)]
    if not archives and is_log(directory):
        return directory
    if len(archives) != 1:
        raise InputError(
            f"{directory} is a directory with {len(archives)} agent files and no logs. Name one file."
        )
    return archives[0]


def _find_loader(path: Path) -> FileLoader:
    is_episodes = path.is_dir()
    if not is_episodes:
        with wrap_read_errors(path, "an agent"):
            reject_unsupported_file(path)
            is_episodes = is_log_source(path)
    if is_episodes:
        raise InputError(f"{path} holds episodes, and an agent is needed here. Give the agent's file.")
    return registry.find_loader(path, [_WHYRL_LOADER])


def _is_whyrl_file(path: Path) -> bool:
    if detect_container(path) != "safetensors":
        return False
    with safetensors.safe_open(path, framework="numpy") as file:
        return "whyrl" in (file.metadata() or {})


def _load_whyrl_file(path: Path, original: Any) -> Agent:
    with wrap_read_errors(path, "an agent"):
        header, arrays = read_weights(path)
        return _restore_agent(path, header, arrays, original)


_WHYRL_LOADER = FileLoader("an agent that whyrl wrote", _is_whyrl_file, _load_whyrl_file, ("original",))


def _restore_agent(path: Path, header: dict[str, Any], arrays: dict[str, Any], original: Any) -> Agent:
    """Return the BET, patch or network with `header` and `arrays`. `original` is a source, or None."""
    if header.get("format") == "whyrl-bet":
        from whyrl.surrogates import bet

        bet.FORMAT.check(header, path)
        return _adapt_object(bet.BET.restore(header, arrays))
    if header.get("format") == patched.FORMAT.name:
        patched.FORMAT.check(header, path)
        return patched.PatchedAgent.restore(header, _load_original(path, header, arrays, original))
    network.FORMAT.check(header, path)
    return network.NetworkAgent.restore(header, arrays)


def _load_original(path: Path, header: dict[str, Any], arrays: dict[str, Any], source: Any) -> Agent:
    """Return the agent under a patch: from its file, or else from `source`, or else as recorded on saving."""
    if stored_original := patched.PatchedAgent.get_stored_original(header, arrays):
        return _restore_agent(path, *stored_original, source)
    settings: dict[str, Any] = {}
    if source is None:
        source, settings = original_sources.load_original_source(header, path)
    agent = AgentLoadOptions(**settings).open(source)
    # A patch of a patch stores the rules of both.
    return agent.original if isinstance(agent, patched.PatchedAgent) else agent


def _enable_sampling(agent: Agent) -> Agent:
    if isinstance(agent, CheckpointAgent):
        return replace(agent, stochastic=True)
    if not isinstance(agent, network.NetworkAgent):
        raise InputError(
            f"`stochastic=True` applies to a PPO or A2C archive or checkpoint, and this is: "
            f"{agent.description}. Subclass whyrl.Agent for others."
        )
    return agent.to_stochastic()


def _adapt_object(source: Any) -> Agent:
    surrogate_module = get_loaded_module("whyrl.surrogates.surrogate")  # importing it loads scikit-learn
    if surrogate_module and isinstance(source, surrogate_module.Surrogate):
        from whyrl.surrogates.policy import SurrogateAgent

        return SurrogateAgent(source)
    return adapt_agent(source)
