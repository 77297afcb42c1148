"""Files of weights as agents. Each library's module has `DESCRIPTION`, `is_match` and `load_policy`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from whyrl.core.errors import InputError
from whyrl.policies.agent import Agent
from whyrl.policies.loaders import cleanrl, q_table, rl_games, rsl_rl, skrl, state_dict
from whyrl.policies.loaders.agents import CheckpointAgent
from whyrl.policies.loaders.checkpoint import Checkpoint, detect_container, read_checkpoint
from whyrl.policies.loaders.file_loader import FileLoader
from whyrl.policies.loaders.options import (
    CheckpointOptions,
    TrainingConfig,
    list_config_files,
    parse_activation,
    parse_output,
    read_config,
)

_CONFIGURED_LIBRARIES = (rsl_rl, rl_games, skrl)


def load_checkpoint(
    path: Path,
    *,
    activation: str | None = None,
    layers: str | None = None,
    normalize: str | Path | None = None,
    agent_config: str | Path | None = None,
    lenient: bool = False,
) -> Agent:
    """Return the agent in a torch, safetensors, .npy or .npz file.

    Args:
        path: The file.
        activation: The hidden activation, and after a comma what follows the last layer.
        layers: The names or prefixes of the policy's layers, separated by commas.
        normalize: A file of observation statistics, or "none".
        agent_config: The library's training configuration, or "none". Default: look beside `path`.
        lenient: Whether the options may be meant for another agent. If so, those that do not
            apply are ignored.
    """
    checkpoint = read_checkpoint(path)
    options = _parse_options(activation, layers, normalize, lenient)
    if q_table.is_match(checkpoint):
        if not lenient and (activation or options.statistics or agent_config):
            raise InputError(f"{path} is a table. Leave out `activation`, `normalize` and `agent_config`.")
        selected_names = [name for name in options.layers if not lenient or name in checkpoint.tensors]
        return q_table.load_table(checkpoint, selected_names)
    if (joined := skrl.join_separate_files(checkpoint)) is not checkpoint:
        role = next(iter(joined.tensors)).partition(".")[0]
        options = replace(
            options, layers=tuple(f"{role}.{name.removeprefix(f'{role}.')}" for name in options.layers)
        )
        return _load_library(skrl, joined, options, agent_config)
    for library in _CONFIGURED_LIBRARIES:
        if library.is_match(checkpoint):
            return _load_library(library, checkpoint, options, agent_config)
    if agent_config not in (None, "none") and not lenient:
        raise InputError(
            f"`agent_config` applies to rsl_rl, rl_games and skrl checkpoints, and {path} is none of them."
        )
    if cleanrl.is_match(checkpoint):
        return CheckpointAgent(checkpoint, options, cleanrl.load_policy, cleanrl.DESCRIPTION)
    state_dict.check_options(checkpoint, options)
    return CheckpointAgent(checkpoint, options, state_dict.load_policy, state_dict.DESCRIPTION)


def _parse_options(
    activation: str | None, layers: str | None, normalize: str | Path | None, is_shared: bool
) -> CheckpointOptions:
    hidden, _, output = (activation or "").partition(",")
    statistics = None
    # A shared .pkl file is the VecNormalize of the other agent, a Stable-Baselines3 archive.
    if normalize and normalize != "none" and not (is_shared and Path(normalize).suffix == ".pkl"):
        statistics = read_checkpoint(Path(normalize).expanduser())
    return CheckpointOptions(
        hidden_activation=parse_activation(hidden) if activation else None,
        output=parse_output(output) if output else None,
        layers=tuple(name.strip() for name in layers.split(",")) if layers else (),
        statistics=statistics,
        disable_normalization=normalize == "none",
        is_shared=is_shared,
    )


def _load_library(
    library: Any, checkpoint: Checkpoint, options: CheckpointOptions, agent_config: str | Path | None
) -> Agent:
    if options.is_shared and not all(checkpoint.has_match(re.escape(name)) for name in options.layers):
        options = replace(options, layers=())
    config: TrainingConfig | None = None
    if agent_config not in (None, "none"):
        config = read_config(Path(agent_config).expanduser())
        if not library.is_own_config(config):
            if not options.is_shared:
                raise InputError(
                    f"{config.path} is not the training configuration of a {library.DESCRIPTION}."
                )
            config = None
    if config is None and agent_config != "none":
        configs = map(read_config, list_config_files(checkpoint.path))
        config = next(filter(library.is_own_config, configs), None)
    return CheckpointAgent(
        checkpoint, replace(options, config=config), library.load_policy, library.DESCRIPTION
    )


LOADER = FileLoader(
    description="a file of weights",
    is_match=lambda path: detect_container(path) is not None,
    load=load_checkpoint,
    option_names=("activation", "layers", "normalize", "agent_config", "lenient"),
)
