"""A directory that Hugging Face's `Dataset.save_to_disk` wrote, as imitation does."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from whyrl.io.files import require_unpacked_size
from whyrl.io.readers.formats import require_real_file
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import read_arrow_rows
from whyrl.io.readers.table import MAX_BYTES, Batch


def find_metadata_file(path: Path) -> Path | None:
    """Return state.json if `path` is a saved data set."""
    is_data_set = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return path / "state.json" if is_data_set else None


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the rows of the Arrow streams that `path`, the directory's state.json, lists."""
    files = [
        path.parent / Path(entry["filename"]).name for entry in json.loads(path.read_bytes())["_data_files"]
    ]
    require_unpacked_size(path.parent, sum(file.stat().st_size for file in files), MAX_BYTES)
    first_number = 1
    for file in files:
        require_real_file(file)
        with pa.ipc.open_stream(file) as stream:
            for rows in stream:
                yield from read_arrow_rows(rows, f"{path.parent}, row", first_number)
                first_number += len(rows)
