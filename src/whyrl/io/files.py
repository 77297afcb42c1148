"""File helpers that all stored formats share: versioned headers, atomic writes and read errors."""

import json
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from whyrl.core.errors import InputError, describe_exception

# File names in an output directory.
AGENT_FILE = "agent"
ARCHIVE_FILE = "retrained.zip"
EPISODES_FILE = "episodes.parquet"
ARCHIVE_MARK = "whyrl.txt"  # the zip entry that identifies an archive that whyrl wrote
_STALE_FILE_SECONDS = 3600  # a newer temporary file may belong to a running process

StoredWeights = tuple[dict[str, Any], dict[str, np.ndarray]]  # a header and its arrays


@dataclass(frozen=True)
class Format:
    """A stored file format. Its header is a JSON object that starts with `format` and `version`.

    Attributes:
        name: The value of `format` in the header.
        version: The version that is written. Every version from 1 to this one can be read.
    """

    name: str
    version: int

    def build_header(self, **fields: Any) -> dict[str, Any]:
        """Return a header with the format's name and version, followed by `fields`."""
        return {"format": self.name, "version": self.version, **fields}

    def check(self, header: Mapping[str, Any], path: Path) -> None:
        """Raise InputError unless `header`, read from `path`, has this format and a supported version."""
        if header.get("format") != self.name:
            actual = header.get("format", "no whyrl header")
            raise InputError(f"{path} is not a {self.name} file: it has {actual}. Pass one that whyrl wrote.")
        if header.get("version") not in range(1, self.version + 1):
            raise InputError(
                f"{path} has {self.name} version {header.get('version')}, and this whyrl reads "
                f"up to version {self.version}. Upgrade whyrl."
            )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block raises no exception."""
    temporary_path = path.parent / f".whyrl-{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_files(path.parent)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({describe_exception(error)}). Free some space, or choose another path."
        ) from error


def require_writable_parent(path: Path) -> None:
    """Raise InputError unless a file can be created at `path`, in its nearest existing directory."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({describe_exception(error)}). Choose another path."
        ) from error


def _remove_stale_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`."""
    for path in directory.glob(".whyrl-*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _STALE_FILE_SECONDS:
                path.unlink()


@contextmanager
def wrap_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Raise InputError if the file is missing, or if the block raises any exception while parsing it.

    Args:
        path: The file that the block reads.
        kind: What the file should be, for the message, such as "an episode file".
    """
    if not path.is_file():
        problem = "is a directory" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Give the path of {kind}.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {kind}: it is truncated, damaged or something else "
            f"({describe_exception(error)}). Copy or save it again."
        ) from error


def require_unpacked_size(path: Path, size: int, limit: int) -> None:
    """Raise InputError if `size`, the uncompressed bytes of the file at `path`, exceeds `limit`."""
    if size > limit:
        raise InputError(f"{path} unpacks to {size / 2**30:,.1f} GiB, and the limit is {limit // 2**30} GiB.")


def write_weights(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to `path` as safetensors, with `header` as JSON in the file's metadata."""
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(contiguous, metadata={"whyrl": json.dumps(header)}))


def read_weights(path: Path) -> StoredWeights:
    """Return the header and arrays that `write_weights` wrote to `path`. Call it in `wrap_read_errors`."""
    with safetensors.safe_open(path, framework="numpy") as file:
        header = json.loads((file.metadata() or {}).get("whyrl", "{}"))
    return header, safetensors.numpy.load_file(path)
