"""What the user says about a file of weights, and the training configuration saved beside it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from whyrl.core.errors import InputError
from whyrl.io.files import wrap_read_errors
from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.loaders.checkpoint import Checkpoint

_ACTIVATION_CLASSES = {name.lower(): name for name in ACTIVATIONS} | {
    "none": "Identity",
    "leaky_relu": "LeakyReLU",
    "lrelu": "LeakyReLU",
    "swish": "SiLU",
}
_OUTPUT_DISTRIBUTIONS = ("c51", "quantiles", "gaussian")


class OutputSpec(NamedTuple):
    """What follows the last dense layer.

    Attributes:
        kind: An activation's class name, or "c51", "quantiles" or "gaussian".
        scale: The factor after the activation, or None if none was given.
    """

    kind: str
    scale: float | None = None


@dataclass(frozen=True)
class TrainingConfig:
    """A library's training configuration, read as data."""

    path: Path
    content: Mapping[str, Any]

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return the value at the dotted `key`, or `default` if it is absent or null."""
        value: Any = self.content
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return default if value is None else value

    def get_flag(self, key: str, default: bool = False) -> bool:
        """Return the boolean at `key`. An unresolved interpolation such as "${...}" is an error."""
        value = self.get_value(key, default)
        if not isinstance(value, bool):
            raise InputError(f"{key} in {self.path} must be true or false, not {value!r}.")
        return value


@dataclass(frozen=True)
class CheckpointOptions:
    """The settings that a file of weights can leave open.

    Attributes:
        hidden_activation: The class name of the activation between layers, from `activation`.
        output: What follows the last layer, from `activation` after the comma.
        layers: The names or prefixes of the policy's layers, from `layers`.
        statistics: The arrays of the file given with `normalize`.
        disable_normalization: Whether `normalize='none'` was given.
        config: The training configuration, given with `agent_config` or found beside the file.
        is_shared: Whether the options may be meant for another agent, so that stored settings win.
    """

    hidden_activation: str | None = None
    output: OutputSpec | None = None
    layers: tuple[str, ...] = ()
    statistics: Checkpoint | None = field(default=None, repr=False)
    disable_normalization: bool = False
    config: TrainingConfig | None = None
    is_shared: bool = False

    @property
    def has_normalize_option(self) -> bool:
        return self.disable_normalization or self.statistics is not None


def parse_activation(name: object, source: str = "activation") -> str:
    """Return the torch class name for an activation's name. `source` names the setting in the error."""
    if (class_name := _ACTIVATION_CLASSES.get(str(name).strip().lower())) is None:
        raise InputError(f"{source} must be one of {', '.join(_ACTIVATION_CLASSES)}, not {name!r}.")
    return class_name


def parse_output(text: str, source: str = "activation") -> OutputSpec:
    """Parse an output such as "none", "tanh", "2*tanh" or "c51". `source` names the setting in the error."""
    text = text.replace(" ", "").lower()
    if text in _OUTPUT_DISTRIBUTIONS:
        return OutputSpec(text)
    if scaled := re.fullmatch(r"(\d+\.?\d*)\*(.*)", text):
        return OutputSpec(parse_activation(scaled[2], source), float(scaled[1]))
    return OutputSpec(parse_activation(text, source))


def read_config(path: Path) -> TrainingConfig:
    """Read a YAML or JSON configuration. Python tags in it are not constructed."""
    with wrap_read_errors(path, "a training configuration"):
        content = yaml.load(path.read_bytes(), _DataOnlyLoader)
    return TrainingConfig(path, content if isinstance(content, Mapping) else {})


def list_config_files(checkpoint_path: Path) -> list[Path]:
    """Return the files where Isaac Lab and IsaacGymEnvs save a run's configuration, nearest first."""
    directories = [checkpoint_path.absolute().parent]
    if directories[0].name in ("nn", "checkpoints"):  # rl_games' and skrl's subdirectories of a run
        directories.append(directories[0].parent)
    names = ("params/agent.yaml", "agent.yaml", "config.yaml")
    return [path for directory in directories for name in names if (path := directory / name).is_file()]


class _DataOnlyLoader(yaml.SafeLoader):
    """Reads a tagged sequence, such as !!python/tuple, as a list, and any other tagged node as null."""


_DataOnlyLoader.add_multi_constructor(
    "", lambda loader, _, node: loader.construct_sequence(node) if node.id == "sequence" else None
)
