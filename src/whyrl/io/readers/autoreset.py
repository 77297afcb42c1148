"""Recovers the true steps from the log of an environment that resets itself.

In Gymnasium's next-step mode, the call after an episode's end ignores the action, and returns the reset
observation with reward 0. In same-step mode, as in Stable-Baselines3, the last step returns the reset
observation in place of the final one.
"""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps
from whyrl.io.readers.table import STREAM_COLUMN

_MAX_P_VALUE = 0.001
_SUSPECT_P_VALUE = 0.05  # evidence between the two raises an error that asks for `autoreset`
_MIN_AGREEMENT = 0.9  # the fraction of episode ends that must show the same pattern
_MIN_JUMP_RATIO = 2.0
_MAX_SAMPLED_ENTRIES = 2**21


def apply_autoreset(steps: Steps, segments: Segments, options: ReadOptions) -> Segments:
    """Return `segments` without the reset rows of next-step mode, or with the resets of same-step marked."""
    table = steps.table
    is_flagged = steps.get_end_flags()[segments.last_rows]
    has_ended = is_flagged if is_flagged.any() else np.ones(len(segments), bool)
    is_linked = np.append(segments.follows_previous[1:], False) & ~segments.has_final_row
    ended = np.flatnonzero(is_linked & has_ended)
    if not len(ended) or len(steps.observations.array) != table.row_count:
        reason = f"no episode in {table.name} is followed by a row that an automatic reset would write"
        options.reject_options(reason, "autoreset")
        return segments
    mode = _select_mode(steps, segments, ended, options.autoreset)
    if mode == "same-step":
        segments.next_is_reset = is_linked | is_flagged
        table.assumptions.append(
            "The environment reset in the same step (autoreset same-step), so the observation that an "
            "episode's last step returned is the next episode's first."
        )
    elif mode == "next-step":
        # An id marks an end that no flag does, unless the log simply stops there.
        linked = np.flatnonzero(is_linked) if "episode" in steps.schema.roles else ended
        segments.has_final_row[linked] = True
        segments.starts[linked + 1] += 1
        table.assumptions.append(
            f"The environment reset in the next step (autoreset next-step), so the {len(linked):,} rows that "
            "follow an episode's end hold its final observation, and are not steps."
        )
        return segments.select(np.flatnonzero(segments.lengths > 0))
    else:
        table.assumptions.append(
            "The row after an episode's end is a real step: it is not an automatic reset."
        )
    return segments


def _select_mode(steps: Steps, segments: Segments, ended: np.ndarray, stated: str | None) -> str:
    """Return the mode. `ended` has the episodes that another one follows in the same environment."""
    end_rows = segments.rows[segments.stops[ended] - 1]
    following_rows = segments.rows[segments.stops[ended]]
    is_chained = None  # whether each end's next observation is the following row's observation
    if steps.next_observations is not None:
        is_filled = not np.isnan(steps.next_observations[end_rows]).any()
        is_chained = is_filled and steps.match_next_observations(end_rows, following_rows).all()
    contradiction = _find_next_step_contradiction(steps, end_rows, following_rows, is_chained)
    if stated == "next-step" and contradiction:
        raise InputError(f"`autoreset='next-step'` contradicts the log. {contradiction} Leave it out.")
    if stated == "same-step" and is_chained is not None and not is_chained:
        raise InputError(
            f"`autoreset='same-step'` contradicts {steps.table.name}: an episode's last next observation is "
            "not the following row's observation, so it is already the final one. Leave it out."
        )
    if stated:
        return stated
    if is_chained and steps.match_next_observations(end_rows, end_rows).all():
        is_chained = False  # a constant observation is no evidence
    other_mode = "same-step" if is_chained else "disabled"
    if contradiction:
        return other_mode
    by_rewards, are_rewards_conclusive = _test_rewards(steps, segments, following_rows)
    by_observations, is_conclusive = _test_observations(steps, segments, ended)
    if (are_rewards_conclusive and by_observations is not False) or (by_rewards and by_observations):
        return "next-step"
    if by_observations is not None and is_conclusive and not are_rewards_conclusive:
        return "next-step" if by_observations else other_mode
    is_vector_log = is_chained or _has_environment_ids(steps) or _has_alternating_rows(segments)
    if not (is_vector_log or by_rewards or by_observations) and _has_manual_resets(steps, segments, ended):
        return "disabled"
    raise InputError(
        f"{steps.table.locate_row(following_rows[0])} follows the end of an episode, and could be a real "
        "step or an automatic reset. Add `autoreset='next-step'` (Gymnasium's vector environments), "
        "`autoreset='same-step'` (Stable-Baselines3's) or `autoreset='disabled'` (a loop that calls reset)."
    )


def _has_environment_ids(steps: Steps) -> bool:
    names = steps.schema.roles.get("stream")
    return any("env" in name.lower() or name == STREAM_COLUMN for name in names) if names else False


def _has_alternating_rows(segments: Segments) -> bool:
    """Return whether consecutive steps are N > 1 rows apart, as in a log of N environments."""
    strides = np.abs(np.diff(segments.rows))
    stride = np.median(strides)
    return bool(stride > 1 and (strides == stride).mean() > _MIN_AGREEMENT)


def _has_manual_resets(steps: Steps, segments: Segments, ended: np.ndarray) -> bool:
    """Return whether a log whose rewards and observations are inconclusive can be read without autoreset.

    In next-step mode, every episode but a stream's first starts with a reset row. So an episode that reaches
    the time limit has one more row than a first episode that does.
    """
    later_lengths = segments.lengths[ended + 1]
    max_length = later_lengths.max()
    first_lengths = segments.lengths[~segments.follows_previous]
    if (first_lengths == max_length).any():
        return True
    if (later_lengths == max_length).sum() > 1 and (first_lengths == max_length - 1).any():
        return False
    # A program that numbers its episodes or steps, or marks their starts, keeps track of resets. One that
    # only copies the end flags may not.
    return "episode" in steps.schema.roles or "start" in steps.flags or steps.step_numbers is not None


def _find_next_step_contradiction(
    steps: Steps, end_rows: np.ndarray, following_rows: np.ndarray, is_chained: bool | None
) -> str | None:
    """Return why `following_rows` cannot be resets, or None if they can."""
    checks = [(steps.get_end_flags()[following_rows], "has an end flag")]
    if steps.rewards is not None:
        checks.append((np.nan_to_num(steps.rewards[following_rows]) != 0, "has a reward other than 0"))
    if is_chained is not None:
        is_unmatched = ~steps.match_next_observations(end_rows, following_rows)
        checks.append((is_unmatched, "does not start from the final observation"))
    for is_violated, problem in checks:
        if is_violated.any():
            location = steps.table.locate_row(following_rows[is_violated.argmax()])
            return f"{location} follows the end of an episode and {problem}, so it is not a reset."
    return None


def _test_rewards(steps: Steps, segments: Segments, following_rows: np.ndarray) -> tuple[bool, bool]:
    """Return whether real steps were unlikely to earn 0 in all `following_rows`, and whether conclusively."""
    if steps.rewards is None:
        return False, False
    first_rows = segments.rows[segments.starts[~segments.follows_previous]]
    if (steps.rewards[first_rows] == 0).all():  # the first step of an episode may always earn 0
        return False, False
    zero_count = (steps.rewards == 0).sum() - len(following_rows)
    zero_fraction = (zero_count + 0.5) / (len(steps.rewards) - len(following_rows) + 1)
    p_value = zero_fraction ** len(following_rows)
    return bool(p_value < _SUSPECT_P_VALUE), bool(p_value < _MAX_P_VALUE)


def _test_observations(steps: Steps, segments: Segments, ended: np.ndarray) -> tuple[bool | None, bool]:
    """Return whether the state is reset one row late (None if unclear), and whether that is conclusive."""
    observations = steps.observations.array
    sample_size = max(_MAX_SAMPLED_ENTRIES // observations[0].size, 16)
    ended = ended[segments.lengths[ended + 1] > 1][:sample_size]
    if not len(ended):
        return None, False

    def get_observations(indices: np.ndarray) -> np.ndarray:
        return observations[segments.rows[indices]].reshape(len(indices), -1).astype(float)

    last, following, second = (get_observations(segments.stops[ended] + offset) for offset in (-1, 0, 1))
    initial = get_observations(segments.starts[:1])
    following_is_initial = (following == initial).all(axis=1)
    if following_is_initial.all():  # every episode starts from one state
        return False, True
    if (second == initial).all():
        return True, len(ended) > 2
    changes = np.abs(np.diff(get_observations(np.arange(min(sample_size, len(segments.rows)))), axis=0))
    scale = np.nanmean(changes, axis=0)
    scale[~(scale > 0)] = 1
    typical = np.median((changes / scale).sum(axis=1))
    early_jump = (np.abs(following - last) / scale).sum(axis=1)
    late_jump = (np.abs(second - following) / scale).sum(axis=1)
    for is_late, jump, other in ((True, late_jump, early_jump), (False, early_jump, late_jump)):
        is_large = np.median(jump) > _MIN_JUMP_RATIO * max(np.median(other), typical)
        if is_large and (jump > other).mean() >= _MIN_AGREEMENT and len(ended) > 1:
            return is_late, not is_late or 0.5 ** len(ended) < _MAX_P_VALUE
    return None, False
