"""Minari's data sets, as its HDF5, Arrow and Parquet storages write them. Reading does not import Minari."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.core.spaces import list_numeric_leaves
from whyrl.io.files import require_unpacked_size
from whyrl.io.readers import jpeg
from whyrl.io.readers.cells import convert_table
from whyrl.io.readers.formats import require_real_file
from whyrl.io.readers.hdf5_arrays import (
    open_hdf5_file,
    read_group,
    require_self_contained,
    require_total_size,
)
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.table import (
    MAX_BYTES,
    RECORD_COLUMN,
    Batch,
    Schema,
    StepTable,
    format_names,
    get_natural_key,
)

LIBRARY = "Minari"
_HDF5_FILE = "main_data.hdf5"
_MIN_JPEG_SIDE = 32
_SPACE_ARRAYS = {"observation": "observations", "action": "actions"}
_STEP_ARRAYS = {"rewards": "reward", "terminations": "terminated", "truncations": "truncated"}

type _StoredEpisode = tuple[int, dict[str, Any], dict[str, Any]]  # id, arrays by dotted name, metadata


def find_metadata_file(path: Path) -> Path | None:
    """Return the metadata file if `path` is a data set, its data directory or its main_data.hdf5."""
    directories = [path.parent] if path.name == _HDF5_FILE else [path / "data", path]
    for directory in directories:
        has_hdf5_file = (directory / _HDF5_FILE).is_file()
        if (has_hdf5_file or (directory / "0").is_dir()) and (directory / "metadata.json").is_file():
            return directory / "metadata.json"
        if has_hdf5_file:  # before Minari 0.5, the metadata were in this file
            return directory / _HDF5_FILE
    return None


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield each episode of the data set whose metadata are in the file at `path`."""
    directory = path.parent
    require_real_file(directory / _HDF5_FILE)
    if path.suffix == ".json":
        metadata = json.loads(path.read_bytes())
    else:
        with open_hdf5_file(path) as file:
            metadata = dict(file.attrs)
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise InputError(f"{directory} does not state its spaces. Save it again with a current Minari.")
    role_spaces = {role: _parse_space(json.loads(metadata[f"{role}_space"])) for role in _SPACE_ARRAYS}
    parts = dict(part for role, space in role_spaces.items() for part in _list_parts(role, space))
    step_bytes = sum(
        int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in parts.values()
    )
    require_unpacked_size(directory, step_bytes * int(metadata.get("total_steps", 0)), MAX_BYTES)
    shared: dict[str, Any] = {"spaces": role_spaces, "jpeg": set(), "has_reset_options": False}
    data_format = metadata.get("data_format", "hdf5")
    episodes = _read_hdf5(directory) if data_format == "hdf5" else _read_arrow(directory, data_format)
    for episode_id, arrays, episode_metadata in episodes:
        for name, leaf in parts.items():
            stored = arrays[name]
            if _is_image_space(leaf) and _is_encoded(stored, leaf):
                shared["jpeg"].add(name)
                stored = jpeg.decode_frames(stored)
            arrays[name] = np.asarray(stored, leaf.dtype).reshape(len(stored), *(leaf.shape or ()))
        seed = str(episode_metadata.get("seed"))
        arrays["seed"] = np.array(int(seed) if seed.isdigit() else None, object)
        shared["has_reset_options"] |= any(key.startswith("options") for key in episode_metadata)
        batch = create_batch(arrays, f"{directory}, episode {episode_id}, step", episode_id)
        yield batch._replace(library=LIBRARY, metadata=shared)


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a Minari data set, and otherwise None."""
    if table.library != LIBRARY:
        return None
    role_spaces = table.metadata["spaces"]
    roles = {role: [name for name, _ in _list_parts(role, space)] for role, space in role_spaces.items()}
    roles |= {role: [name] for name, role in _STEP_ARRAYS.items()}
    roles |= {"episode": [RECORD_COLUMN], "seed": ["seed"]}
    schema = Schema(LIBRARY, roles, dict(role_spaces))
    start = 0
    for name, leaf in _list_parts("observation", role_spaces["observation"]):
        if name in table.metadata["jpeg"]:
            schema.origin.setdefault("jpeg_images", []).append([start, list(leaf.shape or ())])
        start += int(np.prod(leaf.shape or ()))
    if table.metadata["jpeg"]:
        names = format_names(sorted(table.metadata["jpeg"]))
        table.assumptions.append(f"Stored as JPEG, so the pixels are approximate: {names}.")
    if table.metadata["has_reset_options"]:
        table.notes.append("Some episodes were reset with options, which a replay does not pass.")
    return schema


def _read_hdf5(directory: Path) -> Iterator[_StoredEpisode]:
    path = directory / _HDF5_FILE
    with open_hdf5_file(path) as file:
        require_self_contained(file, path)
        require_total_size(path, [file])
        for name in sorted(file, key=get_natural_key):
            arrays = {key.replace("._index_", "."): array for key, array in read_group(file[name]).items()}
            yield int(name.removeprefix("episode_")), arrays, dict(file[name].attrs)


def _read_arrow(directory: Path, data_format: str) -> Iterator[_StoredEpisode]:
    from pyarrow import dataset

    for episode_id in sorted(int(path.name) for path in directory.iterdir() if path.name.isdigit()):
        episode_directory = directory / str(episode_id)
        files = sorted(episode_directory.glob("part-*"), key=get_natural_key)
        for file in files:
            require_real_file(file)
        rows: pa.Table = dataset.dataset(files, format=data_format).to_table(use_threads=False)
        # Every column has T + 1 rows, and those that belong to a step are padded.
        arrays = {
            name: column if name.startswith(("observations", "infos")) else column[:-1]
            for name, column in convert_table(rows).items()
        }
        yield episode_id, arrays, json.loads((episode_directory / "metadata.json").read_bytes())


def _list_parts(role: str, space: spaces.Space) -> list[tuple[str, spaces.Space]]:
    """Return the column name and the space of each numeric part, in the order of the stored space."""
    return [
        (".".join(map(str, (_SPACE_ARRAYS[role], *keys))), leaf) for keys, leaf in list_numeric_leaves(space)
    ]


def _parse_space(fields: Mapping[str, Any]) -> spaces.Space:
    match fields["type"]:
        case "Box":
            dtype = np.dtype(fields["dtype"])
            low, high = np.array(fields["low"], dtype), np.array(fields["high"], dtype)
            return spaces.Box(low, high, tuple(fields["shape"]), dtype.type)
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"], start=fields.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(fields["n"])
        case "Dict":  # Gymnasium would sort the keys of a plain dict
            return spaces.Dict(
                OrderedDict((key, _parse_space(child)) for key, child in fields["subspaces"].items())
            )
        case "Tuple":
            return spaces.Tuple(map(_parse_space, fields["subspaces"]))
        case "Text":
            return spaces.Text(fields["max_length"])
    raise InputError(f"The Minari data set has a space of type {fields['type']}, which whyrl does not read.")


def _is_image_space(space: spaces.Space) -> bool:
    shape = space.shape or ()
    return space.dtype == np.uint8 and len(shape) in (2, 3) and min(shape[:2]) >= _MIN_JPEG_SIDE


def _is_encoded(stored: np.ndarray, space: spaces.Space) -> bool:
    """Return whether `stored` has a byte string for each frame. Older data sets do not state the encoding."""
    return stored.dtype == object or stored[0].size != np.prod(space.shape or ())
