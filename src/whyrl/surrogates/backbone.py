"""BET's tree, the backbone (Liu et al., 2024, section 3).

A node holds a few prototype states, its *bones*, for each action, and at most one child per action.

In this module, `states` are standardised and have shape (states, features), and actions are class indices.
`masks` has shape (states, actions) and is True for a legal action, or is None if all are legal.
The class names and fields of the nodes are keys in saved BET files, and must not change.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

#: SciPy's name for each value of `BET.distance`.
DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock", "chebyshev": "chebyshev", "cosine": "cosine"}
ROUTINGS = ("mean", "kernel")
_CHUNK_SIZE = 512  # rows, so that their distances to every bone stay in the CPU cache
_MIN_LOG_KERNEL = -600.0  # avoids subnormal numbers, whose arithmetic is slow


def compute_mean_distances(distances: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Return the mean of (states, bones) `distances` over each action's bones (BET equation 6)."""
    return distances @ membership / membership.sum(axis=0).clip(1)


def compute_kernel_sums(distances: np.ndarray, membership: np.ndarray, sigma: float) -> np.ndarray:
    """Return the sum of Gaussian kernels of width `sigma` over each action's bones (BET equations 9, 10)."""
    return np.exp(-0.5 * (distances / sigma) ** 2) @ membership


@dataclass(eq=False)
class Node(ABC):
    """A node of the backbone, and the root of its subtree.

    Attributes:
        bones: The prototype states, of shape (bones, features).
        membership: Each bone's action, one-hot encoded, of shape (bones, actions).
        children: The subtree for the states that are routed to each action.
    """

    bones: np.ndarray
    membership: np.ndarray
    children: dict[int, Node] = field(default_factory=dict, kw_only=True)

    @property
    def actions(self) -> np.ndarray:
        """Each bone's action, of shape (bones,)."""
        return self.membership.argmax(axis=1)

    @abstractmethod
    def compute_distances(self, states: np.ndarray) -> np.ndarray:
        """Return the distances, of shape (states, bones)."""

    @abstractmethod
    def compute_posterior(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return this node's (states, actions) probabilities. Each mask must allow one of its actions."""

    def compute_closeness(self, states: np.ndarray) -> np.ndarray:
        """Return (states, bones) scores, which are highest for the bone that contributes most."""
        return -self.compute_distances(states)

    def find_closest_bones(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return for each state the index of the closest bone of its entry in `actions`."""
        has_action = self.membership.T[actions] > 0
        return np.where(has_action, self.compute_closeness(states), -np.inf).argmax(axis=1)

    def route(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the action whose child each state goes to."""
        return self.compute_posterior(states, masks).argmax(axis=1)

    def walk(self) -> Iterator[Node]:
        """Yield the nodes of the subtree in pre-order."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def iter_terminal_nodes(
        self, states: np.ndarray, masks: np.ndarray | None, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Node, np.ndarray, np.ndarray | None]]:
        """Yield (node, rows, their masks) for each chunk of states that end at the same node.

        A state descends until its action has no child, or that child has no legal action for it.
        `rows` selects the states, by default all.
        """
        if rows is None:
            rows = np.arange(len(states))
        if self.children and len(rows):
            routes = np.concatenate(
                [self.route(states[chunk], select_mask_rows(masks, chunk)) for chunk in _split_rows(rows)]
            )
            is_terminal = np.ones(len(rows), bool)
            for action, child in self.children.items():
                is_routed = routes == action
                if masks is not None:
                    is_routed &= masks[rows][:, child.actions].any(axis=1)
                is_terminal &= ~is_routed
                yield from child.iter_terminal_nodes(states, masks, rows[is_routed])
            rows = rows[is_terminal]
        for chunk in _split_rows(rows):
            yield self, chunk, select_mask_rows(masks, chunk)

    def infer(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the (states, actions) posterior at each state's terminal node."""
        posterior = np.empty((len(states), self.membership.shape[1]))
        for node, rows, row_masks in self.iter_terminal_nodes(states, masks):
            posterior[rows] = node.compute_posterior(states[rows], row_masks)
        return posterior

    def serialize(self, arrays: dict[str, np.ndarray], prefix: str = "node") -> dict[str, Any]:
        """Return the subtree as JSON, and add its arrays to `arrays` under keys that start with `prefix`."""
        settings = {}
        array_names = []
        for node_field in fields(self):
            value = getattr(self, node_field.name)
            if isinstance(value, np.ndarray):
                array_names.append(node_field.name)
                arrays[f"{prefix}/{node_field.name}"] = value
            elif node_field.name != "children":
                settings[node_field.name] = value
        children = {
            action: child.serialize(arrays, f"{prefix}.{action}") for action, child in self.children.items()
        }
        return {
            "kind": type(self).__name__,
            "settings": settings,
            "arrays": array_names,
            "children": children,
        }

    @staticmethod
    def deserialize(tree: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "node") -> Node:
        """Return the subtree for which `serialize` gave `tree` and `arrays`."""
        node_classes: dict[str, type[Node]] = {"ClusteredNode": ClusteredNode, "RefinedNode": RefinedNode}
        node_arrays = {name: arrays[f"{prefix}/{name}"] for name in tree["arrays"]}
        node = node_classes[tree["kind"]](**tree["settings"], **node_arrays)
        for action, child in tree["children"].items():
            node.children[int(action)] = Node.deserialize(child, arrays, f"{prefix}.{action}")
        return node


@dataclass(eq=False)
class ClusteredNode(Node):
    """The paper's node: its bones are cluster centres, under one fixed distance.

    Attributes:
        distance: A key of `DISTANCES`.
        routing: "mean" routes by the mean distance (equation 6), and "kernel" by the posterior.
        sigma: The width of the Gaussian kernels.
    """

    distance: str
    routing: str
    sigma: float

    def compute_distances(self, states: np.ndarray) -> np.ndarray:
        distances = cdist(states, self.bones, DISTANCES[self.distance])
        return np.nan_to_num(distances, nan=1.0)  # the cosine distance of a zero vector is NaN

    def compute_posterior(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        kernel_sums = compute_kernel_sums(self.compute_distances(states), self.membership, self.sigma)
        return softmax(np.where(self._mask_absent_actions(masks), kernel_sums, -np.inf), axis=1)

    def route(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if self.routing == "kernel":
            return super().route(states, masks)
        mean_distances = compute_mean_distances(self.compute_distances(states), self.membership)
        return np.where(self._mask_absent_actions(masks), mean_distances, np.inf).argmin(axis=1)

    def _mask_absent_actions(self, masks: np.ndarray | None) -> np.ndarray:
        has_bones = self.membership.sum(axis=0) > 0
        return has_bones if masks is None else has_bones & masks


@dataclass(eq=False)
class RefinedNode(Node):
    """A node in which each bone has its own metric and weight.

    A bone's kernel is exp(log_weight - distance² / 2), where distance is the norm of
    metric @ ((state - bone) @ projection). An action's probability is its fraction of the sum of kernels.

    Attributes:
        projection: Of shape (features, dimensions).
        metrics: Of shape (bones, dimensions, dimensions).
        log_weights: Of shape (bones,).
    """

    projection: np.ndarray
    metrics: np.ndarray
    log_weights: np.ndarray

    def __post_init__(self) -> None:
        # A squared distance is a quadratic form in homogeneous coordinates, so it is linear in their pairwise
        # products. One matrix product then gives the distances to all bones.
        centers = (self.bones @ self.projection)[..., None]
        affine_maps = np.concatenate([self.metrics, -self.metrics @ centers], axis=2)
        quadratic_forms = affine_maps.transpose(0, 2, 1) @ affine_maps
        self._pairs = np.triu_indices(affine_maps.shape[2])
        rows, columns = self._pairs
        self._distance_coefficients = (quadratic_forms[:, rows, columns] * np.where(rows == columns, 1, 2)).T
        self._log_kernel_coefficients = -0.5 * self._distance_coefficients
        self._log_kernel_coefficients[-1] += self.log_weights  # the last product is the constant 1

    def compute_distances(self, states: np.ndarray) -> np.ndarray:
        return np.sqrt((self._compute_products(states) @ self._distance_coefficients).clip(0))

    def compute_closeness(self, states: np.ndarray) -> np.ndarray:
        """Return the logarithm of each kernel."""
        return self._compute_products(states) @ self._log_kernel_coefficients

    def compute_posterior(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        log_kernels = self.compute_closeness(states)
        if masks is not None:
            log_kernels[~masks[:, self.actions]] = -np.inf
        log_kernels -= log_kernels.max(axis=1, keepdims=True)
        np.maximum(log_kernels, _MIN_LOG_KERNEL, out=log_kernels)
        kernel_sums = np.exp(log_kernels, out=log_kernels) @ self.membership
        if masks is not None:
            kernel_sums *= masks
        return kernel_sums / kernel_sums.sum(axis=1, keepdims=True)

    def _compute_products(self, states: np.ndarray) -> np.ndarray:
        points = np.ones((len(states), self.projection.shape[1] + 1))
        points[:, :-1] = states @ self.projection
        return points.take(self._pairs[0], axis=1) * points.take(self._pairs[1], axis=1)


def select_mask_rows(masks: np.ndarray | None, rows: Any) -> np.ndarray | None:
    """Return `masks[rows]`, or None if `masks` is None."""
    return None if masks is None else masks[rows]


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE)]
