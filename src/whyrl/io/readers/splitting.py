"""Cuts a continuing run into episodes, by length or by period."""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.boundaries import require_episode_count
from whyrl.io.readers.options import ReadOptions, format_column_option, parse_split
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps

_MONDAY_MICROSECONDS = 4 * 86_400e6  # 1970-01-05, so that weeks start on Monday
_WEEK_MICROSECONDS = 7 * 86_400e6


def split_runs(steps: Steps, segments: Segments, options: ReadOptions) -> Segments:
    """Return `segments` cut as `options.split` says."""
    assert options.split is not None
    table = steps.table
    marks_time_limits = "episode" in steps.schema.roles or any(role != "terminated" for role in steps.flags)
    if segments.follows_previous.any() and (marks_time_limits or not steps.flags):
        options.reject_options(f"{table.name} already marks its {len(segments):,} episodes", "split")
    if len(steps.observations.array) != table.row_count:
        options.reject_options(f"{table.name} has a final observation for each episode", "split")
    parents = np.repeat(np.arange(len(segments)), segments.lengths)
    offsets = np.arange(len(parents)) - (np.cumsum(segments.lengths) - segments.lengths)[parents]
    indices = segments.starts[parents] + offsets
    size = parse_split(options.split)
    if isinstance(size, int):
        is_start = offsets % size == 0
        table.assumptions.append(f"--split cuts an episode after {size:,} steps.")
    else:
        periods = _compute_periods(steps, size, options)[segments.rows[indices]]
        is_start = (offsets == 0) | np.append(False, np.diff(periods) != 0)
    require_episode_count(table.name, int(is_start.sum()))
    parents = parents[is_start]
    pieces = segments.select(parents)
    pieces.starts = indices[is_start]
    is_cut = np.append(parents[1:] == parents[:-1], False)
    pieces.stops[is_cut] = pieces.starts[1:][is_cut[:-1]]
    pieces.last_rows[is_cut] = pieces.get_last_step_rows()[is_cut]
    pieces.has_final_row |= is_cut
    pieces.next_is_reset &= ~is_cut
    return pieces


def _compute_periods(steps: Steps, period: np.timedelta64, options: ReadOptions) -> np.ndarray:
    """Return the index of each row's period."""
    if steps.timestamps is None:
        raise steps.timestamp_error or InputError(
            f"`split={options.split!r}` needs timestamps, and {steps.table.name} has none. Name them with "
            f"{format_column_option('time')}, or give a step count, as in `split=500`."
        )
    name, microseconds, _, unit = steps.timestamps
    length = period / np.timedelta64(1, "us")
    origin = _MONDAY_MICROSECONDS if length % _WEEK_MICROSECONDS == 0 else 0
    reading = f"read in {unit}" if unit else "in UTC if it has a time zone"
    steps.table.assumptions.append(
        f"--split starts an episode at each multiple of {options.split} in {name}, {reading}."
    )
    return (microseconds - origin) // length
