"""Describes each bone by a recorded step and the decisions that it covers (Liu et al., 2024, section 5)."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from whyrl.surrogates.backbone import Node
from whyrl.surrogates.state_space import StateSpace
from whyrl.surrogates.surrogate import Decisions

_MAX_TRAIT_COUNT = 3
_MAX_CONTRAST_ROWS = 3000
_MIN_COVERAGE_FOR_TRAITS = 1e-4  # as a fraction of the decisions


class FeatureRange(NamedTuple):
    """The 10th and 90th percentiles of one feature, over the decisions that a bone covers."""

    feature: int
    low: float
    high: float


class Bone(NamedTuple):
    """A prototype state of one action.

    Attributes:
        action: The action that it represents.
        row: The index, in the fitted states, of the nearest recorded step.
        state: That step's state, of shape (features,).
        share: The fraction of recorded decisions that it covers.
        agreement: The fraction of those in which the agent took `action`. None if it covers none.
        traits: The feature ranges that best separate those decisions from other actions', best first.
    """

    action: Any
    row: int
    state: np.ndarray
    share: float
    agreement: float | None
    traits: list[FeatureRange]


class PathStep(NamedTuple):
    """One node on a state's path through the backbone.

    Attributes:
        action: The action that the state is routed to, or at the last node the decision.
        posterior: The node's probabilities, of shape (classes,).
        bone: The index in `BET.bones_` of that action's closest bone.
        distance: The distance to that bone.
    """

    action: Any
    posterior: np.ndarray
    bone: int
    distance: float


def index_bones(root: Node) -> dict[Node, int]:
    """Return the index of each node's first bone, with bones numbered in pre-order."""
    offsets = {}
    bone_count = 0
    for node in root.walk():
        offsets[node] = bone_count
        bone_count += len(node.bones)
    return offsets


def describe_bones(root: Node, space: StateSpace, recorded: Decisions) -> list[Bone]:
    """Return the bones of the backbone `root` in pre-order, with class indices as actions.

    Args:
        root: The fitted backbone.
        space: Standardises the states.
        recorded: The unstandardised decisions that the bones describe.
    """
    points = space.standardize(recorded.states)
    positions = np.concatenate([node.bones for node in root.walk()])
    actions = np.concatenate([node.actions for node in root.walk()])
    example_rows = _find_example_rows(positions, actions, points, recorded.actions)
    covering_bones = _find_covering_bones(root, points, recorded.masks)
    boundaries = np.cumsum(np.bincount(covering_bones, minlength=len(actions)))[:-1]
    rows_by_bone = np.split(np.argsort(covering_bones, kind="stable"), boundaries)
    sample = recorded.subsample(_MAX_CONTRAST_ROWS)

    bones = []
    for action, example_row, rows in zip(actions.tolist(), example_rows.tolist(), rows_by_bone, strict=True):
        agreement = float(np.mean(recorded.actions[rows] == action)) if len(rows) else None
        traits = []
        if len(rows) > _MIN_COVERAGE_FOR_TRAITS * len(points):
            traits = _select_traits(recorded.states[rows], sample.states[sample.actions != action], space)
        state = recorded.states[example_row].copy()
        bones.append(Bone(action, example_row, state, len(rows) / len(points), agreement, traits))
    return bones


def _find_covering_bones(root: Node, points: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return for each point the closest bone of the predicted action, in its terminal node."""
    offsets = index_bones(root)
    covering_bones = np.empty(len(points), int)
    for node, rows, row_masks in root.iter_terminal_nodes(points, masks):
        predicted = node.compute_posterior(points[rows], row_masks).argmax(axis=1)
        covering_bones[rows] = offsets[node] + node.find_closest_bones(points[rows], predicted)
    return covering_bones


def _find_example_rows(
    bones: np.ndarray, bone_actions: np.ndarray, points: np.ndarray, point_actions: np.ndarray
) -> np.ndarray:
    """Return for each bone the nearest point with its action, or with any action if no point has it."""
    example_rows = np.empty(len(bones), int)
    for action in np.unique(bone_actions):
        rows = np.flatnonzero(point_actions == action)
        if not len(rows):
            rows = np.arange(len(points))
        has_action = bone_actions == action
        example_rows[has_action] = rows[pairwise_distances_argmin(bones[has_action], points[rows])]
    return example_rows


def _select_traits(covered: np.ndarray, others: np.ndarray, space: StateSpace) -> list[FeatureRange]:
    """Greedily select the ranges of the `covered` states that exclude most of the remaining `others`."""
    low, high = np.percentile(covered, [10, 90], axis=0, method="nearest")
    is_outside = (others < low) | (others > high)
    # Below 1, so that it only breaks ties, in favour of narrow ranges. -inf excludes a feature.
    tie_breakers = np.where(space.varies, 1 / (2 + (high - low) / space.scale), -np.inf)
    traits = []
    for _ in range(min(_MAX_TRAIT_COUNT, space.varies.sum())):
        feature = int(np.argmax(is_outside.sum(axis=0) + tie_breakers))
        traits.append(FeatureRange(feature, float(low[feature]), float(high[feature])))
        tie_breakers[feature] = -np.inf
        is_outside = is_outside[~is_outside[:, feature]]
        if not len(is_outside):
            break
    return traits
