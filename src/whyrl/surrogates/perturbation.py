"""Searches for the smallest change to a state that changes the decision (Liu et al., 2024, section 5).

A change's size is its Euclidean norm, with each feature in its own standard deviations. The search runs
along *rays*. A ray starts at the state, or at a copy with other discrete features, and has a direction in
the continuous features.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from whyrl.surrogates.backbone import Node, select_mask_rows
from whyrl.surrogates.state_space import StateSpace

#: (perturbed states, the row of each one's original state) -> whether each decision has changed
FlipTest = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LINE_SEARCH_DISTANCES = 2.0 ** np.arange(-8, 4.5, 0.5)  # standard deviations
_BISECTION_COUNT = 6
_DIRECTION_UPDATE_COUNT = 2
_MAX_RIVAL_COUNT = 3
_CONFIRMED_RAY_COUNT = 4  # per state
_CONFIDENT_PROBABILITY = 0.01  # without an oracle, the original action's probability must fall below this
_FINITE_DIFFERENCE_STEP = 1e-4  # standard deviations
_MIN_PROBABILITY = 1e-300


class Perturbation(NamedTuple):
    """A change to a state that changes the decision.

    Attributes:
        state: The perturbed state, of shape (features,).
        size: The norm of the change, in standard deviations.
        before: The action in the original state.
        after: The action in the perturbed state.
        confirmed: Whether the real agent changed its action, or None if there was no oracle.
    """

    state: np.ndarray
    size: float
    before: Any
    after: Any
    confirmed: bool | None


class _Rays(NamedTuple):
    """The rays of each state are consecutive, and every state has the same number."""

    starts: np.ndarray  # (rays, features)
    directions: np.ndarray  # (rays, features)
    rows: np.ndarray  # (rays,): the index of each ray's original state


def find_first_flip(
    space: StateSpace, starts: np.ndarray, directions: np.ndarray, rows: np.ndarray, is_flipped: FlipTest
) -> tuple[np.ndarray, np.ndarray]:
    """Search along each ray, at geometrically increasing distances and then by bisection.

    Args:
        space: Gives the scale and bounds.
        starts: Of shape (rays, features).
        directions: Of shape (rays, features). Their norms and discrete features are ignored.
        rows: Of shape (rays,), passed on to `is_flipped`.
        is_flipped: Tests whether decisions have changed.

    Returns:
        The first state on each ray whose decision differs (or its start), and whether there is one.
    """
    directions = np.where(space.discrete, 0, directions)
    norms = np.linalg.norm(directions, axis=1, keepdims=True)
    directions = directions / np.where(norms > 0, norms, 1)
    lower = np.zeros(len(starts))
    upper = np.full(len(starts), np.inf)

    def update_brackets(rays: np.ndarray, distances: np.ndarray) -> None:
        if not len(rays):
            return
        flipped = is_flipped(
            space.move_states(starts[rays], directions[rays] * distances[:, None]), rows[rays]
        )
        upper[rays[flipped]] = distances[flipped]
        lower[rays[~flipped]] = distances[~flipped]

    update_brackets(np.arange(len(starts)), np.zeros(len(starts)))
    for distance in _LINE_SEARCH_DISTANCES:
        rays = np.flatnonzero(np.isinf(upper) & (norms[:, 0] > 0))
        update_brackets(rays, np.full(len(rays), distance))
    is_found = np.isfinite(upper)
    rays = np.flatnonzero(is_found & (upper > 0))
    for _ in range(_BISECTION_COUNT):
        update_brackets(rays, (lower[rays] + upper[rays]) / 2)
    return space.move_states(starts, directions * np.where(is_found, upper, 0)[:, None]), is_found


@dataclass
class PerturbationSearch:
    """The search for a batch of states.

    Attributes:
        root: The backbone.
        space: Gives the scale and bounds.
        states: The unstandardised states, of shape (states, features).
        masks: The legal classes, of shape (states, classes), or None.
        actions: The class index that must change, of shape (states,).
    """

    root: Node
    space: StateSpace
    states: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray

    def run(self, is_agent_flipped: FlipTest | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Search on the backbone, and confirm the shortest rays with `is_agent_flipped` if it is given.

        Returns:
            The perturbed states, their sizes (infinite if none was found), and whether each was confirmed.
        """
        rays = self._create_rays()
        ends, sizes = self._search_rays(rays, self._is_flipped)
        for _ in range(_DIRECTION_UPDATE_COUNT):
            # The boundary's normal at a ray's end is the shortest direction, if the boundary is flat.
            normals = self._compute_descent_directions(ends, rays.rows)
            new_ends, new_sizes = self._search_rays(rays._replace(directions=normals), self._is_flipped)
            is_shorter = new_sizes < sizes
            rays.directions[is_shorter] = normals[is_shorter]
            ends[is_shorter] = new_ends[is_shorter]
            sizes[is_shorter] = new_sizes[is_shorter]

        state_indices = np.arange(len(self.states))
        ranked_rays = np.argsort(sizes.reshape(len(self.states), -1), axis=1, kind="stable")
        ranked_rays += ranked_rays.shape[1] * state_indices[:, None]
        selected = ranked_rays if self.space.discrete.all() else ranked_rays[:, :_CONFIRMED_RAY_COUNT]
        selected_rays = _Rays._make(array[selected.ravel()] for array in rays)
        confirmed_ends, confirmed_sizes = self._search_rays(
            selected_rays, is_agent_flipped or self._is_confidently_flipped
        )
        best = confirmed_sizes.reshape(selected.shape).argmin(axis=1) + selected.shape[1] * state_indices
        is_confirmed = np.isfinite(confirmed_sizes[best])
        shortest = ranked_rays[:, 0]
        return (
            np.where(is_confirmed[:, None], confirmed_ends[best], ends[shortest]),
            np.where(is_confirmed, confirmed_sizes[best], sizes[shortest]),
            is_confirmed,
        )

    def _create_rays(self) -> _Rays:
        """Return rays down the gradient from each discrete neighbour, and rays toward rival actions."""
        state_indices = np.arange(len(self.states))
        neighbors = self.space.find_neighbors(self.states, 64 if self.space.discrete.all() else 4)
        starts = np.concatenate([self.states[:, None], neighbors], axis=1)
        rows = np.repeat(state_indices, starts.shape[1])
        directions = self._compute_descent_directions(starts.reshape(len(rows), -1), rows).reshape(
            starts.shape
        )

        points = self.space.standardize(self.states)
        rivals_by_rank = self._rank_rivals(points).T
        # The paper's direction: toward the closest bone of a rival action.
        rival_directions = [
            self.root.bones[self.root.find_closest_bones(points, rivals)] - points
            for rivals in rivals_by_rank
        ]
        if rival_directions:  # the paper's form has flat regions, where the gradient is zero
            has_gradient = directions.any(axis=2, keepdims=True)
            directions = np.where(has_gradient, directions, rival_directions[0][:, None])
        for rivals in rivals_by_rank:
            rival_directions.append(self._compute_descent_directions(self.states, state_indices, rivals))

        rival_starts = np.repeat(self.states[:, None], len(rival_directions), axis=1)
        starts = np.concatenate([starts, rival_starts], axis=1)
        directions = np.concatenate([directions, *(item[:, None] for item in rival_directions)], axis=1)
        rows = np.repeat(state_indices, starts.shape[1])
        return _Rays(starts.reshape(len(rows), -1), directions.reshape(len(rows), -1), rows)

    def _rank_rivals(self, points: np.ndarray) -> np.ndarray:
        """Return the most probable other actions at the root, of shape (states, rivals)."""
        posterior = self.root.compute_posterior(points, self.masks)
        posterior[np.arange(len(points)), self.actions] = -1
        rival_count = min(_MAX_RIVAL_COUNT, posterior.shape[1] - 1)
        return np.argsort(-posterior, axis=1, kind="stable")[:, :rival_count]

    def _search_rays(self, rays: _Rays, is_flipped: FlipTest) -> tuple[np.ndarray, np.ndarray]:
        """Return the first flipped state on each ray, and its size, which is infinite if there is none."""
        ends, is_found = find_first_flip(self.space, rays.starts, rays.directions, rays.rows, is_flipped)
        sizes = np.linalg.norm((ends - self.states[rays.rows]) / self.space.scale, axis=1)
        return ends, np.where(is_found, sizes, np.inf)

    def _infer_posterior(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.root.infer(self.space.standardize(states), select_mask_rows(self.masks, rows))

    def _is_flipped(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._infer_posterior(states, rows).argmax(axis=1) != self.actions[rows]

    def _is_confidently_flipped(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        probabilities = self._infer_posterior(states, rows)[np.arange(len(rows)), self.actions[rows]]
        return probabilities < _CONFIDENT_PROBABILITY

    def _compute_margins(self, states: np.ndarray, rows: np.ndarray, rivals: np.ndarray | None) -> np.ndarray:
        """Return the log-odds of the original action against `rivals`, by default the best other action."""
        log_posterior = np.log(self._infer_posterior(states, rows) + _MIN_PROBABILITY)
        indices = np.arange(len(rows))
        original = log_posterior[indices, self.actions[rows]]
        log_posterior[indices, self.actions[rows]] = np.log(_MIN_PROBABILITY)
        return original - (log_posterior.max(axis=1) if rivals is None else log_posterior[indices, rivals])

    def _compute_descent_directions(
        self, states: np.ndarray, rows: np.ndarray, rivals: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the negative gradient of the margin, unnormalised, by finite differences."""
        margins = self._compute_margins(states, rows, rivals)
        directions = np.zeros_like(states)
        for feature in np.flatnonzero(~self.space.discrete):
            shifted = states.copy()
            shifted[:, feature] += _FINITE_DIFFERENCE_STEP * self.space.scale[feature]
            directions[:, feature] = margins - self._compute_margins(shifted, rows, rivals)
        return directions
