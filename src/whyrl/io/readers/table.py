"""A log as named columns, and the schema that gives each column its role."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Origin
from whyrl.core.errors import InputError

MAX_STEPS = 50_000_000
MAX_BYTES = 4 * 2**30  # unpacked
MAX_EXACT_INTEGER = 2**53  # in float64

# Columns that the readers add. They are never part of an episode's info.
FILE_COLUMN = "@file"  # the index of the row's file, in a directory of shards
RECORD_COLUMN = "@record"  # the index of the row's dict, line or group, where each holds many steps
STREAM_COLUMN = "@stream"  # the index of the row's environment, in arrays with an environment axis


class Batch(NamedTuple):
    """Consecutive rows. A column holds numbers (NaN for an empty cell), datetimes or objects."""

    columns: dict[str, np.ndarray]  # each of shape (rows, ...)
    location: str  # the prefix of a row number in messages, such as "steps.csv, row"
    row_numbers: Sequence[int] | np.ndarray
    record_id: int | str | None = None  # set if the rows are one dict, line or group of many
    library: str | None = None  # the name of the library that wrote the file, if the file identifies it
    metadata: Mapping[str, Any] | None = None  # for that library's `build_schema`
    assumptions: Sequence[str] = ()  # printed by `whyrl check`


@dataclass
class Schema:
    """What the columns mean. `library` is None where that was inferred from a plain table's names."""

    library: str | None
    roles: dict[str, list[str]]  # column names by role; `names.ROLES` lists the roles
    role_spaces: dict[str, spaces.Space] = field(default_factory=dict)  # where the format stores them
    entry_names: dict[str, list[str]] = field(default_factory=dict)  # of vector columns, by column name
    continuous_actions: bool = False  # even if every value is an integer
    last_row_is_final: bool = False  # each episode's last row has an observation and no valid action
    accepts_split: bool = False  # a library's format that may leave time limits unmarked
    origin: Origin = field(default_factory=Origin)  # added to `Episodes.origin`


@dataclass
class StepTable:
    """All the batches of a log, with what was assumed while reading them."""

    name: str
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    row_count: int = 0
    record_ids: list[int | str] = field(default_factory=list)
    library: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)  # printed by `whyrl check`
    notes: list[str] = field(default_factory=list)  # printed with every result
    _locations: list[tuple[str, Sequence[int] | np.ndarray]] = field(default_factory=list)
    _source_rows: np.ndarray | None = None

    @classmethod
    def from_files(cls, name: str, files: Sequence[Iterable[Batch]]) -> Self:
        """Concatenate the batches of each of `files`. `name` is the log's name in messages."""
        table = cls(name)
        chunks: dict[str, list[np.ndarray]] = {}
        byte_count = 0
        for file_index, batches in enumerate(files):
            for batch in batches:
                table._append_batch(batch, chunks, file_index if len(files) > 1 else None)
                byte_count += sum(column.nbytes for column in batch.columns.values())
                if table.row_count > MAX_STEPS or byte_count > MAX_BYTES:
                    raise InputError(
                        f"{name} is past the limit of {MAX_STEPS:,} steps or 4 GiB unpacked. Split it."
                    )
        if not table.row_count:
            raise InputError(f"{name} has no steps. Give a log with a row for each step.")
        for column_name in list(chunks):
            table.columns[column_name] = _concatenate_chunks(chunks.pop(column_name))
        return table

    def locate_row(self, row: int | np.integer) -> str:
        """Return the file and the line, row or index that `row` came from."""
        row = int(row if self._source_rows is None else self._source_rows[row])
        for location, row_numbers in self._locations:
            if row < len(row_numbers):
                return f"{location} {row_numbers[row]}"
            row -= len(row_numbers)
        return self.name

    def replace_rows(self, columns: dict[str, np.ndarray], source_rows: np.ndarray) -> None:
        """Replace all columns. `source_rows` has, for each new row, the current row that it comes from."""
        self.columns = columns
        self.row_count = len(source_rows)
        self._source_rows = source_rows if self._source_rows is None else self._source_rows[source_rows]

    def select_names(self, *names: str) -> list[str]:
        """Return the columns that are one of `names`, or are nested in one."""
        prefixes = tuple(f"{name}." for name in names)
        return [name for name in self.columns if name in names or name.startswith(prefixes)]

    def _append_batch(
        self, batch: Batch, chunks: dict[str, list[np.ndarray]], file_index: int | None
    ) -> None:
        row_count = len(batch.row_numbers)
        if not row_count:
            return
        if self._locations and batch.library != self.library:
            raise InputError(f"{self.name} holds logs in different formats. Read each format separately.")
        self.library = batch.library
        self.metadata = batch.metadata or self.metadata
        self.assumptions += [text for text in batch.assumptions if text not in self.assumptions]
        columns = dict(batch.columns)
        if file_index is not None:
            columns[FILE_COLUMN] = np.full(row_count, file_index, np.int32)
        if batch.record_id is not None:
            columns[RECORD_COLUMN] = np.full(row_count, len(self.record_ids), np.int32)
            self.record_ids.append(batch.record_id)
        for name in columns:
            if name not in chunks:
                chunks[name] = [create_empty_column(self.row_count)] if self.row_count else []
        for name, column_chunks in chunks.items():
            column_chunks.append(columns[name] if name in columns else create_empty_column(row_count))
        self._locations.append((batch.location, batch.row_numbers))
        self.row_count += row_count


def create_empty_column(row_count: int) -> np.ndarray:
    """Return a column of `row_count` empty cells, which are NaN."""
    return np.full(row_count, np.nan, np.float32)


def create_object_array(cells: Sequence[Any]) -> np.ndarray:
    """Return a 1-D array of `cells`, even if they are sequences of equal length."""
    return np.fromiter(cells, object, len(cells))


def has_inexact_integers(values: np.ndarray) -> bool:
    """Return whether `values` has integers that float64 would round."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8 or not values.size:
        return False
    return int(values.max()) > MAX_EXACT_INTEGER or int(values.min()) < -MAX_EXACT_INTEGER


def get_natural_key(name: object) -> str:
    """Return a sort key under which shard_10 follows shard_9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def format_names(names: Sequence[str], limit: int = 12) -> str:
    """Join `names` for a message, abbreviating past `limit`."""
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[: limit - 2])} and {len(names) - limit + 2} more"


def _concatenate_chunks(chunks: list[np.ndarray]) -> np.ndarray:
    if len(chunks) == 1:
        return chunks[0]
    shapes = {chunk.shape[1:] for chunk in chunks}
    if len(shapes) == 2 and () in shapes:
        # A chunk of only empty cells has no cell shape of its own.
        shape = max(shapes)
        chunks = [
            np.full((len(chunk), *shape), np.nan, np.float32)
            if chunk.ndim == 1 and chunk.dtype.kind == "f" and np.isnan(chunk).all()
            else chunk
            for chunk in chunks
        ]
        shapes = {chunk.shape[1:] for chunk in chunks}
    kinds = {chunk.dtype.kind for chunk in chunks}
    if len(shapes) > 1:  # an error only if the column is used
        return np.concatenate([create_object_array(list(chunk)) for chunk in chunks])
    if len(kinds) > 1 and ("M" in kinds or any(map(has_inexact_integers, chunks))):
        chunks = [
            (chunk.astype(str) if chunk.dtype.kind == "M" else chunk).astype(object) for chunk in chunks
        ]
    return np.concatenate(chunks)
