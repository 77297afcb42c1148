"""The disk store that the rollout cache and benchmark checkpoints share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.io.files import Format, read_weights, wrap_read_errors, write_weights

Arrays = dict[str, np.ndarray]
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class ArrayStore:
    """A directory with one safetensors file per entry. Writes are atomic, and reads run no code.

    Attributes:
        directory: Created at the first write.
        format: The name and version in each file's header.
        description: What an error message calls a file, such as "a checkpoint".
    """

    directory: Path
    format: Format
    description: str

    def __contains__(self, name: str) -> bool:
        return self._get_path(name).exists()

    def list_names(self) -> list[str]:
        """Return the names of the entries, sorted."""
        return sorted(path.stem for path in self.directory.glob(f"*{_SUFFIX}"))

    def write(self, name: str, arrays: Arrays, **header_fields: Any) -> None:
        """Store `arrays` and the JSON values `header_fields`. Raises InputError if the write fails."""
        write_weights(self._get_path(name), self.format.build_header(**header_fields), arrays)

    def read(self, name: str) -> tuple[dict[str, Any], Arrays]:
        """Return an entry's header and arrays. Raises InputError if it is damaged or of another format."""
        path = self._get_path(name)
        with wrap_read_errors(path, self.description):
            header, arrays = read_weights(path)
            self.format.check(header, path)
        return header, arrays

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{name}{_SUFFIX}"
