"""TorchRL's rollouts and replay buffers: a TensorDict, in memory or saved by `to_h5`, `memmap` or `dumps`.

The root holds what precedes the action, and "next" holds the reward, the end flags and the observation that
follow it. The last batch dimension is time.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.table import MAX_BYTES, STREAM_COLUMN, Batch, Schema, StepTable, format_names

LIBRARY = "TorchRL"
# Keys that TorchRL's environments, transforms and modules write both at the root and under "next".
_BOOKKEEPING_KEYS = {
    *("done", "terminated", "truncated", "reward", "episode_reward", "step_count", "is_init", "traj_count"),
    *("action_mask", "state_value", "recurrent_state", "recurrent_state_h", "recurrent_state_c", "hidden"),
    *("success", "is_success", "info", "collector"),
}


def find_metadata_file(path: Path) -> Path | None:
    """Return meta.json if `path` is a memory-mapped TensorDict or a dumped replay buffer."""
    for directory in (path, path / "storage"):
        if (directory / "meta.json").is_file() and (directory / "next/meta.json").is_file():
            return directory / "meta.json"
    return None


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the memory-mapped TensorDict whose meta.json is at `path`."""
    directory = path.parent
    arrays = dict(_map_arrays(directory, ""))
    if (storage_path := directory / "storage_metadata.json").is_file():
        arrays = _select_written_rows(arrays, directory, json.loads(storage_path.read_bytes())["len"])
    require_unpacked_size(directory, sum(array.nbytes for array in arrays.values()), MAX_BYTES)
    yield create_batch(arrays, f"{directory}, index")._replace(library=LIBRARY)


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a TensorDict from TorchRL, and otherwise None."""
    mirrored = [name for name in table.columns if f"next.{name}" in table.columns]
    if table.library != LIBRARY and not (mirrored and table.columns.keys() & {"next.reward", "next.done"}):
        return None
    if "next.done" in table.columns:
        _flatten_batch_dimensions(table)
    columns = table.columns
    keys = [name for name in mirrored if name.split(".")[0] not in _BOOKKEEPING_KEYS and name != "action"]
    observation = [name for name in keys if "pixels" not in name] or keys
    if len(observation) < len(keys) and "observation" not in options.columns:
        images = [name for name in keys if name not in observation]
        table.notes.append(
            f"The observation leaves out {format_names(images)}. Change it with --column observation=NAMES."
        )
    roles = {
        "observation": observation,
        "next_observation": [f"next.{name}" for name in observation],
        "action": table.select_names("action"),
        "reward": table.select_names("next.reward"),
        "mask": table.select_names("action_mask"),
        "episode": table.select_names("collector.traj_ids") or table.select_names("traj_ids"),
        "success": table.select_names("next.is_success", "next.success")[:1],
    }
    roles["stream"] = [] if roles["episode"] else table.select_names(STREAM_COLUMN)
    for role in ("done", "terminated", "truncated"):
        roles[role] = table.select_names(f"next.{role}")
        columns.pop(role, None)  # the root's flags describe the state before the action
    for name in roles["action"]:
        _decode_one_hot(table, [name])
    for name in observation:
        _decode_one_hot(table, [name, f"next.{name}"])
    is_continuous = any(columns[name].dtype.kind == "f" for name in roles["action"])
    return Schema(LIBRARY, roles, continuous_actions=is_continuous, accepts_split=True)


def _map_arrays(directory: Path, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor under `directory`, unread. Other entries may be pickles, and are skipped."""
    for key, entry in json.loads((directory / "meta.json").read_bytes()).items():
        if not isinstance(entry, dict) or Path(key).name != key or key == "..":
            continue
        if "dtype" in entry and np.prod(entry["shape"]):
            dtype = np.dtype(entry["dtype"].removeprefix("torch."))
            array = np.memmap(directory / f"{key}.memmap", dtype, "r", shape=tuple(entry["shape"]))
            yield prefix + key, array.view(np.ndarray)
        elif entry.get("type") == "TensorDict":
            yield from _map_arrays(directory / key, f"{prefix}{key}.")


def _select_written_rows(
    arrays: dict[str, np.ndarray], directory: Path, length: int
) -> dict[str, np.ndarray]:
    """Return the `length` steps that were written to a replay buffer's storage, oldest first."""
    writer_path = directory.parent / "writer/metadata.json"
    cursor = json.loads(writer_path.read_bytes()).get("cursor", 0) if writer_path.is_file() else 0
    shape = json.loads((directory / "meta.json").read_bytes())["shape"]
    length //= int(np.prod(shape[1:]))  # it counts the steps of all environments
    selected = {}
    for name, array in arrays.items():
        array = array[:length]
        if 0 < cursor < length and array.nbytes <= MAX_BYTES:  # the buffer has wrapped around
            array = np.roll(array, -cursor, axis=0)
        # A storage with ndim=2 has time first.
        selected[name] = np.moveaxis(array, 0, len(shape) - 1)
    return selected


def _flatten_batch_dimensions(table: StepTable) -> None:
    done = table.columns["next.done"]
    shape = done.shape[:-1] if done.ndim > 1 and done.shape[-1] == 1 else done.shape
    if len(shape) > 1:
        for name, column in table.columns.items():
            if column.shape[: len(shape)] != shape and not name.startswith("@") and column.dtype != object:
                raise InputError(
                    f"In {table.name}, {name} has shape {column.shape}, and the batch has {shape}."
                )
        columns = {
            name: column.reshape(-1, *column.shape[len(shape) :])
            for name, column in table.columns.items()
            if column.shape[: len(shape)] == shape
        }
        row_count = int(np.prod(shape))
        columns[STREAM_COLUMN] = np.arange(row_count) // shape[-1]
        table.replace_rows(columns, np.arange(row_count) // (row_count // shape[0]))
        table.assumptions.append(f"The batch has shape {shape}, and its last dimension is time.")
    for name in table.select_names("collector.mask", "mask"):  # split_trajectories pads with zeros
        if table.columns[name].dtype == bool and table.columns[name].size == table.row_count:
            rows = np.flatnonzero(table.columns.pop(name))
            table.replace_rows({key: column[rows] for key, column in table.columns.items()}, rows)
            table.assumptions.append(f"Rows in which {name} is false are padding.")


def _decode_one_hot(table: StepTable, names: list[str]) -> None:
    """Replace one-hot integer columns, TorchRL's default encoding of a Discrete space, by their indices."""
    for name in names:
        column = table.columns[name]
        if column.dtype.kind not in "bi" or column.ndim != 2 or column.shape[1] < 2:
            return
        if column.min() < 0 or (column.sum(axis=1) != 1).any():
            return
    for name in names:
        table.columns[name] = table.columns[name].argmax(axis=1)
    table.assumptions.append(f"{names[0]} is one-hot, and is read as the index of its 1.")
