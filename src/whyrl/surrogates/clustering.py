"""Builds the paper's backbone (Liu et al., 2024): cluster each action's states, route them, and recurse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans

from whyrl.surrogates.backbone import ClusteredNode, Node
from whyrl.surrogates.surrogate import Decisions

_MAX_ROWS_PER_ACTION = 5000  # more rows barely move a centre


def cluster_states(
    points: np.ndarray, actions: np.ndarray, counts: Sequence[int] | np.ndarray, rng: np.random.Generator
) -> list[tuple[int, np.ndarray]]:
    """Run k-means on the states of each action (BET equations 4 and 5).

    Args:
        points: The standardised states, of shape (rows, features).
        actions: Their class indices, of shape (rows,).
        counts: The maximum number of clusters for each class.
        rng: Subsamples the rows and seeds k-means.

    Returns:
        The action and the row indices of each cluster.
    """
    clusters = []
    for action in np.unique(actions).tolist():
        rows = rng.permutation(np.flatnonzero(actions == action))[:_MAX_ROWS_PER_ACTION]
        # Rounded, so that states which differ only by floating-point error count as one.
        distinct, inverse, weights = np.unique(
            points[rows].round(4), axis=0, return_inverse=True, return_counts=True
        )
        labels = np.arange(len(distinct))
        if len(distinct) > counts[action]:
            kmeans = KMeans(counts[action], n_init=1, max_iter=20, random_state=int(rng.integers(2**31)))
            labels = kmeans.fit(distinct, sample_weight=weights).labels_
        row_labels = labels[inverse.ravel()]
        clusters += [(action, rows[row_labels == label]) for label in np.unique(labels)]
    return clusters


def compute_node_cost(distances: np.ndarray, actions: np.ndarray) -> float:
    """Return one node's term of BET equation 8: the sum over actions of the logarithm of equation 7.

    Args:
        distances: From each state to the nearest bone of its action, of shape (rows,).
        actions: The class indices, of shape (rows,).
    """
    distance_sums = np.bincount(actions, distances)
    return float(np.log(distance_sums[distance_sums > 0]).sum())


@dataclass
class BackboneBuilder:
    """Builds `ClusteredNode`s. The settings are those of `BET`.

    Attributes:
        cost: Equation 8, accumulated over the nodes built so far.
    """

    class_count: int
    bones_per_action: int
    distance: str
    routing: str
    sigma: float | None
    rng: np.random.Generator
    cost: float = 0.0

    def build_subtree(self, decisions: Decisions, depth: int, fraction: float = 1.0) -> Node:
        """Return a subtree of at most `depth` levels for standardised `decisions`, `fraction` of all rows."""
        states, actions, masks = decisions
        is_pure = actions.min() == actions.max()
        cluster_counts = [1 if is_pure else self.bones_per_action] * self.class_count
        clusters = cluster_states(states, actions, cluster_counts, self.rng)
        bones = np.array([states[rows].mean(axis=0) for _, rows in clusters])
        membership = np.eye(self.class_count)[[action for action, _ in clusters]]
        node = ClusteredNode(bones, membership, self.distance, self.routing, sigma=1.0)
        distances = np.where(membership.T[actions] > 0, node.compute_distances(states), np.inf).min(axis=1)
        node.sigma = self.sigma or float(distances.mean()) or 1.0
        self.cost += fraction * compute_node_cost(distances, actions)
        if depth == 1 or is_pure:
            return node

        routes = node.route(states, masks)
        if routes.min() == routes.max():  # the only child would equal this node
            return node
        for action in np.unique(routes).tolist():
            is_routed = routes == action
            child_fraction = fraction * is_routed.mean()
            node.children[action] = self.build_subtree(decisions.take(is_routed), depth - 1, child_fraction)
        return node
