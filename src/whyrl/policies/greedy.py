"""Converts a network's outputs to the greedy action of a space."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.masks import get_mask_slices, select_best_values


def create_greedy_selector(
    space: spaces.Space, output_limit: float | None = None
) -> Callable[[np.ndarray], Any]:
    """Return a function from outputs of shape (output_size,) to an element of `space`.

    Args:
        space: A Discrete, MultiDiscrete, MultiBinary or Box action space.
        output_limit: For a Box. If None, outputs are clipped to its bounds. Otherwise they are clipped to
            [-output_limit, output_limit], and then [-1, 1] is mapped to its bounds.
    """
    if isinstance(space, spaces.Box):
        return _create_box_selector(space, output_limit)
    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        return lambda scores: start + int(scores.argmax())
    slices = get_mask_slices(space)
    if isinstance(space, spaces.MultiDiscrete):
        return lambda scores: select_best_values(space, scores, slices)
    assert isinstance(space, spaces.MultiBinary)

    def select_bits(scores: np.ndarray) -> np.ndarray:
        if scores.size == 2 * len(slices):  # a score for 0 and a score for 1, as in MaskablePPO
            return select_best_values(space, scores, slices)
        return (scores > 0).astype(space.dtype).reshape(space.shape)

    return select_bits


def _create_box_selector(space: spaces.Box, output_limit: float | None) -> Callable[[np.ndarray], Any]:
    # np.clip is slower than np.minimum and np.maximum on small arrays, and these run at every step.
    low = space.low
    high = space.high
    shape = space.shape
    if output_limit is None:
        return lambda outputs: np.minimum(np.maximum(outputs.reshape(shape), low), high)
    width = high - low

    def rescale_outputs(outputs: np.ndarray) -> np.ndarray:
        clipped = np.minimum(np.maximum(outputs.reshape(shape), -output_limit), output_limit)
        return low + 0.5 * (clipped + 1.0) * width

    return rescale_outputs
