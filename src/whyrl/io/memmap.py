"""Keeps image observations in a memory-mapped temporary file, so that they do not stay in memory."""

import os
import tempfile
from dataclasses import fields
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.errors import InputError, describe_exception

_MIN_FRAME_BYTES = 4096  # smaller observations stay in memory


class _ArrayLocation(NamedTuple):
    dtype: np.dtype
    offset: int  # in bytes, from the start of the temporary file
    shape: tuple[int, ...]


class MemmapEpisode(Episode):
    """An episode whose observations are in the temporary file. It is pickled as a plain `Episode`.

    Each access to `observations` creates a new mapping, whose pages are released with the array.
    """

    @property
    def observations(self) -> np.ndarray:
        dtype, offset, shape = vars(self)["_location"]
        return np.memmap(_get_temporary_file(), dtype, "r", offset, shape).view(np.ndarray)

    @observations.setter
    def observations(self, frames: np.ndarray) -> None:
        try:
            file = _get_temporary_file()
            offset = file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(frames).data)
            file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep frames on disk ({describe_exception(error)}). Set TMPDIR to a larger disk."
            ) from error
        vars(self)["_location"] = _ArrayLocation(frames.dtype, offset, frames.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode, _get_field_values(self)


def move_images_to_disk(episode: Episode) -> Episode:
    """Return `episode` as a `MemmapEpisode` if its observations are images, and otherwise unchanged."""
    frames = episode.observations
    if isinstance(episode, MemmapEpisode) or frames.ndim < 3 or frames[0].nbytes < _MIN_FRAME_BYTES:
        return episode
    return MemmapEpisode(*_get_field_values(episode))


@cache
def _get_temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile()  # unlinked, so the system deletes it when the process exits


def _get_field_values(episode: Episode) -> tuple[Any, ...]:
    return tuple(getattr(episode, field.name) for field in fields(Episode))
