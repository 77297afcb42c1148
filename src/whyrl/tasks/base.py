"""Base classes and drawing functions for the bundled environments, which render to RGB arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image
from PIL.ImageDraw import ImageDraw

from whyrl.core.errors import require_choice

FRAME_WIDTH = 480
FRAME_HEIGHT = 320
BLACK = "#1b1f24"
GRAY = "#c9ced4"
BLUE = "#56b4e9"
ORANGE = "#e69f00"


class TaskEnv(gym.Env, ABC):
    """An environment whose `render_mode` is "rgb_array" or None."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, render_mode: str | None) -> None:
        if render_mode is not None:
            require_choice("render_mode", render_mode, self.metadata["render_modes"])
        self.render_mode = render_mode

    def render(self) -> Any:
        return None if self.render_mode is None else self._render_frame()

    @abstractmethod
    def _render_frame(self) -> np.ndarray:
        """Return an RGB image of the current state."""


class DiagramEnv(TaskEnv):
    """An environment that renders its state as a diagram with a caption."""

    def _render_frame(self) -> np.ndarray:
        return render_diagram(self._draw_state)

    @abstractmethod
    def _draw_state(self, canvas: ImageDraw) -> str:
        """Draw the state on `canvas`, and return its caption."""


def render_diagram(draw_state: Callable[[ImageDraw], str]) -> np.ndarray:
    """Return an image of shape (FRAME_HEIGHT, FRAME_WIDTH, 3).

    Args:
        draw_state: Draws on a white canvas, and returns the caption.
    """
    image = Image.new("RGB", (FRAME_WIDTH, FRAME_HEIGHT), "white")
    canvas = ImageDraw(image)
    caption = draw_state(canvas)
    canvas.text((12, 10), caption, BLACK, font_size=14)
    return np.array(image)


def draw_graph(canvas: ImageDraw, colors: Sequence[str | None], edges: Iterable[Sequence[int]]) -> None:
    """Draw numbered nodes around an ellipse.

    Args:
        canvas: The image to draw on.
        colors: The color of each node. None omits the node.
        edges: Pairs of node indices.
    """
    angles = np.linspace(math.pi, 3 * math.pi, len(colors), endpoint=False)
    x = FRAME_WIDTH / 2 + 205 * np.cos(angles)
    y = FRAME_HEIGHT / 2 + 15 + 122 * np.sin(angles)
    positions = np.column_stack([x, y]).tolist()
    radius = 13 if len(colors) < 25 else 8
    for source, target in edges:
        canvas.line([*positions[source], *positions[target]], GRAY)
    for node, (color, position) in enumerate(zip(colors, positions, strict=True)):
        if color:
            canvas.circle(position, radius, color)
            canvas.text(position, str(node), BLACK, anchor="mm")
