"""JSON and JSON Lines, with a step, an episode or a batch of steps in each object."""

import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from whyrl.core.errors import InputError
from whyrl.io.readers import rllib
from whyrl.io.readers.cells import convert_rows
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch, has_many_steps
from whyrl.io.readers.table import Batch

_BATCH_ROWS = 20_000


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the steps in the JSON or JSON Lines file at `path`."""
    rows: dict[int, Any] = {}  # by line number
    has_step_rows = False
    for number, record in _read_objects(path):
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number} is not a JSON object. Each line needs names and values.")
        if rllib.is_sample_batch(record):
            yield rllib.read_sample_batch(record, f"{path}, line {number}")
        elif not has_step_rows and has_many_steps(record):
            yield create_batch(record, f"{path}, line {number}, step", number)
        else:
            has_step_rows = True
            rows[number] = record
        if len(rows) == _BATCH_ROWS:
            yield _create_row_batch(path, rows)
            rows = {}
    if rows:
        yield _create_row_batch(path, rows)


def _read_objects(path: Path) -> Iterator[tuple[int, Any]]:
    with io.TextIOWrapper(pa.input_stream(path, buffer_size=2**20), "utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        number = 0
        try:
            for number, line in lines:
                if line.lstrip().startswith("[") or line.strip() == "{":  # the file is one JSON value
                    value = json.loads("".join(chain([line], (rest for _, rest in lines))))
                    yield from enumerate(value if isinstance(value, list) else [value], 1)
                else:
                    yield number, json.loads(line)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        except json.JSONDecodeError as error:
            line_number = number + error.doc.rstrip()[: error.pos].count("\n")
            raise InputError(
                f"{path}, line {line_number} is not valid JSON ({error.msg}). "
                "If it was cut short, save it again."
            ) from error


def _create_row_batch(path: Path, rows: dict[int, Any]) -> Batch:
    return Batch(convert_rows(list(rows.values())), f"{path}, line", np.array(list(rows)))
