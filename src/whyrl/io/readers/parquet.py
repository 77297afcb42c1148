"""Parquet tables, with a step or an episode in each row."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.io.readers import rllib
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import read_arrow_rows
from whyrl.io.readers.table import MAX_BYTES, MAX_STEPS, Batch


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the rows of the Parquet file at `path`."""
    rllib.reject_msgpack_episodes(path, pq.read_schema(path))
    first_number = 1
    for rows in read_rows(path):
        yield from read_arrow_rows(rows, f"{path}, row", first_number)
        first_number += len(rows)


def read_rows(path: Path, names: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the columns in `names`, or all, of the file at `path`, unless they are past the size limits."""
    file = pq.ParquetFile(path, pre_buffer=False)
    if file.metadata.num_rows > MAX_STEPS:
        raise InputError(f"{path} is past the limit of {MAX_STEPS:,} steps. Split it.")
    byte_count = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if names is None or column.path_in_schema.startswith(tuple(names)):
                byte_count += column.total_uncompressed_size
    require_unpacked_size(path, byte_count, MAX_BYTES)
    yield from file.iter_batches(columns=names)
