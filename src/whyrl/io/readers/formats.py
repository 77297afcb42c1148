"""Identifies a log's file format, and names the cause where a file cannot be a log."""

import pickletools
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from whyrl.core.errors import InputError
from whyrl.io.files import wrap_read_errors
from whyrl.io.readers.names import get_column_role, get_role
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.registry import READERS, import_reader, iterate_readers
from whyrl.io.readers.table import MAX_BYTES, Batch, get_natural_key

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_LFS_SIGNATURE = b"version https://git-lfs"
_PICKLE_SIGNATURE = b"\x80"
_MAX_PICKLE_OPCODES = 20_000  # searched for column names
_REFUSALS = {
    "lfs": "is a Git LFS pointer, and not the file that it points to. Run git lfs pull in its repository.",
    "workbook": "is a spreadsheet workbook. Save the sheet that has the steps as CSV UTF-8.",
    "tfrecord": (
        "is a TFRecord file, which only TensorFlow Datasets decodes. For an RLDS data set, pass "
        "list(tfds.as_numpy(dataset)) to whyrl.read_episodes, and save the result with whyrl.write_episodes."
    ),
}


def is_log(path: Path) -> bool:
    """Return whether `path` is meant as a log, and not as an agent.

    Raises:
        InputError: If the file has a log's suffix and is neither: a Git LFS pointer, or Keras weights.
    """
    if path.is_dir():
        return bool(_find_data_set(path) or _list_shards(path))
    file_format = detect_format(path)
    if file_format == "lfs":
        raise InputError(f"{path} {_REFUSALS['lfs']}")
    if file_format == "hdf5":
        with wrap_read_errors(path, "an HDF5 file"):
            import_reader("hdf5").reject_keras_file(path)
    return _has_step_names(path) if file_format == "pickled" else file_format is not None


def detect_format(path: Path) -> str | None:
    """Return the format of the file at `path`: a key of `READERS`, a key of `_REFUSALS`, or None."""
    if not path.is_file():
        return None
    with wrap_read_errors(path, "a source"), path.open("rb") as file:
        header = file.read(64)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    by_suffix = next((name for name, reader in READERS.items() if suffix in reader.suffixes), None)
    if header.startswith(_LFS_SIGNATURE):
        return "lfs" if by_suffix or suffix in (*_WORKBOOK_SUFFIXES, ".arrow") else None
    is_renamed_workbook = by_suffix == "delimited" and header.startswith((b"PK\3\4", b"\xd0\xcf"))
    if suffix in _WORKBOOK_SUFFIXES or is_renamed_workbook:
        return "workbook"
    if ".tfrecord" in path.name:
        return "tfrecord"
    if by_suffix == "pickled" or (by_suffix and header.startswith(_PICKLE_SIGNATURE)):
        is_zip_archive = header.startswith(b"PK")  # as torch.save writes
        return None if is_zip_archive else "pickled"
    for name, reader in READERS.items():
        if reader.signature and header.startswith(reader.signature):
            return name
    return by_suffix


def open_files(path: Path, options: ReadOptions) -> list[Iterator[Batch]]:
    """Return a lazy iterator of batches for each file of the log at `path`, read with `options`."""
    if data_set := _find_data_set(path):
        options.reject_options(f"{path} is not a CSV file", "decimal")
        return [_read_batches(*data_set, options)]
    shards = _list_shards(path) if path.is_dir() else []
    files = {file: detect_format(file) for file in shards or [path]}
    for file, file_format in files.items():
        if file_format in _REFUSALS:
            raise InputError(f"{file} {_REFUSALS[file_format]}")
    if "delimited" not in files.values():
        options.reject_options(f"{path} is not a CSV file", "decimal")
    return [_read_batches(file_format, file, options) for file, file_format in files.items()]


def _read_batches(reader_name: str | None, path: Path, options: ReadOptions) -> Iterator[Batch]:
    with wrap_read_errors(path, "a log of steps"):
        if reader_name is None:
            suffixes = ", ".join(suffix for reader in READERS.values() for suffix in reader.suffixes)
            raise InputError(f"{path} is not a log that whyrl reads. Their suffixes are {suffixes}.")
        yield from import_reader(reader_name).read_batches(path, options)


def require_real_file(path: Path) -> None:
    """Raise InputError if a data set's file at `path` is a Git LFS pointer."""
    if detect_format(path) == "lfs":
        raise InputError(f"{path} {_REFUSALS['lfs']}")


def _find_data_set(path: Path) -> tuple[str, Path] | None:
    """Return the reader's name and the metadata file, if `path` is a library's data set directory."""
    for name, reader in iterate_readers("find_metadata_file"):
        if metadata_file := reader.find_metadata_file(path):
            return name, metadata_file
    return None


def _list_shards(directory: Path) -> list[Path]:
    shards = []
    for path in directory.rglob("*"):
        is_hidden = path.name.startswith(("_", "~$")) or any(
            part.startswith(".") for part in path.relative_to(directory).parts
        )
        file_format = None if is_hidden else detect_format(path)
        if file_format and (file_format != "pickled" or _has_step_names(path)):
            shards.append((file_format in ("workbook", "pickled"), path))
    # A workbook or a pickle beside other shards is a copy or a by-product of them.
    selected = [path for is_secondary, path in shards if not is_secondary] or [path for _, path in shards]
    return sorted(selected, key=get_natural_key)


def _has_step_names(path: Path) -> bool:
    """Return whether a pickle names actions and observations, as an agent's does not. It is not loaded."""
    roles = set()
    with path.open("rb") as file, suppress(ValueError):
        for _, argument, position in islice(pickletools.genops(file), _MAX_PICKLE_OPCODES):
            if argument == "DataFrame":  # its column names may be in binary buffers
                return True
            if isinstance(argument, str) and len(argument) < 32:
                is_numbered = argument[-1:].isdigit()
                roles.add(get_column_role(argument) if is_numbered else get_role(argument))
            if ("action" in roles and roles & {"observation", "reward"}) or (position or 0) > MAX_BYTES:
                return True
    return False
