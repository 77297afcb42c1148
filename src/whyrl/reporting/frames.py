"""A result's JSON fields as JSON text, data frames and CSV."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from whyrl.core.errors import require_choice

if TYPE_CHECKING:
    from pandas import DataFrame

#: A result's main table is the first of these that it has.
_MAIN_TABLES = ("findings", "methods", "surrogates", "episodes")
_PER_STEP_FIELDS = ("importance", "risk", "confused_with")
_SERIES_FIELDS = (*_PER_STEP_FIELDS, "failure_probability")
_FORMULA_PREFIXES = tuple("=+-@\t\r\n＝＋－＠")  # noqa: RUF001 (spreadsheets read the full-width forms too)


def iterate_json_chunks(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yield `fields` as one JSON object, in chunks of at most one list item, to bound the memory used."""
    yield "{"
    for field_index, (name, value) in enumerate(fields.items()):
        if field_index > 0:
            yield ", "
        yield f"{json.dumps(name)}: "
        if not isinstance(value, list):
            yield json.dumps(value)
            continue
        yield "["
        for item_index, item in enumerate(value):
            if item_index > 0:
                yield ", "
            yield json.dumps(item)
        yield "]"
    yield "}"


def write_json(fields: Mapping[str, Any], path: Path) -> None:
    """Write `fields` to `path` as one JSON object."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(iterate_json_chunks(fields))


def build_data_frame(fields: Mapping[str, Any], table: str | None) -> DataFrame:
    """Return a list of objects in `fields` as a data frame.

    Args:
        fields: A result's JSON fields.
        table: The key of the list, "steps" for the steps of a study, or None for the main list.
    """
    import pandas as pd

    table_names = [
        name
        for name, rows in fields.items()
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
    ]
    if fields["command"] == "explain":
        table_names.append("steps")
    table = table or next(name for name in _MAIN_TABLES if name in table_names)
    require_choice("table", table, table_names)
    if table == "steps":
        return _build_step_frame(fields["episodes"])
    rows = [{key: row[key] for key in row if key not in _SERIES_FIELDS} for row in fields[table]]
    return pd.json_normalize(rows)


def write_csv(frame: DataFrame, path: Path) -> None:
    """Write `frame` to `path`, with all text quoted and an apostrophe before text that starts a formula."""
    escaped = frame.astype(object).map(_escape_formula).rename(columns=_escape_formula)
    text = escaped.to_csv(quoting=csv.QUOTE_NONNUMERIC)
    # The unquoted name of the index column identifies the file as whyrl's.
    remainder = text.removeprefix('""') if len(frame.columns) else ",\n"
    path.write_text(f"whyrl_row{remainder}", encoding="utf-8", newline="")


def _build_step_frame(episodes: Sequence[Mapping[str, Any]]) -> DataFrame:
    import pandas as pd

    frames = []
    for episode in episodes:
        columns = {"id": episode["id"], "step": np.arange(episode["length"])}
        frames.append(pd.DataFrame(columns | {key: episode[key] for key in _PER_STEP_FIELDS}))
    return pd.concat(frames, ignore_index=True)


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
