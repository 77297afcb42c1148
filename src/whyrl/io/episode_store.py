"""whyrl's episode file: Parquet, with a row for each episode and the header in the schema's metadata."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from whyrl.core.episode import Episode, Episodes, Origin
from whyrl.core.errors import InputError, require_choice
from whyrl.core.redaction import redact_argument
from whyrl.core.spaces import SpaceSpec
from whyrl.io import minari_export
from whyrl.io.files import EPISODES_FILE, Format, wrap_read_errors, write_atomically
from whyrl.io.memmap import move_images_to_disk

FORMAT = Format("whyrl-episodes", 1)
_ROW_GROUP_BYTES = 2**24  # of observations
_SCALAR_FIELDS = ("id", "seed", "terminated", "truncated")
_ARRAY_FIELDS = ("observations", "actions", "rewards", "masks")


def write_episodes(episodes: Episodes, path: str | os.PathLike[str], format: str = "whyrl") -> None:
    """Save episodes, so that `read_episodes` can load them.

    Args:
        episodes: At least one episode.
        path: For "whyrl", a file, or a directory in which to write episodes.parquet. An existing file is
            replaced only if it is a whyrl episode file. For "minari", a new or empty directory.
        format: "whyrl", or "minari" for a Minari data set, which needs the `minari` extra.

    Raises:
        InputError: If `episodes` is empty, or if `path` holds other data or cannot be written.
    """
    path = require_replaceable(path, format)
    if not episodes:
        raise InputError("`episodes` is empty, so there are no episodes to save. Record at least one.")
    if format == "minari":
        minari_export.write_minari(episodes, path)
    else:
        _write_episode_file(episodes, path)


def is_episode_file(path: Path) -> bool:
    """Return whether the Parquet file at `path` has whyrl's header."""
    with wrap_read_errors(path, "an episode file"):
        return bool(_read_header(path))


def read_episode_file(path: Path) -> Episodes:
    """Return the episodes that `write_episodes` saved in the file at `path`."""
    with wrap_read_errors(path, "an episode file"):
        header = _read_header(path)
        FORMAT.check(header, path)
        observation = SpaceSpec.from_json(header["observation"])
        action = SpaceSpec.from_json(header["action"])
        file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
        items = []
        for table in map(file.read_row_group, range(file.num_row_groups)):
            for row in range(len(table)):
                cells = {name: table[name][row] for name in table.column_names}
                items.append(move_images_to_disk(_decode_episode(cells, observation, action)))
        origin = _redact_origin(header["origin"])
        return Episodes(tuple(items), observation, action, header["failure"], origin)


def require_replaceable(path: str | os.PathLike[str], format: str) -> Path:
    """Return the path that `write_episodes` would write to, given the same `path` and `format`.

    Raises:
        InputError: If that would overwrite anything but a whyrl episode file.
    """
    require_choice("format", format, ("whyrl", "minari"))
    path = Path(path)
    if format == "minari":
        minari_export.require_empty_directory(path)
        return path
    if path.is_dir():
        path = path / EPISODES_FILE
    if not path.exists():
        return path
    try:
        FORMAT.check(_read_header(path), path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} already exists and is not a whyrl episode file, so it was left alone. "
            "Choose another output path."
        ) from error
    return path


def _write_episode_file(episodes: Episodes, path: Path) -> None:
    header = FORMAT.build_header(
        observation=episodes.observation.to_json(),
        action=episodes.action.to_json(),
        failure=episodes.failure,
        origin=dict(episodes.origin),
    )
    columns = {name: [getattr(episode, name) for episode in episodes] for name in _SCALAR_FIELDS}
    scalars = pa.table(columns | {"seed": pa.array(columns["seed"], pa.uint64())})
    # One row group is encoded at a time, so that images are never all in memory.
    group_indices = np.cumsum([episode.observations.nbytes for episode in episodes]) // _ROW_GROUP_BYTES
    row_groups = np.split(np.arange(len(episodes)), np.flatnonzero(np.diff(group_indices)) + 1)
    tables = (
        _encode_episodes([episodes[row] for row in rows], scalars.take(rows), header) for rows in row_groups
    )
    first_table = next(tables)
    schema = first_table.schema
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, schema, **options) as writer,
    ):
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table.cast(schema))


def _encode_episodes(episodes: Sequence[Episode], scalars: pa.Table, header: dict[str, Any]) -> pa.Table:
    """Return `scalars` with columns for the info and the flattened arrays of `episodes`."""
    table = scalars.append_column("info", pa.array([json.dumps(dict(episode.info)) for episode in episodes]))
    for name in _ARRAY_FIELDS:
        if getattr(episodes[0], name) is not None:
            arrays = [getattr(episode, name) for episode in episodes]
            table = table.append_column(name, _create_list_column(arrays))
    return table.replace_schema_metadata({"whyrl": json.dumps(header)})


def _create_list_column(arrays: Sequence[np.ndarray]) -> pa.Array:
    offsets = np.cumsum([0, *(array.size for array in arrays)])
    return pa.LargeListArray.from_arrays(offsets, np.concatenate([array.ravel() for array in arrays]))


def _read_header(path: Path) -> dict[str, Any]:
    return json.loads((pq.read_schema(path).metadata or {}).get(b"whyrl", "{}"))


def _decode_episode(cells: dict[str, pa.Scalar], observation: SpaceSpec, action: SpaceSpec) -> Episode:
    rewards = _decode_array(cells["rewards"], -1)
    step_count = len(rewards)
    return Episode(
        observations=_decode_array(cells["observations"], step_count + 1, *observation.shape),
        actions=_decode_array(cells["actions"], step_count, *action.shape),
        rewards=rewards,
        masks=_decode_array(cells["masks"], step_count, -1) if "masks" in cells else None,
        info=json.loads(cells["info"].as_py()),
        **{name: cells[name].as_py() for name in _SCALAR_FIELDS},
    )


def _decode_array(cell: pa.Scalar, *shape: int) -> np.ndarray:
    return cell.values.to_numpy(zero_copy_only=False).reshape(shape)


def _redact_origin(origin: Origin) -> Origin:
    """Return `origin` without credentials. Version 0.1.0 stored them, and they must not reach new reports."""
    arguments = {name: redact_argument(name, text) for name, text in origin.get("env_args", {}).items()}
    return origin | {"env_args": arguments} if arguments else origin
