"""The formats of agent files. To add one, define a `FileLoader` in a new module and list it in `LOADERS`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from whyrl.core.errors import InputError
from whyrl.io.files import wrap_read_errors
from whyrl.policies.agent import Agent
from whyrl.policies.loaders import onnx_policy, sb3_archive, torch_graphs, weights
from whyrl.policies.loaders.file_loader import FileLoader
from whyrl.policies.loaders.unsupported import make_unknown_file_error

#: The first match loads a file. The order matters: TorchScript is also a torch archive, and a safetensors
#: file can start with the one byte that identifies ONNX.
LOADERS = [sb3_archive.LOADER, torch_graphs.LOADER, weights.LOADER, onnx_policy.LOADER]


def find_loader(path: Path, priority_loaders: Sequence[FileLoader] = ()) -> FileLoader:
    """Return the loader for a file.

    Args:
        path: The file.
        priority_loaders: Loaders from higher layers, which are tried before `LOADERS`.

    Raises:
        InputError: If the file is damaged, or no loader matches it.
    """
    with wrap_read_errors(path, "an agent"):
        for loader in (*priority_loaders, *LOADERS):
            if loader.is_match(path):
                return loader
    raise make_unknown_file_error(path)


def load_file(path: Path, loader: FileLoader, options: Mapping[str, Any]) -> Agent:
    """Return the agent in a file.

    Args:
        path: The file.
        loader: The result of `find_loader`.
        options: The fields of `AgentLoadOptions`, by name.
    """
    reject_unused_options(options, loader.option_names, loader.description)
    return loader.load(path, **{name: options[name] for name in loader.option_names})


def reject_unused_options(options: Mapping[str, Any], used_names: Collection[str], description: str) -> None:
    """Raise InputError if an option of some format is set and would be ignored.

    Args:
        options: The fields of `AgentLoadOptions`, by name. If `lenient` is true, nothing is rejected.
        used_names: The options that apply to this agent.
        description: The kind of agent, for the message.
    """
    if options["lenient"]:
        return
    for name, value in options.items():
        if name == "lenient" or name in used_names or value in (None, "none"):
            continue
        if formats := [loader.description for loader in LOADERS if name in loader.option_names]:
            raise InputError(
                f"`{name}={str(value)!r}` does not apply to {description}. Leave it out: it applies only to "
                f"{', or '.join(formats)}."
            )
