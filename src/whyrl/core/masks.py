"""Action masks as one flat boolean array, in sb3-contrib's layout: an entry per value of each choice.

A choice is one discrete component of an action: a Discrete space has one, and MultiDiscrete([2, 5]) has two.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError


def create_slices(sizes: list[int]) -> list[slice]:
    """Return consecutive slices from index 0, with the lengths in `sizes`."""
    stops = np.cumsum(sizes, dtype=int).tolist()
    return [slice(stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def get_choice_counts(space: spaces.Space) -> list[int]:
    """Return the number of values of each discrete choice in `space`. A bit is a choice of two values."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.Tuple):
        return [count for part in space for count in get_choice_counts(part)]
    return []


def get_mask_slices(space: spaces.Space) -> list[slice]:
    """Return the mask's slice for each part of `space` if it is a Tuple, and otherwise for each choice."""
    if isinstance(space, spaces.Tuple):
        return create_slices([sum(get_choice_counts(part)) for part in space])
    return create_slices(get_choice_counts(space))


def get_mask_indices(space: spaces.Space, action: Any) -> list[int]:
    """Return the mask entries that `action` selects, one for each choice of `space`."""
    slices = get_mask_slices(space)
    if isinstance(space, spaces.Tuple):
        parts = zip(slices, space, action, strict=True)
        return [
            entries.start + index for entries, part, value in parts for index in get_mask_indices(part, value)
        ]
    if not slices:
        return []
    values = np.ravel(np.subtract(action, getattr(space, "start", 0)))
    return [entries.start + int(value) for entries, value in zip(slices, values, strict=True)]


def select_best_values(space: spaces.Space, scores: np.ndarray, slices: list[slice]) -> np.ndarray:
    """Return the MultiDiscrete or MultiBinary action with the highest of `scores` in each of `slices`."""
    indices = np.reshape([scores[entries].argmax() for entries in slices], space.shape or ())
    return (indices + getattr(space, "start", 0)).astype(space.dtype)


def flatten_mask(space: spaces.Space, mask: Any) -> np.ndarray:
    """Return a copy of `mask` as a flat boolean array. Raises InputError if it does not fit `space`.

    `mask` may hold one sequence for each choice, and None for a continuous part of a Tuple.
    """
    flat = _concatenate_parts(mask)
    size = sum(get_choice_counts(space))
    if len(flat) != size:
        raise InputError(
            f"The action mask has {len(flat)} entries, and {space} needs {size}: one for each value of each "
            "choice. Fix the environment's action_masks() or action_mask."
        )
    return flat


def _concatenate_parts(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_concatenate_parts(part) for part in mask if part is not None])
    return np.array(mask, bool).ravel()
