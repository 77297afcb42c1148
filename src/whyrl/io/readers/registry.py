"""The list of log readers. To add one, write a module in this package and add it to `READERS`.

A reader module defines those of these functions that it needs:

- `read_batches(path, options)` yields a `Batch` for each block of rows in a file.
- `find_metadata_file(path)` returns the metadata file if `path` is a data set directory of this library,
  and otherwise None. `read_batches` is then called with that file.
- `matches_hdf5_file(file)` returns whether an open HDF5 file has this library's layout.
  `read_hdf5_file(file, path, options)` then yields its batches.
- `build_schema(table, options)` returns the `Schema` of a `StepTable` in this library's format, and
  otherwise None. If no reader returns one, the roles are inferred from the column names.

Any read may import every module, so each must import an optional library only inside its functions.
"""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Reader(NamedTuple):
    """The registration of a reader module.

    Attributes:
        suffixes: The file name suffixes that select it, in lower case.
        signature: The first bytes that select it, whatever the suffix.
    """

    suffixes: tuple[str, ...] = ()
    signature: bytes | None = None


# By module name. If two readers accept a log, the first one is used.
READERS = {
    "delimited": Reader((".csv", ".tsv", ".txt")),
    "json_lines": Reader((".jsonl", ".ndjson", ".json")),
    "parquet": Reader((".parquet", ".pq"), b"PAR1"),
    "hdf5": Reader((".hdf5", ".h5"), b"\x89HDF"),
    "npz": Reader((".npz",)),
    "pickled": Reader((".pkl", ".pickle", ".p")),
    "minari": Reader(),
    "robomimic": Reader(),
    "d3rlpy": Reader(),
    "d4rl": Reader(),
    "lerobot": Reader(),
    "torchrl": Reader(),
    "huggingface": Reader(),
    "rlds": Reader(),
    "imitation": Reader(),
    "rllib": Reader(),
    "decision_transformer": Reader(),
}


def import_reader(name: str) -> ModuleType:
    """Return the module that is registered as `name`."""
    return import_module(f"{__package__}.{name}")


def iterate_readers(function_name: str) -> Iterator[tuple[str, ModuleType]]:
    """Yield the name and the module of each reader that defines `function_name`, in order."""
    for name in READERS:
        module = import_reader(name)
        if hasattr(module, function_name):
            yield name, module
