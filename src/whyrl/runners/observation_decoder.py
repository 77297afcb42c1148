"""Turns stored states back into observations, including the Text entries that an episode does not store."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Episode
from whyrl.core.spaces import decode_value, has_text


class ObservationDecoder:
    """Text comes from a replay of the state's episode. A state of no episode gets that of reset seed 0.

    Args:
        space: The observation space.
        replay: Returns the observations of an episode, or for None the first one of reset seed 0.
    """

    def __init__(self, space: spaces.Space, replay: Callable[[Episode | None], list[Any]]) -> None:
        self._space = space
        self._replay = replay
        # Read at once: a later reset could interrupt a rollout that is in progress.
        self._default_template = replay(None)[0] if has_text(space) else None
        self._episode_digest = b""
        self._templates: list[Any] = []

    def load_episode(self, episode: Episode) -> None:
        """Replay `episode` for its text, unless the space has none or `episode` is already loaded."""
        if self._default_template is not None and episode.digest != self._episode_digest:
            self._templates = self._replay(episode)
            self._episode_digest = episode.digest

    def decode(self, state: np.ndarray, step: int | None = None) -> Any:
        """Return the observation of the flattened `state`, with the text of the loaded episode's `step`."""
        if step is not None and self._templates:
            return decode_value(self._space, state, self._templates[step])
        return decode_value(self._space, state, self._default_template)
