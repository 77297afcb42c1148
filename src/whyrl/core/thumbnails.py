"""Downsampled image observations, for the models that train on whole episodes."""

from weakref import WeakKeyDictionary

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.spaces import SpaceSpec

_MAX_THUMBNAIL_SIDE = 21
_FRAMES_PER_CHUNK = 64  # bounds the memory of the float32 intermediates
_THUMBNAIL_CACHE: WeakKeyDictionary[Episode, np.ndarray] = WeakKeyDictionary()


def get_model_shape(spec: SpaceSpec) -> tuple[int, ...]:
    """Return the thumbnail's (channels, rows, columns) if `spec` is an image, and otherwise (spec.size,)."""
    if not spec.is_image:
        return (spec.size,)
    rows, columns = (spec.shape[axis] for axis in spec.image_axes)
    channels = spec.size // rows // columns
    return channels, min(rows, _MAX_THUMBNAIL_SIDE), min(columns, _MAX_THUMBNAIL_SIDE)


def get_model_states(episode: Episode, spec: SpaceSpec) -> np.ndarray:
    """Return the observation before each action of `episode`, as a thumbnail if `spec` is an image.

    Returns:
        Shape (steps, the product of `get_model_shape(spec)`).
    """
    if not spec.is_image:
        return episode.states
    if episode not in _THUMBNAIL_CACHE:
        frames = episode.observations[:-1]
        starts = range(0, len(frames), _FRAMES_PER_CHUNK)
        chunks = [_compute_thumbnails(frames[start : start + _FRAMES_PER_CHUNK], spec) for start in starts]
        _THUMBNAIL_CACHE[episode] = np.concatenate(chunks)
    return _THUMBNAIL_CACHE[episode]


def _compute_thumbnails(frames: np.ndarray, spec: SpaceSpec) -> np.ndarray:
    """Return the flattened average pooling of `frames`: uint8 for uint8 frames, and otherwise float32."""
    pooled = np.moveaxis(frames, [axis + 1 for axis in spec.image_axes], [-2, -1])
    for axis, side in zip((-2, -1), get_model_shape(spec)[1:], strict=True):
        edges = np.linspace(0, pooled.shape[axis], side + 1).astype(int)
        bin_sizes = np.diff(edges).reshape((-1, 1) if axis == -2 else -1)
        pooled = np.add.reduceat(pooled, edges[:-1], axis, dtype=np.float32) / bin_sizes
    dtype = np.uint8 if frames.dtype == np.uint8 else np.float32
    return pooled.astype(dtype).reshape(len(frames), -1)
