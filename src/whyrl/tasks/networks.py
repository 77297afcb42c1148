"""The synthetic networks of the lateral-movement game. Every name in them is only a label."""

from typing import NamedTuple

import numpy as np

SYSTEMS = ("Linux", "Windows")
PORTS = ("SSH", "RDP")
LOCAL_EXPLOITS = ("read shell history", "read recent files", "read key ring", "read event log")

_CHAIN_NODE_VALUE = 100
#: In a random network, a node's credential is on one of this many preceding nodes.
_MAX_CREDENTIAL_DISTANCE = 4
_BLOCKED_CREDENTIAL_PROBABILITY = 0.3


class Credential(NamedTuple):
    """A credential that `node` accepts on `port`, an index into PORTS."""

    node: int
    port: int


class Vulnerability(NamedTuple):
    """A local vulnerability.

    Attributes:
        system: The index into SYSTEMS that the node must run for the exploit to succeed.
        leaks: The credentials that it reveals, together with their nodes.
    """

    system: int
    leaks: tuple[Credential, ...] = ()


class Node(NamedTuple):
    """A host.

    Attributes:
        value: The reward for owning it.
        system: An index into SYSTEMS.
        vulnerabilities: By index into LOCAL_EXPLOITS.
        blocked_ports: The indices into PORTS that its firewall blocks.
    """

    value: int
    system: int
    vulnerabilities: dict[int, Vulnerability]
    blocked_ports: tuple[int, ...] = ()


def build_chain(size: int) -> list[Node]:
    """Return a start node, `size` nodes that alternate between Linux and Windows, and a goal node.

    Each node leaks the next one's credential, and has a second vulnerability that needs the other system.
    """
    nodes = []
    for index in range(size + 2):
        system = 1 - index % 2
        other_system = 1 - system
        leaks = (Credential(index + 1, port=other_system),) if index <= size else ()
        vulnerabilities = {system: Vulnerability(system, leaks), 2 + system: Vulnerability(other_system)}
        nodes.append(Node(_CHAIN_NODE_VALUE if index > 0 else 0, system, vulnerabilities))
    return nodes


def build_random_network(size: int, seed: int) -> list[Node]:
    """Return `size` nodes drawn from `seed`.

    Each node's credential is on an earlier node, so the game can always be won. Some nodes also leak a
    credential for a blocked port.
    """
    rng = np.random.default_rng(seed)
    systems = rng.integers(len(SYSTEMS), size=size).tolist()
    nodes = [Node(int(rng.integers(10, 101)), system, {}, blocked_ports=(1 - system,)) for system in systems]

    def add_leak(credential: Credential, host: int) -> None:
        vulnerabilities = nodes[host].vulnerabilities
        exploit = int(rng.integers(len(LOCAL_EXPLOITS)))
        leaks = vulnerabilities[exploit].leaks if exploit in vulnerabilities else ()
        vulnerabilities[exploit] = Vulnerability(systems[host], (*leaks, credential))

    for index in range(1, size):
        host = int(rng.integers(max(0, index - _MAX_CREDENTIAL_DISTANCE), index))
        add_leak(Credential(index, port=systems[index]), host)
        if rng.random() < _BLOCKED_CREDENTIAL_PROBABILITY:
            add_leak(Credential(index, port=1 - systems[index]), int(rng.integers(size)))
    for node in nodes:
        exploit = int(rng.integers(len(LOCAL_EXPLOITS)))
        node.vulnerabilities.setdefault(exploit, Vulnerability(1 - node.system))
    return nodes
