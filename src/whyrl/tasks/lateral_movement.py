"""Lateral movement as an abstract game, under the reward rules of Microsoft's CyberBattleSim."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL.ImageDraw import ImageDraw

from whyrl.core.errors import require_count
from whyrl.tasks import networks
from whyrl.tasks.base import BLUE, GRAY, ORANGE, DiagramEnv, draw_graph
from whyrl.tasks.networks import LOCAL_EXPLOITS, PORTS, SYSTEMS, Node

WIN_REWARD = 5000
FIRST_USE_REWARD = 7
NEW_NODE_REWARD = 5
NEW_CREDENTIAL_REWARD = 3
NEW_PROPERTY_REWARD = 2
ACTION_COST = 1
REPEAT_PENALTY = -1
NO_VULNERABILITY_PENALTY = -5
REFUSED_CONNECTION_PENALTY = -10
FAILED_EXPLOIT_PENALTY = -20
FAILED_PROBE_PENALTY = -50


class _Action(NamedTuple):
    name: str
    required_flags: tuple[int, int]  # the action is legal if both are set
    apply: Callable[[], int]  # updates the flags, and returns the reward


class LateralMovement(DiagramEnv):
    """The goal is to own every node, starting from node 0.

    An action is a local exploit on an owned node, a remote probe of a discovered node, or a connection to a
    discovered node with a leaked credential. The observation is a vector of binary flags. The defaults keep
    CyberBattleSim's two reward defects (AIRS section 7.3).

    Args:
        nodes: The network.
        clamp_rewards: Whether negative rewards become zero, so that wasted steps cost nothing.
        pay_owned_probes: Whether the first probe of a node is rewarded even if the node is already owned.
        render_mode: "rgb_array" or None.
    """

    failure = "not terminated"
    critical_window = 1

    def __init__(
        self,
        nodes: list[Node],
        clamp_rewards: bool = True,
        pay_owned_probes: bool = True,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        self.nodes = nodes
        self.clamp_rewards = clamp_rewards
        self.pay_owned_probes = pay_owned_probes
        vulnerabilities = [vulnerability for node in nodes for vulnerability in node.vulnerabilities.values()]
        self.credentials = sorted({leak for vulnerability in vulnerabilities for leak in vulnerability.leaks})

        indices = range(len(nodes))
        self.feature_names: list[str] = []
        self._owned_offset = self._add_flags([f"owns_{node}" for node in indices])
        self._discovered_offset = self._add_flags([f"sees_{node}" for node in indices])
        self._credential_offset = self._add_flags(
            [f"has_key_{node}_{PORTS[port]}" for node, port in self.credentials]
        )
        self._system_offset = self._add_flags([f"knows_system_{node}" for node in indices])
        self._exploit_offset = self._add_flags(
            [f"used_{node}_{exploit}" for node in indices for exploit in range(len(LOCAL_EXPLOITS))]
        )
        self._flags = np.zeros(len(self.feature_names), np.int8)

        self._actions = [action for node in indices for action in self._create_actions(node)]
        self.action_names = tuple(action.name for action in self._actions)
        # Shape (2, actions), so that each row is contiguous for `action_masks`.
        self._required_flags = np.array([action.required_flags for action in self._actions]).T.copy()
        self.observation_space = spaces.MultiBinary(len(self._flags))
        self.action_space = spaces.Discrete(len(self._actions))

    def action_masks(self) -> np.ndarray:
        is_set = self._flags.view(bool)
        return is_set[self._required_flags[0]] & is_set[self._required_flags[1]]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._flags[:] = 0
        self._flags[[self._owned_offset, self._discovered_offset, self._system_offset]] = 1  # node 0
        self._probed_nodes: set[int] = set()
        self._owned_count = 1
        return self._flags.copy(), {"owned": self._owned_count}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        _, (first_flag, second_flag), apply_action = self._actions[action]
        is_legal = self._flags[first_flag] and self._flags[second_flag]
        reward = apply_action() if is_legal else REPEAT_PENALTY
        has_won = self._owned_count == len(self.nodes)
        if has_won:
            reward = WIN_REWARD
        elif self.clamp_rewards:
            reward = max(reward, 0)
        return self._flags.copy(), float(reward), has_won, False, {"owned": self._owned_count}

    def _add_flags(self, names: list[str]) -> int:
        """Append `names` to the observation, and return the index of the first."""
        offset = len(self.feature_names)
        self.feature_names += names
        return offset

    def _create_actions(self, node: int) -> list[_Action]:
        owned = self._owned_offset + node
        discovered = self._discovered_offset + node
        actions = []
        for exploit, name in enumerate(LOCAL_EXPLOITS):
            apply = partial(self._run_exploit, node, exploit)
            actions.append(_Action(f"{name} on node {node}", (owned, owned), apply))
        for system, name in enumerate(SYSTEMS):
            apply = partial(self._run_probe, node, system)
            actions.append(_Action(f"probe node {node} for {name}", (discovered, discovered), apply))
        for index, credential in enumerate(self.credentials):
            name = f"connect to node {node} with the {PORTS[credential.port]} key of node {credential.node}"
            apply = partial(self._connect_to_node, node, credential)
            actions.append(_Action(name, (discovered, self._credential_offset + index), apply))
        return actions

    def _get_exploit_flag(self, node: int, exploit: int) -> int:
        return self._exploit_offset + node * len(LOCAL_EXPLOITS) + exploit

    def _set_flag(self, index: int) -> bool:
        """Set the flag at `index`, and return whether it was unset."""
        was_unset = not self._flags[index]
        self._flags[index] = 1
        return was_unset

    def _run_exploit(self, node: int, exploit: int) -> int:
        vulnerability = self.nodes[node].vulnerabilities.get(exploit)
        if vulnerability is None:
            return NO_VULNERABILITY_PENALTY
        if vulnerability.system != self.nodes[node].system:
            return FAILED_EXPLOIT_PENALTY
        is_first_use = self._set_flag(self._get_exploit_flag(node, exploit))
        reward = FIRST_USE_REWARD if is_first_use else REPEAT_PENALTY
        for credential in vulnerability.leaks:
            if self._set_flag(self._discovered_offset + credential.node):
                reward += NEW_NODE_REWARD
            if self._set_flag(self._credential_offset + self.credentials.index(credential)):
                reward += NEW_CREDENTIAL_REWARD
        return reward - ACTION_COST

    def _run_probe(self, node: int, system: int) -> int:
        if system != self.nodes[node].system:
            return FAILED_PROBE_PENALTY
        is_owned = self._flags[self._owned_offset + node]
        is_rewarded = node not in self._probed_nodes and (self.pay_owned_probes or not is_owned)
        self._probed_nodes.add(node)
        reward = FIRST_USE_REWARD if is_rewarded else REPEAT_PENALTY
        if self._set_flag(self._system_offset + node):
            reward += NEW_PROPERTY_REWARD
        return reward - ACTION_COST

    def _connect_to_node(self, node: int, credential: networks.Credential) -> int:
        if credential.node != node or credential.port in self.nodes[node].blocked_ports:
            return REFUSED_CONNECTION_PENALTY
        if not self._set_flag(self._owned_offset + node):
            return REPEAT_PENALTY
        self._owned_count += 1
        self._set_flag(self._system_offset + node)  # as in CyberBattleSim, ownership reveals the properties
        return self.nodes[node].value

    def _draw_state(self, canvas: ImageDraw) -> str:
        colors = []
        edges = []
        for index, node in enumerate(self.nodes):
            if self._flags[self._owned_offset + index]:
                colors.append(ORANGE)
            else:
                colors.append(BLUE if self._flags[self._discovered_offset + index] else GRAY)
            for exploit, vulnerability in node.vulnerabilities.items():
                if self._flags[self._get_exploit_flag(index, exploit)]:
                    edges += [(index, credential.node) for credential in vulnerability.leaks]
        draw_graph(canvas, colors, edges)
        return f"{self._owned_count} of {len(self.nodes)} nodes owned (orange); blue ones are discovered"


class LateralChain(LateralMovement):
    """Lateral movement along a chain.

    Args:
        size: The number of nodes between the start and the goal.
        **settings: The arguments of `LateralMovement` after `nodes`.
    """

    def __init__(self, size: int = 10, **settings: Any) -> None:
        require_count("size", size)
        super().__init__(networks.build_chain(size), **settings)


class LateralRandom(LateralMovement):
    """Lateral movement in a random network, which is the same in every episode.

    Args:
        size: The number of nodes.
        network_seed: Seeds the network.
        **settings: The arguments of `LateralMovement` after `nodes`.
    """

    def __init__(self, size: int = 14, network_seed: int = 0, **settings: Any) -> None:
        require_count("size", size, minimum=2)
        super().__init__(networks.build_random_network(size, network_seed), **settings)
