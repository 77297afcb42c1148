"""imitation's trajectories, as its data/serialize.py loads them: .npz, pickled, or a Hugging Face data set.

Each has T + 1 observations. `terminal` is true for every complete episode, including one that reached a
time limit.
"""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.infos import parse_info_text
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.table import FILE_COLUMN, RECORD_COLUMN, Schema, StepTable

LIBRARY = "imitation"
_TIME_LIMIT_KEY = "TimeLimit.truncated"


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a list of imitation's trajectories, and otherwise None."""
    columns = table.columns
    if not {"acts", "terminal"} <= columns.keys() or not columns.keys() & {"indices", RECORD_COLUMN}:
        return None
    if "indices" in columns:
        _expand_indices(table)
    roles = {
        "episode": [RECORD_COLUMN],
        "observation": table.select_names("obs"),
        "action": ["acts"],
        "reward": table.select_names("rews"),
        "done": ["terminal"],
    }
    table.assumptions.append("terminal is read as done, because imitation also sets it at a time limit.")
    if (truncated := _read_time_limits(table)) is not None:
        columns["@truncated"] = truncated
        roles["truncated"] = ["@truncated"]
    return Schema(LIBRARY, roles, continuous_actions=columns["acts"].dtype.kind == "f")


def _expand_indices(table: StepTable) -> None:
    """Replace `indices`, the first step of each episode but the first, by a record index for each row."""
    starts = table.columns.pop("indices")
    if FILE_COLUMN in table.columns:
        raise InputError(f"{table.name} holds several of imitation's .npz files. Read one at a time.")
    if (np.diff(starts, prepend=0, append=table.row_count) <= 0).any():
        raise InputError(f"In {table.name}, indices does not increase within the {table.row_count:,} steps.")
    table.columns[RECORD_COLUMN] = np.searchsorted(starts, np.arange(table.row_count), side="right")
    table.record_ids = list(range(len(starts) + 1))


def _read_time_limits(table: StepTable) -> np.ndarray | None:
    """Return the time limit flag that Stable-Baselines3 puts in each episode's last info, if it is there."""
    records = table.columns[RECORD_COLUMN]
    last_rows = np.flatnonzero(np.append(np.diff(records) != 0, True))
    if f"infos.{_TIME_LIMIT_KEY}" in table.columns:
        values = table.columns.pop(f"infos.{_TIME_LIMIT_KEY}")[last_rows].tolist()
    elif "infos" in table.columns:
        infos = [parse_info_text(str(text)) or {} for text in table.columns["infos"][last_rows]]
        values = [info.get(_TIME_LIMIT_KEY) for info in infos]
    else:
        return None
    if not any(value in (0, 1) for value in values) or any(isinstance(value, dict) for value in values):
        return None
    truncated = np.zeros(table.row_count, bool)
    truncated[last_rows] = [value == 1 for value in values]
    return truncated
