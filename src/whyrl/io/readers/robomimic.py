"""robomimic's HDF5 data sets, as its dataset_states_to_obs.py and run_trained_agent.py write them.

Each group data/demo_N is one episode. `dones` does not delimit episodes: depending on done_mode, it is 1 at
the last step, at every step in which the task is solved, or at both.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from whyrl.io.readers.hdf5_arrays import is_group, list_arrays, read_array, require_total_size
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.roles import match_pattern
from whyrl.io.readers.table import (
    RECORD_COLUMN,
    Batch,
    Schema,
    StepTable,
    format_names,
    get_natural_key,
)

if TYPE_CHECKING:
    import h5py

LIBRARY = "robomimic"


def matches_hdf5_file(file: h5py.File) -> bool:
    """Return whether `file` has groups data/demo_N with actions."""
    data = file.get("data")
    if not is_group(data) or not len(data):
        return False
    return all(re.fullmatch(r"demo_\d+", name) and "actions" in data[name] for name in data)


def read_hdf5_file(file: h5py.File, path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield each demo of `file`. Images are read only if `options` names them or nothing else exists."""
    names = sorted(file["data"], key=get_natural_key)
    demos = {name: dict(list_arrays(file["data"][name])) for name in names}
    first = demos[names[0]]
    keys = [key for key in first if key.startswith("obs.")]
    skipped = [key for key in keys if first[key].ndim > 2]
    if len(skipped) == len(keys):
        skipped = []
    for pattern in options.columns.get("observation", "").split(","):
        skipped = [key for key in skipped if key not in match_pattern(keys, pattern)]
    for demo in demos.values():
        for key in skipped:
            demo.pop(key, None)
            demo.pop(f"next_{key}", None)
    require_total_size(path, (array for demo in demos.values() for array in demo.values()))
    for name, demo in demos.items():
        record = {key: read_array(array) for key, array in demo.items()}
        batch = create_batch(record, f"{path}, {name}, step", name)
        yield batch._replace(
            library=LIBRARY, metadata={"skipped": skipped, "filters": list(file.get("mask", ()))}
        )


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a robomimic data set, and otherwise None."""
    if table.library != LIBRARY:
        return None
    columns = table.columns
    observation = table.select_names("obs") or table.select_names("states")
    next_observation = [f"next_{name}" for name in observation]
    roles = {
        "episode": [RECORD_COLUMN],
        "observation": observation,
        "next_observation": next_observation if set(next_observation) <= columns.keys() else [],
        "action": ["actions"],
        "reward": table.select_names("rewards"),
    }
    if "dones" in columns:
        is_last = np.append(np.diff(columns[RECORD_COLUMN]) != 0, True)
        columns["@done"] = (columns["dones"].reshape(-1) > 0) & is_last
        roles["done"] = ["@done"]
        table.assumptions.append(
            "dones can mean success or the end of a demo, so it neither splits episodes nor defines failure."
        )
    if skipped := table.metadata["skipped"]:
        table.notes.append(
            f"The observation leaves out the images {format_names(skipped)}. To use one, add "
            f"--column observation={skipped[0]}."
        )
    if filters := table.metadata["filters"]:
        table.assumptions.append(f"Every demo is read, whatever its filter key ({format_names(filters)}).")
    return Schema(LIBRARY, roles, continuous_actions=columns["actions"].dtype.kind == "f")
