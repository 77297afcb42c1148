"""The lossy JPEG encoding in which Minari stores image observations."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from whyrl.core.episode import Episode


def decode_frames(frames: Iterable[Any]) -> np.ndarray:
    """Return the stacked pixels of `frames`, each of which is the bytes of one image."""
    return np.stack([np.asarray(Image.open(io.BytesIO(frame), formats=["JPEG"])) for frame in frames])


def apply_log_encoding(episode: Episode, origin: Mapping[str, Any]) -> Episode:
    """Return a rerun `episode` as the log with this `origin` would have stored it, for comparison."""
    if not origin.get("jpeg_images"):
        return episode
    rows = episode.observations.reshape(len(episode.observations), -1).copy()
    for start, shape in origin["jpeg_images"]:
        entries = slice(start, start + int(np.prod(shape)))
        frames = rows[:, entries].astype(np.uint8).reshape(-1, *shape)
        rows[:, entries] = decode_frames(map(_encode_frame, frames)).reshape(len(rows), -1)
    return replace(episode, observations=rows.reshape(episode.observations.shape))


def _encode_frame(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG")  # Minari uses Pillow's default quality
    return buffer.getvalue()
