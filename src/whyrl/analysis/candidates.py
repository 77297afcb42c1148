"""The interventions that the counterfactual search tries."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from whyrl.core.episode import Episode, Window
from whyrl.core.intervention import FixedActions, Intervention, restrict_to_member
from whyrl.core.spaces import SpaceSpec, sample_actions

_MAX_ENUMERATED_CHOICES = 4096
_MAX_GRID_DIMENSIONS = 2  # with more continuous entries, they are changed one at a time
_COARSE_TILE_COUNT = 16
_LATE_STEP_COUNT = 45
_LATE_WIDTHS = (5, 10, 20)
_ONSET_WIDTHS = (1, 4, 12, 40, 120)


@dataclass(frozen=True, eq=False)
class Candidate:
    """Actions that replace the agent's inside `window`.

    Attributes:
        window: The steps at which the actions are replaced.
        actions: One row per step. The last row is held to the end of the window. None is the control: the
            agent's own actions.
        member: The index of the only team member that takes them.
    """

    window: Window
    actions: np.ndarray | None = None
    member: int | None = None

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """A hashable value that is equal for equal candidates."""
        return self.window, self.member, None if self.actions is None else self.actions.tobytes()

    @property
    def width(self) -> int:
        return self.window.stop - self.window.start

    @property
    def intervention(self) -> Intervention | None:
        return None if self.actions is None else restrict_to_member(self.member, FixedActions(self.actions))

    def trim(self, start: int, stop: int) -> Candidate:
        """Return the part of this candidate between `start` and `stop`."""
        assert self.actions is not None
        first_row = min(start - self.window.start, len(self.actions) - 1)
        return Candidate(Window(start, stop), self.actions[first_row:][: stop - start], self.member)

    def shift(self, start: int, width: int | None = None) -> Candidate:
        """Return the same actions, taken from `start`, and held for `width` steps if that is given."""
        return replace(self, window=Window(start, start + (width or self.width)))


def create_control(step: int) -> Candidate:
    """Return the agent's own actions from `step` on."""
    return Candidate(Window(step, step))


class CandidateGenerator:
    """Holds each discrete action through a window. Continuous entries are held at a few levels.

    Args:
        episode: The episode whose actions are replaced.
        action: The action space. In a team, each candidate changes one member.
        rng: Samples the candidates where there are more than a method's `limit`.
    """

    def __init__(self, episode: Episode, action: SpaceSpec, rng: np.random.Generator) -> None:
        self._episode = episode
        self._action = action
        self._rng = rng
        members: dict[int | None, SpaceSpec] = {None: action}
        if action.members:
            members = dict(enumerate(action.members.values()))
        self._templates = {
            member: _list_templates(spec, action.select_member(episode.actions, member), rng)
            for member, spec in members.items()
        }
        counts = [spec.choices if spec.is_choice else 0 for spec in members.values()]
        self._mask_offsets = dict(zip(members, np.cumsum([0, *counts]).tolist(), strict=False))
        self._member_specs = members

    def generate_near(self, onset: Window, limit: int) -> list[Candidate]:
        """Return up to `limit` candidates of several widths that start at the ends of `onset`."""
        length = self._episode.length
        starts = sorted({onset.start, (onset.start + onset.stop) // 2, min(onset.stop, length - 1)})
        widths = [width for width in _ONSET_WIDTHS if width <= max(4, length // 4)]
        windows = {Window(start, min(start + width, length)) for start in starts for width in widths}
        return self._sample(self._generate(sorted(windows)), limit)

    def generate_at(self, starts: Iterable[int], limit: int) -> list[Candidate]:
        """Return up to `limit` candidates that begin at `starts`, each 1/16 of the episode wide."""
        width = math.ceil(self._episode.length / _COARSE_TILE_COUNT)
        windows = [Window(start, min(start + width, self._episode.length)) for start in starts]
        return self._sample(self._generate(windows), limit)

    def generate_late(self, limit: int, first_step: int = 0) -> list[Candidate]:
        """Return up to `limit` candidates with closely spaced starts before a termination.

        A crash can often be avoided from a few exact steps only, which the tiles can miss.
        """
        length = self._episode.length
        if not self._episode.terminated:
            return []
        starts = range(max(first_step, length - _LATE_STEP_COUNT), length)
        widths = self._rng.choice(_LATE_WIDTHS, len(starts)).tolist()
        windows = [
            Window(start, min(start + width, length)) for start, width in zip(starts, widths, strict=True)
        ]
        return self._sample(self._generate(windows), limit)

    def generate_coarse_tiles(self, limit: int) -> list[Candidate]:
        """Return up to `limit` candidates that cover the episode, each 1/16 of it wide."""
        return self._generate_tiles([_COARSE_TILE_COUNT], limit)

    def generate_other_tiles(self, limit: int) -> list[Candidate]:
        """Return up to `limit` candidates that cover the episode at the other resolutions, in the order:
        quarters, the whole, and then ever finer, down to one step."""
        length = self._episode.length
        finer_counts = (4**power for power in range(3, length.bit_length() // 2 + 2))
        return self._generate_tiles([4, 1, *finer_counts], limit)

    def _generate_tiles(self, tile_counts: list[int], limit: int) -> list[Candidate]:
        length = self._episode.length
        candidates: list[Candidate] = []
        for width in dict.fromkeys(math.ceil(length / count) for count in tile_counts):
            if len(candidates) >= limit:
                break
            windows = [Window(start, min(start + width, length)) for start in range(0, length, width)]
            candidates += self._sample(self._generate(windows), limit - len(candidates))
        return candidates

    def _sample(self, candidates: Iterable[Candidate], limit: int) -> list[Candidate]:
        pool = list(candidates)
        if len(pool) <= limit:
            return pool
        return [pool[index] for index in np.sort(self._rng.choice(len(pool), limit, replace=False))]

    def _generate(self, windows: Iterable[Window]) -> Iterator[Candidate]:
        for window, (member, templates) in itertools.product(windows, self._templates.items()):
            recorded = self._action.select_member(self._episode.actions[slice(*window)], member)
            for template in templates[self._find_legal(window, member, len(templates))]:
                is_kept = np.isnan(template)
                actions = np.where(is_kept, recorded, template) if is_kept.any() else template[None]
                if not (actions == recorded).all():
                    yield Candidate(window, actions.astype(recorded.dtype), member)

    def _find_legal(self, window: Window, member: int | None, template_count: int) -> np.ndarray:
        """Return which templates were legal at some step of `window`."""
        spec = self._member_specs[member]
        masks = self._episode.masks
        if masks is None or not spec.is_choice or template_count != spec.choices:
            return np.ones(template_count, bool)
        offset = self._mask_offsets[member]
        return masks[slice(*window), offset : offset + template_count].any(axis=0)


def _list_templates(spec: SpaceSpec, recorded: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the actions that candidates hold, as floats. An entry that is NaN keeps its recorded values."""
    if spec.discrete.any():
        is_enumerable = spec.is_choice and spec.choices <= _MAX_ENUMERATED_CHOICES
        return sample_actions(spec, recorded, rng, every=is_enumerable).astype(float)
    low, high = _compute_useful_range(spec, recorded.reshape(len(recorded), -1))
    neutral = np.where((low < 0) & (high > 0), 0, (low + high) / 2)
    levels = np.array([low, neutral, high])
    if spec.size == 1:
        templates = np.vstack([levels, (levels[:-1] + levels[1:]) / 2])
    elif spec.size <= _MAX_GRID_DIMENSIONS:
        templates = np.array(list(itertools.product(*levels.T)))
    else:
        templates = levels
    if spec.size > 1:
        is_changed = np.eye(spec.size, dtype=bool)
        templates = np.vstack([templates, *(np.where(is_changed, level, np.nan) for level in (low, high))])
    return templates.reshape(-1, *spec.shape)


def _compute_useful_range(spec: SpaceSpec, recorded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds, narrowed to near the recorded actions where they are loose or infinite."""
    margin = np.maximum(np.ptp(recorded, axis=0) / 2, 1.0)
    near_low = recorded.min(axis=0) - margin
    near_high = recorded.max(axis=0) + margin
    # Constant recorded actions say nothing about the scale that matters.
    is_loose = (spec.high - spec.low > 3 * (near_high - near_low)) & (np.ptp(recorded, axis=0) > 0)
    return (
        np.where(is_loose | np.isinf(spec.low), np.maximum(near_low, spec.low), spec.low),
        np.where(is_loose | np.isinf(spec.high), np.minimum(near_high, spec.high), spec.high),
    )
