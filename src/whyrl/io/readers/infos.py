"""Each episode's info: the scalars that the remaining columns hold at its last step."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from whyrl.io.readers.names import get_role, normalize_name
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps
from whyrl.io.readers.table import format_names
from whyrl.io.readers.values import parse_boolean


def read_infos(steps: Steps, segments: Segments, names: list[str]) -> tuple[list[dict[str, Any]], str | None]:
    """Return each episode's info from the columns in `names`, and any default failure rule."""
    table = steps.table
    infos: list[dict[str, Any]] = [{} for _ in range(len(segments))]
    used = []
    for name in names:
        column = table.columns[name]
        if len(column) != table.row_count or column.size != len(column):
            continue
        column = column.reshape(-1)
        row_sets = [segments.get_last_step_rows(), segments.last_rows]
        for rows in row_sets[: 1 if np.array_equal(*row_sets) else 2]:
            cells = column[rows].astype(str) if column.dtype.kind == "M" else column[rows]
            if _update_infos(steps, infos, name, cells.tolist()) and name not in used:
                used.append(name)
    if used:
        table.assumptions.append(f"The last step's info holds {format_names(used, 40)}.")
    if unused := [name for name in names if name not in used]:
        table.assumptions.append(f"Not used: {format_names(unused, 40)}.")
    return infos, _build_success_rule(steps, segments, infos)


def parse_info_text(text: str) -> dict[str, Any] | None:
    """Return the dict that `text` holds as JSON or as a Python repr, or None. Nothing is evaluated."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(text))
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        tree = ast.parse(re.sub(r"\bnp\.(True|False)_", r"\1", text), mode="eval").body
        if isinstance(tree, ast.Dict):
            return {
                str(key.value): _parse_scalar(value)
                for key, value in zip(tree.keys, tree.values, strict=True)
                if isinstance(key, ast.Constant)
            }
    return None


def _parse_scalar(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and node.args:  # np.float32(0.5), array(True)
        node = node.args[0]
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def _update_infos(steps: Steps, infos: list[dict[str, Any]], name: str, cells: list[Any]) -> bool:
    """Add the `cells` of the column `name` to `infos`, and return whether any was a scalar."""
    has_dicts = normalize_name(name) in ("info", "infos")
    key = re.sub(r"(?i)^infos?[\W_]+", "", name)
    is_used = False
    unparsed_count = 0
    for info, cell in zip(infos, cells, strict=True):
        entries: dict[str, Any] | None = {key: cell}
        if has_dicts and isinstance(cell, str):
            entries = parse_info_text(cell)
            unparsed_count += entries is None
        for entry_key, value in (entries or {}).items():
            if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
                info[entry_key] = value
                is_used = True
    if unparsed_count:
        steps.table.notes.append(f"In {unparsed_count:,} episodes, {name} is not a dict, and is not used.")
    return is_used


def _build_success_rule(steps: Steps, segments: Segments, infos: list[dict[str, Any]]) -> str | None:
    """Store success in `infos` as a boolean, and return the failure rule that reads it."""
    table = steps.table
    if "success" in steps.schema.roles:
        if not steps.schema.roles["success"]:
            return None
        name = steps.get_name("success")
        column = table.columns[name].reshape(table.row_count, -1)[:, 0]
        rows = _find_last_filled_rows(column, segments)
        cells = [cell if row >= 0 else None for row, cell in zip(rows, column[rows].tolist(), strict=True)]
        source_key = re.sub(r"(?i)^infos?[\W_]+", "", name)
    else:
        keys = dict.fromkeys(key for info in infos for key in info)
        if not (name := next((key for key in keys if get_role(key) == "success"), "")):
            return None
        rows = segments.last_rows
        cells = [info.get(name) for info in infos]
        source_key = name
    values = [parse_boolean(table, row, name, "success", cell) for row, cell in zip(rows, cells, strict=True)]
    key = "is_success" if normalize_name(source_key) == "is_success" else "success"
    for info, value in zip(infos, values, strict=True):
        if value is not None:
            info[key] = value
            if not source_key.startswith("@"):
                info[source_key] = value
    if all(value is None for value in values):
        return None
    if not name.startswith("@"):
        table.assumptions.append(f"An episode fails unless its last value of {name} is true.")
    if missing_count := values.count(None):
        table.notes.append(f"{missing_count:,} episodes have no value of {name}, and count as failures.")
    return f"not ('{key}' in info and info['{key}'])"


def _find_last_filled_rows(column: np.ndarray, segments: Segments) -> np.ndarray:
    """Return each episode's last row in which `column` is not empty, or -1."""
    is_filled = column == column
    if column.dtype == object:
        is_filled &= np.not_equal(column, np.array(None))
    indices = np.maximum.accumulate(np.where(is_filled[segments.rows], np.arange(len(segments.rows)), -1))
    last = indices[segments.stops - 1 + segments.action_offset]
    rows = np.where(last >= segments.starts, segments.rows[last], -1)
    return np.where(is_filled[segments.last_rows], segments.last_rows, rows)
