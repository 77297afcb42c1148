"""Infers the layout of observations and actions where a log does not store its spaces."""

import numpy as np

from whyrl.core.spaces import SpaceSpec
from whyrl.io.readers.values import Vectors

_CHUNK_ENTRIES = 2**22


def infer_layout(
    vectors: Vectors, arrays: list[np.ndarray], *, is_action: bool = False, is_continuous: bool = False
) -> SpaceSpec:
    """Return the layout of `vectors`, whose valid rows are `arrays`.

    Integer entries are discrete unless `is_continuous`. Only they and, with `is_action`, all entries have
    bounds, which are the extremes in the log.
    """
    blocks = [array.reshape(len(array), -1) for array in arrays if len(array)]
    low = np.min([block.min(axis=0) for block in blocks], axis=0)
    high = np.max([block.max(axis=0) for block in blocks], axis=0)
    is_discrete = np.full(len(low), not is_continuous)
    for block in blocks:
        for chunk in np.array_split(block, block.size // _CHUNK_ENTRIES + 1):
            if block.dtype.kind == "f" and is_discrete.any():
                is_discrete &= (chunk == chunk.round()).all(axis=0)
    if is_action and not is_discrete.all():
        is_discrete[:] = False
    shape = arrays[0].shape[1:]
    if shape == () and not (is_action and is_discrete[0]):
        shape = (1,)
    is_bounded = is_discrete | is_action
    low = np.where(is_bounded, low.astype(float), -np.inf)
    high = np.where(is_bounded, high.astype(float), np.inf)
    low = np.where(is_discrete, np.minimum(low, 0), low)
    return SpaceSpec(shape, low, high, is_discrete, vectors.names, vectors.labels if is_action else None)
