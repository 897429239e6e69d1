"""Puts devices that are ready into groups, and gives each group its trees. Pure.

A sum takes a broadcast's way backwards, so the same planner serves, with each device's downlink in place of its uplink.
Downlinks are seldom known, but are as fast as uplinks. So a device takes in about one copy, and so does the root for
each group.
"""

import heapq
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.planning import planner
from coordinator.planning.model import Job, Network, Node, Tree
from coordinator.planning.rates import FAR, GUESSED_UP
from treecast_core.protocol.names import ROOT

MAX_GROUP = 250  # A lane of eight bits can count them.
SLOW_SHARE = 1 / 4  # Of the usual uplink. A group goes at its slowest member's pace.


@dataclass(frozen=True, eq=False)
class Group:
    trees: list[Tree]

    @property
    def members(self) -> list[str]:
        return list(self.trees[0])


def alone(name: str) -> Group:
    return Group([{name: ROOT}])


def usual_uplink(network: Network) -> float:
    return statistics.median_high([node.up for node in network.nodes if node.up] or [GUESSED_UP])


def form_groups(network: Network, job: Job, largest: Mapping[str, int]) -> list[Group]:
    """`largest` names the devices, each with the size of the largest group that it may be in."""
    usual, kinds = usual_uplink(network), dict[tuple[int, bool], list[Node]]()
    nodes = [node for node in network.nodes if node.site or not node.root_only]
    for node in nodes:
        kinds.setdefault((largest[node.id], 0 < node.up < SLOW_SHARE * usual), []).append(_reversed(node, usual))
    groups = [alone(name) for name in largest.keys() - {node.id for node in nodes}]
    broken = {edge for parent, child in network.broken for edge in ((parent, child), (child, parent))}
    for (most, _), alike in kinds.items():
        for part in _deal(alike, most):
            groups += _split(planner.plan(Network(usual, part, broken, network.round_trip), job).trees)
    return groups


def _reversed(node: Node, usual: float) -> Node:
    """The group's pace is below every member's uplink, so each can take in a copy. A much faster one takes more."""
    intake = node.up if node.up == 0 or node.up > FAR * usual else usual
    return replace(
        node, up=min(intake, node.down), down=math.inf, lan_up=min(node.lan_up, node.down), limit=math.inf, holds=False
    )


def _deal(nodes: list[Node], most: int) -> list[list[Node]]:
    """Into as few parts as may be. Sites stay together, and each part gets its share of those that can be dialled."""
    sites: dict[object, list[Node]] = {}
    for node in nodes:
        sites.setdefault(node.site or node, []).append(node)
    units = [site[start : start + most] for site in sites.values() for start in range(0, len(site), most)]
    parts: list[list[Node]] = [[] for _ in range(math.ceil(len(nodes) / most))]
    smallest = [(0, number) for number in range(len(parts))]
    for unit in sorted(units, key=lambda unit: (-len(unit), not unit[0].reachable)):
        if smallest[0][0] + len(unit) > most:
            heapq.heappush(smallest, (0, len(parts)))
            parts.append([])
        size, number = smallest[0]
        parts[number] += unit
        heapq.heapreplace(smallest, (size + len(unit), number))
    return [part for part in parts if part]


def _split(trees: list[Tree]) -> Iterator[Group]:
    """Devices that meet only at the root need not share a fate."""
    groups = {name: [name] for name in trees[0]}
    for child, parent in (edge for tree in trees for edge in tree.items()):
        if parent != ROOT and (joined := groups[parent]) is not groups[child]:
            joined += groups[child]
            groups.update(dict.fromkeys(groups[child], joined))
    for members in {id(group): group for group in groups.values()}.values():
        parts = [{name: tree[name] for name in members} for tree in trees]
        yield Group(parts) if len(members) > 1 else alone(members[0])
