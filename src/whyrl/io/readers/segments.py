"""The rows that make up each episode."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np


@dataclass
class Segments:
    """Episode e has the observations of `rows[starts[e]:stops[e]]`. A stream's episodes are consecutive."""

    rows: np.ndarray  # table rows, by stream, episode and step
    starts: np.ndarray
    stops: np.ndarray
    last_rows: np.ndarray  # the table row that holds each episode's end flags and info
    has_final_row: np.ndarray  # whether the observation of `rows[stops[e]]` is the final observation
    next_is_reset: np.ndarray  # whether the last step's next observation belongs to the next episode
    follows_previous: np.ndarray  # whether the same environment ran the previous episode just before
    output_ranks: np.ndarray  # sort keys for the order in which the episodes are returned
    action_offset: int = 0  # 1 if a row holds the action and the reward that led to its observation

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def get_step_rows(self) -> np.ndarray:
        """Return the table rows that hold the actions and rewards of all episodes."""
        changes = np.zeros(len(self.rows) + 1, np.int8)
        changes[self.starts + self.action_offset] += 1
        changes[self.stops + self.action_offset] -= 1
        return self.rows[np.cumsum(changes[:-1], dtype=np.int8) > 0]

    def get_last_step_rows(self) -> np.ndarray:
        """Return the table row that holds each episode's last action and reward."""
        return self.rows[self.stops - 1 + self.action_offset]

    def select(self, indices: np.ndarray) -> Self:
        """Return the episodes at `indices`, which may repeat."""
        names = vars(self).keys() - {"rows", "action_offset"}
        return replace(self, **{name: getattr(self, name)[indices] for name in names})
