"""Parses a log's time column."""

import re
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import normalize_name
from whyrl.io.readers.table import StepTable

_UNIT_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
# A Unix time between 1973 and 5138 identifies its unit by its magnitude.
_UNIX_TIME_MINIMUMS = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}


class Timestamps(NamedTuple):
    name: str
    microseconds: np.ndarray  # float64, which is exact until the year 2255
    is_absolute: bool  # a column of small numbers named "time" could also be a duration or a countdown
    unit: str | None  # of a numeric column


def read_timestamps(table: StepTable, name: str) -> Timestamps:
    """Parse the column `name`. Raise InputError for a cell that is not a time, or an ambiguous date."""
    column = table.columns[name]
    if column.ndim != 1 or len(column) != table.row_count:
        raise InputError(f"In {table.name}, {name} does not have one time for each step.")
    unit = None
    if column.dtype.kind in "iuf":
        smallest = np.fmin.reduce(column)
        unix_unit = next((unit for unit, minimum in _UNIX_TIME_MINIMUMS.items() if smallest >= minimum), None)
        suffix = normalize_name(name).rpartition("_")[2]
        unit = suffix if suffix in _UNIT_MICROSECONDS else unix_unit or "s"
        microseconds = np.round(column.astype(float) * _UNIT_MICROSECONDS[unit])
        is_absolute = unix_unit is not None or "stamp" in name.lower()
    else:
        microseconds = _convert_datetimes(column) if column.dtype.kind == "M" else _parse_dates(table, name)
        is_absolute = True
    if np.isnan(microseconds).any():
        row = np.isnan(microseconds).argmax()
        raise InputError(
            f"{table.locate_row(row)}: {name} is {str(column[row])[:40]!r}, which is not a time in the "
            "format of the first row. Save it in ISO 8601, as in 2024-01-31 18:30:00."
        )
    return Timestamps(name, microseconds, is_absolute, unit)


def is_date_column(column: np.ndarray) -> bool:
    """Return whether `column` holds datetimes, or text that starts as a date or a time of day does."""
    return column.dtype.kind == "M" or bool(re.match(r"\d+([-/.])\d+\1\d+|\d+:\d\d", str(column[0])))


def _convert_datetimes(values: np.ndarray) -> np.ndarray:
    return (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "us")


def _parse_dates(table: StepTable, name: str) -> np.ndarray:
    import pandas as pd

    text = table.columns[name].astype(str)

    def parse_text(**settings: object) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about format inference
            times = pd.to_datetime(text, utc=True, errors="coerce", **settings)
        return _convert_datetimes(times.tz_localize(None).to_numpy())

    with suppress(ValueError):
        if not np.isnan((iso := parse_text(format="ISO8601"))[0]):
            return iso
    month_first = parse_text(dayfirst=False)
    day_first = parse_text(dayfirst=True)
    if np.isnan(month_first).any() or np.isnan(day_first).any():
        return min(month_first, day_first, key=lambda times: np.isnan(times).sum())
    # Within one day, both readings give the same order and the same periods.
    if len(differing := np.flatnonzero(np.diff(month_first) != np.diff(day_first))):
        row = differing[0] + 1
        raise InputError(
            f"{table.locate_row(row)}: {name} is {str(text[row])!r}, where the day or the month could be "
            "first. Save it in ISO 8601, as in 2024-01-31 18:30:00."
        )
    return month_first
