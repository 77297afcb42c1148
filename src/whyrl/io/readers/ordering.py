"""Puts a plain table's rows in chronological order."""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.steps import Steps

_MIN_SHUFFLED_FRACTION = 0.25  # of timestamps that go back; fewer are a clock change, and are refused


def sort_rows(steps: Steps, groups: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the row indices, oldest first. `groups` has each row's stream and episode id, encoded."""
    table = steps.table
    rows = np.argsort(groups, kind="stable")
    is_same_group = np.diff(groups[rows]) == 0
    earlier = rows[:-1][is_same_group]
    later = rows[1:][is_same_group]
    is_reversed, evidence = _infer_direction(steps, earlier, later)
    if options.row_order is not None:
        if evidence and is_reversed != (options.row_order == "newest-first"):
            raise InputError(
                f"`row_order={options.row_order!r}` contradicts {table.name}: {evidence} shows that the "
                f"rows are {'newest' if is_reversed else 'oldest'} first. Leave it out."
            )
        is_reversed = options.row_order == "newest-first"
        evidence = "--row-order"
    elif not evidence:
        _reject_possible_reversal(steps)
    if is_reversed:
        table.assumptions.append(f"The rows are newest first, according to {evidence}.")
    order = np.arange(table.row_count)[:: -1 if is_reversed else 1]
    if steps.step_numbers is None and steps.timestamps and steps.timestamps.is_absolute and not evidence:
        times = steps.timestamps.microseconds
        by_time = np.lexsort((times, groups))
        has_ties = ((np.diff(times[by_time]) == 0) & is_same_group).any()
        if len(later) and not has_ties and (times[later] < times[earlier]).mean() > _MIN_SHUFFLED_FRACTION:
            table.assumptions.append(f"The rows are sorted by {steps.timestamps.name}.")
            return np.argsort(times, kind="stable")
    return order


def _infer_direction(steps: Steps, earlier: np.ndarray, later: np.ndarray) -> tuple[bool, str | None]:
    """Return whether the rows are newest first, and the column that shows it, if any does.

    `earlier` and `later` are the pairs of rows that follow each other within a group.
    """
    if not len(earlier):
        return False, None
    has_ids = "episode" in steps.schema.roles
    if steps.step_numbers is not None:
        changes = steps.step_numbers[later] - steps.step_numbers[earlier]
        backward = (changes < 0).sum()
        forward = (changes > 0).sum()
        return bool(backward > forward * (3 if has_ids else 1)), steps.get_name("step")
    if "next_observation" in steps.schema.roles and steps.next_observations is not None:
        forward = steps.match_next_observations(earlier, later).mean()
        backward = steps.match_next_observations(later, earlier).mean() if forward < 0.9 else 0
        if max(forward, backward) > 0.5 and forward != backward:
            return bool(backward > forward), steps.get_name("next_observation")
    is_end = steps.get_end_flags()
    if has_ids and is_end[earlier].any() != is_end[later].any():
        return bool(is_end[earlier].any()) and _has_leading_end_flags(is_end, earlier, later), "the end flag"
    if steps.timestamps:
        changes = steps.timestamps.microseconds[later] - steps.timestamps.microseconds[earlier]
        backward = (changes < 0).sum()
        forward = (changes > 0).sum()
        if max(backward, forward) > 3 * min(backward, forward):
            return bool(backward > forward), steps.timestamps.name
    return False, None


def _has_leading_end_flags(is_end: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> bool:
    """Return whether at least two episodes start with an end flag, which a stray flag would not explain."""
    return int(is_end[np.setdiff1d(earlier, later)].sum()) > 1


def _reject_possible_reversal(steps: Steps) -> None:
    table = steps.table
    evidence = None
    if "episode" in steps.schema.roles:
        ids = table.columns[steps.get_name("episode")]
        changes = np.diff(ids.astype(float), axis=0) if ids.dtype.kind in "iuf" else np.zeros(0)
        if changes.any() and not changes.all() and np.isin(changes, (0, -1)).all():
            evidence = f"{steps.get_name('episode')} counts down"
    else:
        is_end = steps.get_end_flags()
        if is_end[0] and not is_end[-1] and not (is_end[1:] & is_end[:-1]).any():
            evidence = "the first row ends an episode and the last row does not"
    if evidence:
        raise InputError(
            f"In {table.name}, {evidence}, and no column gives the order of the steps. "
            "Add `row_order='newest-first'` or `row_order='oldest-first'`."
        )
