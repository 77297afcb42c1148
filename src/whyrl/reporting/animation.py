"""Writes the video clips of one episode side by side, as a GIF."""

import base64
import bisect
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from whyrl.core.errors import InputError
from whyrl.io.files import write_atomically
from whyrl.reporting.document import Document

_CAPTION_PIXELS = 26
_GAP_PIXELS = 8
_TARGET_DURATION_MS = 7000
_MAX_STEP_MS = 250
_MIN_FRAME_MS = 20
_LAST_FRAME_MS = 1500


def write_gif(document: Document, episode_index: int, path: Path) -> None:
    """Write a looping GIF of one track of the player.

    Args:
        document: The report that holds the player.
        episode_index: The index of the episode in the report's order.
        path: The file to write.

    Raises:
        InputError: That episode has no frames.
    """
    clips = _get_rendered_clips(document, episode_index)
    steps = sorted({step for clip in clips for step, _ in clip["frames"]})
    first_image, *other_images = (_compose_image(clips, step) for step in steps)
    step_ms = min(_MAX_STEP_MS, _TARGET_DURATION_MS / steps[-1])
    durations_ms = [*(np.diff(steps) * step_ms).clip(_MIN_FRAME_MS).tolist(), _LAST_FRAME_MS]
    with write_atomically(path) as temporary_path:
        first_image.save(
            temporary_path, "gif", save_all=True, append_images=other_images, duration=durations_ms, loop=0
        )


def _get_rendered_clips(document: Document, episode_index: int) -> list[Mapping[str, Any]]:
    tracks = [track for exhibit in document.iterate_exhibits() for track in exhibit.get("tracks", ())]
    rendered_indices = [index for index, track in enumerate(tracks) if track["takes"][0]["frames"]]
    if episode_index not in rendered_indices:
        advice = 'The environment must take render_mode="rgb_array".'
        if rendered_indices:
            advice = f"The indices with frames are {rendered_indices}."
        raise InputError(f"`episode={episode_index!r}` has no frames in the report. {advice}")
    return [clip for clip in tracks[episode_index]["takes"] if clip["frames"]]


def _decode_frame(clip: Mapping[str, Any], step: int) -> Image.Image:
    """Return the last frame of `clip` at or before `step`."""
    frame_index = bisect.bisect(clip["frames"], step, key=lambda frame: frame[0]) - 1
    _, encoded = clip["frames"][frame_index]
    return Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["webp"])


def _compose_image(clips: Sequence[Mapping[str, Any]], step: int) -> Image.Image:
    """Return the frames of `clips` at `step` side by side, each under a caption."""
    frames = [_decode_frame(clip, step) for clip in clips]
    width, height = frames[0].size
    column_width = width + _GAP_PIXELS
    canvas = Image.new("RGB", (len(clips) * column_width - _GAP_PIXELS, height + _CAPTION_PIXELS), "white")
    for index, (clip, frame) in enumerate(zip(clips, frames, strict=True)):
        left = index * column_width
        canvas.paste(frame, (left, _CAPTION_PIXELS))
        caption = f"{clip['title']}, step {min(step, clip['length'])}"
        ImageDraw.Draw(canvas).text((left + 4, 5), caption, "black", font_size=14)
    return canvas
