"""Compares a rerun with its recording."""

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.errors import ReplayError

_LENGTH = "episode's length"
#: Differences at the same step are reported in this order.
_KINDS = ("observation", "action", "reward", _LENGTH)
_AGENT_CAUSE = (
    "Either this is another agent, or it has memory or randomness that whyrl cannot reset; "
    "a subclass of whyrl.Agent is given both."
)
_ENV_CAUSE = (
    "Either the environment or its settings differ from the recording's, or reset(seed=...) does not "
    "fix all of its randomness."
)


def require_same_episode(recorded: Episode, rerun: Episode) -> None:
    """Raise ReplayError unless `rerun` has exactly the steps of `recorded`, and no more."""
    require_same_prefix(recorded, rerun, recorded.length + 1)


def require_same_prefix(
    recorded: Episode,
    rerun: Episode,
    step_count: int,
    tolerance: float = 0,
    has_final_observation: bool = True,
) -> None:
    """Raise ReplayError, naming the earliest difference, unless two episodes start with the same steps.

    Args:
        recorded: The reference episode.
        rerun: The episode to check.
        step_count: The number of steps to compare.
        tolerance: The allowed difference, as a fraction of each entry's largest magnitude (at least 1).
        has_final_observation: Whether to compare the observation after the last step too.
    """
    observation_count = step_count + 1 if has_final_observation else step_count
    comparisons = (
        ("observation", recorded.observations[:observation_count], rerun.observations[:observation_count]),
        ("action", recorded.actions[:step_count], rerun.actions[:step_count]),
        ("reward", recorded.rewards[:step_count], rerun.rewards[:step_count]),
    )
    differences = []
    for kind, expected, actual in comparisons:
        if np.array_equal(expected, actual):
            continue
        step = _find_first_difference(expected, actual, tolerance)
        if step is not None:
            differences.append((step, kind))
        elif len(expected) != len(actual):
            differences.append((min(len(expected), len(actual)), _LENGTH))
    if not differences:
        return
    step, kind = min(differences, key=lambda difference: (difference[0], _KINDS.index(difference[1])))
    cause = _AGENT_CAUSE if kind == "action" else _ENV_CAUSE
    raise ReplayError(
        f"The replay of {recorded.name} diverged at step {step}, in the {kind}. {cause}", recorded.digest
    )


def _find_first_difference(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> int | None:
    """Return the first row, among those that both arrays have, that differs by more than `tolerance`."""
    row_count = min(len(expected), len(actual))
    expected_rows = expected[:row_count].reshape(row_count, expected[:1].size).astype(float)
    actual_rows = actual[:row_count].reshape(row_count, actual[:1].size).astype(float)
    max_difference = tolerance * abs(expected_rows).max(axis=0, initial=1)
    is_close = (abs(expected_rows - actual_rows) <= max_difference).all(axis=1)
    return None if is_close.all() else int(is_close.argmin())
