"""d3rlpy's HDF5 data sets, as `load` and `load_v1` in its dataset/io.py read them."""

from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from whyrl.io.readers.hdf5_arrays import require_total_size
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.table import RECORD_COLUMN, Batch, Schema, StepTable

if TYPE_CHECKING:
    import h5py

LIBRARY = "d3rlpy"
_VERSION_1_ARRAYS = {"observations", "actions", "rewards", "terminals", "episode_terminals"}


def matches_hdf5_file(file: h5py.File) -> bool:
    """Return whether `file` has the layout of version 2. Version 1 has flat arrays, which `hdf5` reads."""
    return "columns" in file and "num_episodes" in file


def read_hdf5_file(file: h5py.File, path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield each episode. Its arrays are KEY_EPISODE, or KEY_EPISODE_PART for a tuple observation."""
    require_total_size(path, [file])
    keys = file["columns"].asstr()[()]
    for index in range(int(file["num_episodes"][()])):
        record = {}
        for key in keys:
            name = f"{key}_{index}"
            part_names = list(takewhile(file.__contains__, (f"{name}_{part}" for part in count())))
            record[key] = tuple(file[part][()] for part in part_names) if part_names else file[name][()]
        yield create_batch(record, f"{path}, episode {index}, step", index)._replace(library=LIBRARY)


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a d3rlpy data set, and otherwise None."""
    is_version_1 = table.columns.keys() >= _VERSION_1_ARRAYS
    if table.library != LIBRARY and not is_version_1:
        return None
    roles = {"observation": table.select_names("observations"), "action": ["actions"], "reward": ["rewards"]}
    if not is_version_1:
        return Schema(LIBRARY, roles | {"episode": [RECORD_COLUMN], "terminated": ["terminated"]})
    table.assumptions.append(
        "episode_terminals without terminals is a time limit. Each reward is that of its row's action, "
        "as since d3rlpy 1.0."
    )
    table.columns.pop("version", None)
    is_discrete = table.columns.pop("discrete_action", [True])[0]
    roles |= {"terminated": ["terminals"], "done": ["episode_terminals"]}
    return Schema(LIBRARY, roles, continuous_actions=not is_discrete)
