"""What the planner knows and what it returns. Rates are bytes a second."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Literal, Protocol

import msgspec

from treecast_core.protocol.names import ROOT

MIN_PULLED_CHUNKS = 32  # A smaller file has arrived before a neighbour could help.

Topology = Literal["striped", "binary"]
Tree = dict[str, str]  # Each device's parent. A parent comes before its children, unless they hold the file.


class Node(msgspec.Struct, frozen=True, gc=False):
    id: str
    up: float  # Over its WAN link, which a site shares. 0: it must not relay there.
    down: float = math.inf
    lan_up: float = 0
    limit: float = math.inf  # Its upload limit, over both.
    reachable: bool = True  # From outside its site.
    site: str = ""
    holds: bool = False
    base: bytes = b""
    root_only: bool = False  # Outside its site, only the root can feed it.


@dataclass(frozen=True)
class Network:
    root_up: float
    nodes: list[Node]
    broken: Set[tuple[str, str]] = frozenset()  # (parent, child) edges that must not be used.
    round_trip: float = 0


@dataclass(frozen=True)
class Job:
    size: float  # Bytes that each device has yet to receive.
    chunk_size: float
    topology: Topology = "striped"

    @property
    def is_pulled(self) -> bool:
        """Whether neighbours make up for the trees."""
        return self.topology == "striped" and self.size >= MIN_PULLED_CHUNKS * self.chunk_size


class Plan(msgspec.Struct, frozen=True):
    trees: list[Tree]
    unit: float  # The rate that each edge is planned to carry.
    notes: list[str] = []

    @property
    def rate(self) -> float:
        return self.unit * len(self.trees)

    @property
    def is_star(self) -> bool:
        return all(parent == ROOT for tree in self.trees for parent in tree.values())


def can_link(parent: Node, child: Node) -> bool:
    """Either end may dial."""
    is_apart = parent.id != ROOT and (parent.root_only or child.root_only)
    return ((parent.reachable or child.reachable) and not is_apart) or same_site(parent, child)


class Located(Protocol):
    @property
    def site(self) -> str: ...


def same_site(one: Located | None, other: Located | None) -> bool:
    """None stands for the root, which is in no site."""
    return one is not None and other is not None and one.site != "" and one.site == other.site


def is_fed_inside(node: Node, plan: Plan, nodes: Mapping[str, Node]) -> bool:
    """Whether another device is the gateway of its site."""
    return same_site(node, nodes.get(plan.trees[0][node.id]))


def depths_in(tree: Tree, nodes: Mapping[str, Node]) -> dict[str, int]:
    """How far each device is from one that holds the file."""
    depths: dict[str, int] = {}
    for child, parent in tree.items():
        depths[child] = 0 if nodes[child].holds else depths.get(parent, 0) + 1
    return depths


def children_of(tree: Tree) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {}
    for child, parent in tree.items():
        children.setdefault(parent, []).append(child)
    return children
