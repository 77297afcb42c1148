"""How each episode ends: its final observation row, and whether it terminated or was truncated."""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import END_FLAGS
from whyrl.io.readers.options import format_column_option
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps


def drop_actionless_rows(steps: Steps, segments: Segments) -> None:
    """Shorten `segments` by the row that holds only the reset observation, or only the final one."""
    first_rows = segments.rows[segments.starts]
    is_final_row = ~steps.has_action[segments.last_rows] | steps.schema.last_row_is_final
    if not steps.has_action[first_rows].any() and not is_final_row.any():
        segments.action_offset = 1
        is_final_row[:] = True
        steps.table.assumptions.append(
            "Each episode's first row has no action, so a row holds the action and the reward that led to "
            "its observation."
        )
    elif not steps.schema.library:
        is_final_row |= _find_reset_rows(steps, segments)
    segments.stops = segments.stops - is_final_row
    segments.has_final_row = is_final_row
    if not segments.lengths.all():
        location = steps.table.locate_row(first_rows[segments.lengths.argmin()])
        raise InputError(
            f"{location} is an episode with no action. If it is a total or a comment, remove it."
        )


def require_flags_at_ends(steps: Steps, segments: Segments) -> None:
    """Raise InputError if an end flag is set before an episode's last step."""
    is_inner = np.zeros(steps.table.row_count, bool)
    is_inner[segments.get_step_rows()] = True
    is_inner[segments.get_last_step_rows()] = False
    for role, flag in steps.flags.items():
        if role in END_FLAGS and (flag & is_inner).any():
            raise InputError(
                f"{steps.table.locate_row((flag & is_inner).argmax())}: {steps.get_name(role)} is set, and "
                f"the episode goes on. Split at the flags with {format_column_option('episode', 'none')}, or "
                f"ignore them with {format_column_option(role, 'none')}."
            )


def classify_endings(steps: Steps, segments: Segments, is_split: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `terminated` and `truncated` for each episode. `is_split` is whether `split` cut them."""
    last_step_rows = segments.get_last_step_rows()
    flags = {
        role: flag[last_step_rows] | flag[segments.last_rows]
        for role, flag in steps.flags.items()
        if role in END_FLAGS
    }
    assumptions = steps.table.assumptions
    if flags.keys() & {"terminated", "done"}:
        unflagged_count = int((~np.any(list(flags.values()), axis=0)).sum())
        if unflagged_count:
            assumptions.append(
                f"Episodes with no end flag count as truncated: there are {unflagged_count:,}."
            )
    if "terminated" in flags:
        return flags["terminated"], flags.get("truncated", False) | ~flags["terminated"]
    is_done = flags.get("done", np.full(len(segments), not is_split))
    if "truncated" in flags:
        truncated = flags["truncated"] | ~is_done
    else:
        is_longest = segments.lengths == segments.lengths.max()
        truncated = (is_longest & (is_longest.sum() > 1) & (not is_split)) | ~is_done
        if not is_split:
            assumptions.append(
                "Nothing distinguishes a time limit from termination, so episodes that share the greatest "
                "length count as truncated."
            )
    return ~truncated, truncated


def _find_reset_rows(steps: Steps, segments: Segments) -> np.ndarray:
    """Return which episodes end with the row of a next-step autoreset that still has their id."""
    is_end = steps.get_end_flags()
    previous_rows = segments.rows[np.maximum(segments.stops - 2, segments.starts)]
    is_reset = is_end[previous_rows] & ~is_end[segments.last_rows] & steps.has_action[segments.last_rows]
    # In that mode only a stream's last episode can end in a flagged row.
    ends_early = is_end[segments.last_rows] & np.append(segments.follows_previous[1:], False)
    if steps.rewards is None or ends_early.any() or steps.rewards[segments.last_rows[is_reset]].any():
        return np.zeros(len(segments), bool)
    if is_reset.any():
        steps.table.assumptions.append(
            "The row after an end flag has reward 0 and the same id (autoreset next-step), so it holds the "
            "final observation, and is not a step."
        )
    return is_reset
