"""What a module defines to add a file format. `registry.LOADERS` lists the formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from whyrl.policies.agent import Agent


@dataclass(frozen=True)
class FileLoader:
    """One format of agent file.

    Attributes:
        description: The format's name in error messages, with its article.
        is_match: Returns whether a file has this format, from its content.
        load: Returns the agent in a file. It takes the path, and `option_names` as keywords.
        option_names: The fields of `AgentLoadOptions` that `load` takes.
        read_frame_count: Returns the number of stacked frames in training, or None if it is not recorded.
    """

    description: str
    is_match: Callable[[Path], bool]
    load: Callable[..., Agent]
    option_names: tuple[str, ...] = ()
    read_frame_count: Callable[[Path], int | None] = lambda path: None


def read_header(path: Path, size: int) -> bytes:
    """Return the first `size` bytes of the file `path`."""
    with path.open("rb") as file:
        return file.read(size)
