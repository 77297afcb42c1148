"""Each episode's reset seed, with all of its digits."""

import re
from typing import Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.options import format_column_option
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps
from whyrl.io.readers.table import MAX_EXACT_INTEGER


def read_seeds(steps: Steps, segments: Segments) -> list[int | None]:
    """Return the seed in each episode's first row, or None where it is empty or negative."""
    if "seed" not in steps.schema.roles:
        return [None] * len(segments)
    table = steps.table
    name = steps.get_name("seed")
    column = table.columns[name].reshape(table.row_count, -1)[:, 0]
    first_rows = segments.rows[segments.starts]
    max_exact = 2**24 if column.dtype == np.float32 else MAX_EXACT_INTEGER
    seeds = []
    for row, cell in zip(first_rows, column[first_rows].tolist(), strict=True):
        try:
            seeds.append(_parse_seed(cell, max_exact))
        except ValueError as error:
            raise InputError(
                f"{table.locate_row(row)}: {name} is {str(cell)[:40]!r}, {error}. Save seeds as integers, "
                f"or add {format_column_option('seed', 'none')}."
            ) from error
    if len(steps.observations.array) == table.row_count and _has_run_seeds(steps, first_rows, seeds):
        table.notes.append(
            f"Episodes with the same {name} start from different observations, so it is the seed of a run "
            "and not of a reset. The episodes have no seeds, and cannot be replayed."
        )
        return [None] * len(segments)
    return seeds


def _parse_seed(cell: Any, max_exact: int) -> int | None:
    if isinstance(cell, str) and re.fullmatch(r"-?\d{1,40}", cell):
        cell = int(cell)
    if cell is None or cell != cell:
        return None
    if not isinstance(cell, int | float) or cell % 1:
        raise ValueError("which is not an integer")
    if isinstance(cell, float) and cell > max_exact:
        raise ValueError("a floating-point number that has lost its last digits")
    return int(cell) if cell >= 0 else None


def _has_run_seeds(steps: Steps, first_rows: np.ndarray, seeds: list[int | None]) -> bool:
    """Return whether most episodes repeat an earlier seed and start from another observation."""
    observations = steps.observations.array
    seed_rows: dict[int, int] = {}
    conflict_count = 0
    for seed, row in zip(seeds, first_rows.tolist(), strict=True):
        if seed is not None and (earlier := seed_rows.setdefault(seed, row)) != row:
            conflict_count += not np.array_equal(observations[row], observations[earlier])
    return 2 * conflict_count >= len(seeds)
