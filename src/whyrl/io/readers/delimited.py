"""CSV and TSV step tables, as people and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from whyrl.core.errors import InputError
from whyrl.io.readers.cells import convert_table
from whyrl.io.readers.decimals import has_separated_numbers, infer_decimal_mark, normalize_numbers
from whyrl.io.readers.names import get_column_role
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.table import Batch

_HEADER_SEARCH_BYTES = 2**18
_HEADER_SEARCH_ROWS = 30
_BLOCK_BYTES = 2**21
_SUMMARY_LABEL = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean):?")


class _Header(NamedTuple):
    separator: str
    names: list[str]
    line_count: int  # down to and including the names


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the rows of the CSV or TSV file at `path`."""
    header = _find_header(path)
    location = f"{path}, row"
    mark = options.decimal
    for text, row_numbers in _read_text(path, header):
        _reject_summary_row(text, row_numbers, location)
        if mark is None and has_separated_numbers(text):
            mark = infer_decimal_mark(_read_text(path, header), location)
        assumptions = [f"The decimal mark is a {mark}."] if mark else []
        if mark:
            text = normalize_numbers(text, mark)
        yield Batch(convert_table(text), location, row_numbers, assumptions=assumptions)


def _reject_summary_row(text: pa.Table, row_numbers: np.ndarray, location: str) -> None:
    """Raise InputError if the last row of `text` is a spreadsheet's totals, which would pass for a step."""
    if len(text) < 2:
        return
    first_column = text.column(0)
    label = first_column[-1].as_py()
    if _SUMMARY_LABEL.fullmatch(label) and pc.index(first_column, label).as_py() == len(text) - 1:
        raise InputError(
            f"{location} {row_numbers[-1]} starts with {label!r}, so it is a summary. Remove it."
        )


def _read_text(path: Path, header: _Header) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield blocks of the rows that are not blank, as strings, with their row numbers."""
    ragged_rows: list[Any] = []

    def handle_ragged_row(row: Any) -> str:
        if not row.text.strip(f" \t\r\n\x1a{header.separator}") or row.text.startswith("#"):
            return "skip"
        ragged_rows.append(row)
        return "error"

    keys = [str(index) for index in range(len(header.names))]
    first_number = header.line_count + 1
    try:
        for block in arrow_csv.open_csv(
            path,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header.line_count, column_names=keys
            ),
            arrow_csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_ragged_row,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ):
            named = zip(header.names, block.columns, strict=True)
            text = pa.table({name: pc.utf8_trim_whitespace(column) for name, column in named if name})
            is_filled = np.any([pc.binary_length(column).to_numpy() for column in text.columns], axis=0)
            # Files that were concatenated repeat the header.
            is_filled &= ~np.all([pc.equal(text[name], name) for name in text.column_names[:2]], axis=0)
            yield (
                text if is_filled.all() else text.filter(is_filled),
                first_number + np.flatnonzero(is_filled),
            )
            first_number += len(block)
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
        if not ragged_rows:
            raise
        raise InputError(
            f"{path}, row {ragged_rows[0].number} has {ragged_rows[0].actual_columns} cells, and the header "
            f"has {len(keys)}. If the file was cut short, save it again; otherwise fix that row."
        ) from error


def _find_header(path: Path) -> _Header:
    """Return the row, under any separator, that has the most recognised column names."""
    with pa.input_stream(path) as stream:
        start = stream.read(_HEADER_SEARCH_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as CSV UTF-8.") from error
    candidates = []
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        for row in islice(rows, _HEADER_SEARCH_ROWS):
            names = [cell.strip() for cell in row]
            word_count = sum(bool(re.match(r"[^\W\d]", name)) for name in names)
            if word_count > 1 and 2 * word_count >= sum(map(bool, names)):
                score = (sum(bool(get_column_role(name)) for name in names), word_count, -rows.line_num)
                candidates.append((score, _Header(separator, names, rows.line_num)))
    if not candidates:
        problem = "has no header row that names its columns" if text.strip() else "is empty"
        raise InputError(f"{path} {problem}. It needs names such as episode,obs_0,obs_1,action,reward.")
    _, header = max(candidates)
    names = [name for name in header.names if name]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{path} has two columns named {repeated}. Rename one.")
    return header
