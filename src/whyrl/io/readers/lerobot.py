"""LeRobot's data sets, versions 2 and 3, as its datasets package and lerobot_eval.py write them.

Both versions have meta/info.json, and frames in data/**/*.parquet. `episode_index` alone delimits episodes.
The columns under `next.` describe the result of the row's action.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size, wrap_read_errors
from whyrl.io.readers.cells import convert_table
from whyrl.io.readers.formats import require_real_file
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.parquet import read_rows
from whyrl.io.readers.roles import match_pattern
from whyrl.io.readers.table import MAX_BYTES, Batch, Schema, StepTable, format_names, get_natural_key
from whyrl.io.readers.values import is_mostly_numeric

LIBRARY = "LeRobot"


def find_metadata_file(path: Path) -> Path | None:
    """Return meta/info.json if `path` is a data set or its data directory."""
    root = path.absolute().parent if path.name == "data" and path.is_dir() else path
    metadata_file = root / "meta/info.json"
    return metadata_file if metadata_file.is_file() else None


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the frames of the data set whose meta/info.json is at `path`."""
    root = path.parent.parent
    info = json.loads(path.read_bytes())
    if not re.match(r"v?[23]\b", version := str(info.get("codebase_version"))):
        raise InputError(f"{path} has codebase_version {version}, and whyrl reads LeRobot's v2 and v3.")
    files = sorted((root / "data").rglob("*.parquet"), key=get_natural_key)
    if not files:
        raise InputError(f"{root} has no data/**/*.parquet files. Download the data set's data directory.")
    features = info.get("features", {})
    cameras = [name for name, feature in features.items() if feature["dtype"] in ("image", "video")]
    decoded = _select_images(features, cameras, options)
    info["skipped"] = [name for name in cameras if name not in decoded]
    frame_bytes = sum(int(np.prod(features[name]["shape"])) for name in decoded)
    for file in files:
        require_real_file(file)
        with wrap_read_errors(file, "a LeRobot data file"):
            require_unpacked_size(file, frame_bytes * pq.read_metadata(file).num_rows, MAX_BYTES)
            names = [name for name in pq.read_schema(file).names if name not in info["skipped"]]
            first_number = 1
            for rows in read_rows(file, names):
                columns = convert_table(rows.drop_columns(decoded))
                for name in decoded:
                    frames = rows[name].field("bytes").to_pylist()
                    columns[name] = np.stack([np.asarray(Image.open(io.BytesIO(frame))) for frame in frames])
                numbers = range(first_number, first_number + len(rows))
                yield Batch(columns, f"{file}, row", numbers, library=LIBRARY, metadata=info)
                first_number = numbers.stop


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a LeRobot data set, and otherwise None."""
    columns = table.columns
    has_dotted_names = any(name.startswith(("observation.", "next.")) for name in columns)
    if table.library != LIBRARY and not (
        {"episode_index", "frame_index"} <= columns.keys() and has_dotted_names
    ):
        return None
    parts = table.select_names("observation")
    observation = [name for name in parts if is_mostly_numeric(columns[name])]
    roles = {
        "episode": ["episode_index"],
        "step": ["frame_index"],
        # Data sets converted from other formats keep the names "state" and "actions".
        "observation": observation or table.select_names("state"),
        "action": ["action"] if "action" in columns else table.select_names("action", "actions"),
        "reward": table.select_names("next.reward") or table.select_names("reward"),
        "seed": table.select_names("seed"),
    }
    has_observation = roles["observation"] or "observation" in options.columns
    if not has_observation and table.metadata.get("skipped"):
        raise InputError(
            f"{table.name} has no observation but the cameras {format_names(table.metadata['skipped'])}, and "
            f"videos are not decoded. Name an image column with {format_column_option('observation')}."
        )
    if omitted := [*table.metadata.get("skipped", ()), *(name for name in parts if name not in observation)]:
        table.notes.append(
            f"The observation leaves out {format_names(omitted)}. Videos are not decoded; to use an image "
            "column, name the data set's directory and add --column observation=NAME."
        )
    if not {"episode_index", "frame_index"} <= columns.keys():
        raise InputError(
            f"{table.name} lacks episode_index or frame_index, which every LeRobot data set has."
        )
    order = np.lexsort((columns["frame_index"], columns["episode_index"]))
    last_indices = np.flatnonzero(np.append(np.diff(columns["episode_index"][order]) != 0, True))
    expected_count = table.metadata.get("total_episodes", len(last_indices))
    if expected_count != len(last_indices):
        table.notes.append(
            f"meta/info.json lists {expected_count:,} episodes, and data/ has {len(last_indices):,}."
        )
    is_padded = _has_padded_last_frames(table, roles["action"], order, last_indices)
    # A flag may stay set for several frames, and lerobot_eval.py counts success at any frame.
    for role in ("done", "truncated", "success"):
        if f"next.{role}" in columns:
            is_set = columns.pop(f"next.{role}").reshape(-1)[order] > 0
            reduced = np.zeros(table.row_count, bool)
            reduced[order[last_indices]] = np.logical_or.reduceat(is_set, np.append(0, last_indices[:-1] + 1))
            columns[f"@{role}"] = reduced
            roles[role] = [f"@{role}"]
    if "success" in roles:
        table.assumptions.append("An episode fails unless next.success is true in one of its frames.")
    if is_padded:
        # The padding also copies frame_index, which would be refused as a repeated step.
        frame_indices = columns["frame_index"].copy()
        frame_indices[order[last_indices]] = frame_indices[order[last_indices - 1]] + 1
        columns["frame_index"] = frame_indices
        table.assumptions.append(
            "Each episode's last frame copies the action before it, so it is not a step."
        )
    return Schema(
        LIBRARY,
        roles,
        entry_names=_get_entry_names(table, [*roles["observation"], *roles["action"]]),
        continuous_actions=any(columns[name].dtype.kind == "f" for name in roles["action"]),
        last_row_is_final=is_padded,
    )


def _select_images(features: Mapping[str, Any], cameras: list[str], options: ReadOptions) -> list[str]:
    """Return the image columns to decode: those that `options` names, or the only observation there is."""
    images = [name for name in cameras if features[name]["dtype"] == "image"]
    if "observation" in options.columns:
        patterns = options.columns["observation"].split(",")
        return [name for name in images if any(match_pattern([name], pattern) for pattern in patterns)]
    has_state = any(name.startswith(("observation", "state")) and name not in cameras for name in features)
    return images if len(images) == 1 and not has_state else []


def _has_padded_last_frames(
    table: StepTable, action: list[str], order: np.ndarray, last_indices: np.ndarray
) -> bool:
    """Return whether every episode ends as lerobot_eval.py pads it, to hold the final observation."""
    if "next.done" not in table.columns or (np.diff(last_indices, prepend=-1) < 2).any():
        return False
    last_rows = order[last_indices]
    previous_rows = order[last_indices - 1]
    copied = [table.columns[name] for name in (*action, *table.select_names("next"))]
    is_copied = all(np.array_equal(column[last_rows], column[previous_rows]) for column in copied)
    return is_copied and bool(table.columns["next.done"][previous_rows].all())


def _get_entry_names(table: StepTable, column_names: list[str]) -> dict[str, list[str]]:
    """Return the names in meta/info.json, as identifiers, for each column whose entries all have one."""
    entry_names = {}
    for column in column_names:
        names = table.metadata.get("features", {}).get(column, {}).get("names")
        if isinstance(names, dict) and len(names) == 1:  # as in {"motors": [...]}
            [names] = names.values()
        if isinstance(names, list) and len(names) == table.columns[column][0].size:
            stem = column.removeprefix("observation.")
            entry_names[column] = [re.sub(r"\W+", "_", f"{stem}_{name}") for name in names]
    return entry_names
