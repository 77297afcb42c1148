"""An abstract game on synthetic call graphs: edit one until a trained detector no longer flags it.

A graph is a matrix of shape (MAX_NODE_COUNT, MAX_NODE_COUNT). Entry [u, v] is 1 if node u calls node v, and
the diagonal marks the nodes that exist. No application is read or written.
"""

from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL.ImageDraw import ImageDraw

from whyrl.tasks.base import BLUE, GRAY, ORANGE, DiagramEnv, draw_graph

#: The first nodes are the sensitive ones, whose centralities the detector observes.
SENSITIVE_COUNT = 6
INITIAL_NODE_COUNT = 24
MAX_NODE_COUNT = 36
ADD_EDGE, REROUTE, ADD_NODE, REMOVE_NODE = range(4)
KATZ_ALPHA = 0.1
#: The number of random locations that are tried for each edit.
_CANDIDATE_COUNT = 4
_NEIGHBOR_COUNT = 5
_EXAMPLES_PER_CLASS = 200
_ORDINARY_CALL_RATE = 0.15
#: The probability that a node calls each sensitive node. Row 0 is for benign graphs. The others are for
#: three flagged families, which need calls removed, added, or both.
_SENSITIVE_CALL_RATES = np.repeat(
    [[0.15, 0.45], [0.65, 0.45], [0.15, 0.05], [0.6, 0.1]], SENSITIVE_COUNT // 2, axis=1
)


def generate_graph(flagged: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a random acyclic graph: from a flagged family if `flagged`, and otherwise a benign one."""
    family = rng.integers(1, len(_SENSITIVE_CALL_RATES)) if flagged else 0
    ordinary_count = INITIAL_NODE_COUNT - SENSITIVE_COUNT
    sensitive_rates = _SENSITIVE_CALL_RATES[family] * rng.uniform(0.7, 1.3, SENSITIVE_COUNT)
    rates = np.concatenate([sensitive_rates, np.full(ordinary_count, _ORDINARY_CALL_RATE)])
    calls = np.zeros((MAX_NODE_COUNT, MAX_NODE_COUNT))
    calls[SENSITIVE_COUNT:INITIAL_NODE_COUNT, :INITIAL_NODE_COUNT] = (
        rng.random((ordinary_count, INITIAL_NODE_COUNT)) < rates
    )
    return np.tril(calls, -1) + np.diag(np.arange(MAX_NODE_COUNT) < INITIAL_NODE_COUNT)


def compute_centralities(graphs: np.ndarray) -> np.ndarray:
    """Return the degree centrality of each sensitive node, followed by its normalized Katz centrality.

    Args:
        graphs: Shape (..., MAX_NODE_COUNT, MAX_NODE_COUNT).

    Returns:
        Shape (..., 2 * SENSITIVE_COUNT).
    """
    identity = np.eye(MAX_NODE_COUNT)
    exists = np.diagonal(graphs, axis1=-2, axis2=-1)
    callers = np.swapaxes(graphs, -1, -2) * (1 - identity)
    degree = callers[..., :SENSITIVE_COUNT, :].sum(axis=-1) / (exists.sum(axis=-1, keepdims=True) - 1)
    katz = np.linalg.solve(identity - KATZ_ALPHA * callers, exists[..., None])[..., 0]
    normalized_katz = katz[..., :SENSITIVE_COUNT] / np.linalg.norm(katz, axis=-1, keepdims=True)
    return np.concatenate([degree, normalized_katz], axis=-1)


class Detector:
    """A nearest-neighbor classifier over centralities, fitted on graphs of both classes drawn from `rng`.

    Attributes:
        scale: The standard deviation of each feature.
        examples: The training features divided by `scale`, the benign graphs first.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._labels = np.repeat([False, True], _EXAMPLES_PER_CLASS)
        features = compute_centralities(np.array([generate_graph(label, rng) for label in self._labels]))
        self.scale = features.std(axis=0)
        self.examples = features / self.scale

    def is_flagged(self, features: np.ndarray) -> bool:
        """Return the majority label of the examples nearest to one graph's `features`."""
        nearest = np.argpartition(self._compute_squared_distances(features), _NEIGHBOR_COUNT)
        return bool(self._labels[nearest[:_NEIGHBOR_COUNT]].mean() > 0.5)

    def compute_anomaly_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the squared distance from each row of `features` to the nearest benign example."""
        return self._compute_squared_distances(features)[..., :_EXAMPLES_PER_CLASS].min(axis=-1)

    def _compute_squared_distances(self, features: np.ndarray) -> np.ndarray:
        points = features / self.scale
        return (
            (points**2).sum(axis=-1, keepdims=True)
            - 2 * points @ self.examples.T
            + (self.examples**2).sum(axis=1)
        )


@cache
def get_detector() -> Detector:
    """Return the detector that every episode uses."""
    return Detector(np.random.default_rng(0))


class GraphMutation(DiagramEnv):
    """The action is the kind of edit. Of a few random locations, the one nearest a benign graph is edited.

    The reward is equation 9 of AIRS: 1 for passing the detector, and otherwise minus the number of edges
    and nodes changed. An illegal edit changes nothing and costs 1.
    """

    feature_names = tuple(f"{kind}_{node}" for kind in ("degree", "katz") for node in range(SENSITIVE_COUNT))
    action_names = ("add edge", "reroute", "add node", "remove node")
    failure = "not terminated or return < -60"  # still flagged, or too many changes

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(0, 1, (2 * SENSITIVE_COUNT,), np.float32)
        self.action_space = spaces.Discrete(len(self.action_names))

    def action_masks(self) -> np.ndarray:
        return np.array([len(locations) > 0 for locations in self._locations_by_action])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        while True:
            graph = generate_graph(flagged=True, rng=self.np_random)
            features = compute_centralities(graph)
            if get_detector().is_flagged(features):
                self._set_graph(graph, features)
                return features.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # Every action consumes the same draws, so that a branch gets the same noise at later steps.
        draws = self.np_random.random((_CANDIDATE_COUNT, 2))
        locations = self._locations_by_action[action]
        if not len(locations):
            return self._features.astype(np.float32), -1.0, False, False, {}
        graphs = np.array(
            [
                self._apply_edit(action, locations[int(location_draw * len(locations))], reroute_draw)
                for location_draw, reroute_draw in draws
            ]
        )
        features = compute_centralities(graphs)
        best = get_detector().compute_anomaly_scores(features).argmin()
        has_passed = not get_detector().is_flagged(features[best])
        reward = 1.0 if has_passed else -float(np.sum(graphs[best] != self.graph))
        self._set_graph(graphs[best], features[best])
        return self._features.astype(np.float32), reward, has_passed, False, {}

    def _set_graph(self, graph: np.ndarray, features: np.ndarray) -> None:
        """Make `graph` the state, and list the edges or nodes at which each action can apply."""
        self.graph = graph
        self._features = features
        exists = np.diagonal(graph) > 0
        nodes = SENSITIVE_COUNT + np.flatnonzero(exists[SENSITIVE_COUNT:])
        self._ordinary_nodes = nodes

        def list_edges(is_selected: np.ndarray) -> np.ndarray:
            rows, callees = np.nonzero(is_selected)
            return np.column_stack([nodes[rows], callees])

        calls_sensitive = graph[nodes, :SENSITIVE_COUNT] != 0
        has_spare_nodes = len(nodes) > 2
        self._locations_by_action = (
            list_edges(~calls_sensitive),  # ADD_EDGE
            list_edges(calls_sensitive) if has_spare_nodes else (),  # REROUTE
            () if exists.all() else nodes,  # ADD_NODE
            nodes if has_spare_nodes else (),  # REMOVE_NODE
        )

    def _apply_edit(self, action: int, location: Any, reroute_draw: float) -> np.ndarray:
        """Return an edited copy of the graph, in which each remaining caller still reaches its callees."""
        graph = self.graph.copy()
        if action == ADD_EDGE:
            caller, callee = location
            graph[caller, callee] = 1
        elif action == REROUTE:
            caller, callee = location
            others = self._ordinary_nodes[self._ordinary_nodes != caller]
            intermediate = others[int(reroute_draw * len(others))]
            graph[caller, callee] = 0
            graph[caller, intermediate] = 1
            graph[intermediate, callee] = 1
        elif action == ADD_NODE:
            new_node = np.diagonal(graph).argmin()
            graph[new_node, new_node] = 1
            graph[location, new_node] = 1
        else:  # REMOVE_NODE: its callers inherit its callees
            graph = np.maximum(graph, np.outer(graph[:, location], graph[location]))
            graph[location] = 0
            graph[:, location] = 0
        return graph

    def _draw_state(self, canvas: ImageDraw) -> str:
        is_flagged = get_detector().is_flagged(self._features)
        colors: list[str | None] = [GRAY if exists else None for exists in np.diagonal(self.graph)]
        colors[:SENSITIVE_COUNT] = [ORANGE if is_flagged else BLUE] * SENSITIVE_COUNT
        draw_graph(canvas, colors, np.argwhere(self.graph).tolist())
        return f"The detector {'flags' if is_flagged else 'passes'} this graph; sensitive nodes are coloured"
