"""Draws the neighbours from which each device pulls late chunks. A link serves both of its ends."""

import math
import zlib
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from coordinator.planning.model import Network, Node, Plan, is_fed_inside
from treecast_core.protocol.names import ROOT

DRAWS = 3
MAX_DRAWS = 8
ROOT_NEIGHBOURS = 48
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # Steps of this size spread the draws evenly.


class Neighbours:
    """As in the trees, a site is one node to the outside, its gateway. So each chunk still enters it once."""

    def __init__(self, network: Network, plan: Plan) -> None:
        nodes = {node.id: node for node in network.nodes}
        self._broken = network.broken
        self._outer = {node.id for node in network.nodes if not is_fed_inside(node, plan, nodes)}
        outer = [node for node in network.nodes if node.id in self._outer]
        self._wan = _Urn([node for node in outer if node.reachable], lambda node: node.up)
        sites: dict[str, list[Node]] = {}
        for node in network.nodes:
            if node.site:
                sites.setdefault(node.site, []).append(node)
        self._lans = {site: _Urn(members, lambda node: node.lan_up) for site, members in sites.items()}
        best = sorted(outer, key=lambda node: -node.up)[:ROOT_NEIGHBOURS]
        first_hop = (child for tree in plan.trees for child, parent in tree.items() if parent == ROOT)
        self._near_root = {*(node.id for node in best), *first_hop}

    def of(self, node: Node) -> list[str]:
        """Those that it dials. Nobody can draw a device behind NAT, so a fast one draws more."""
        names = []
        if node.id in self._outer and not node.root_only:
            share = 0 if node.reachable else node.up / self._wan.mean_weight
            names = self._wan.draw(node.id, min(MAX_DRAWS, round(DRAWS * (1 + share))))
            if node.id in self._near_root and self._wan.size:
                names.append(ROOT)
        if node.site:
            names += self._lans[node.site].draw(node.id, DRAWS)
        return [name for name in dict.fromkeys(names) if (name, node.id) not in self._broken]


class _Urn:
    """Draws follow from the device's name, so that the next round finds the same links open."""

    def __init__(self, nodes: list[Node], weight: Callable[[Node], float]) -> None:
        self._nodes = [node for node in nodes if weight(node)]
        self._ends = list(accumulate(map(weight, self._nodes)))
        self.size = len(self._nodes)
        self.mean_weight = self._ends[-1] / self.size if self.size else math.inf

    def draw(self, name: str, count: int) -> list[str]:
        drawn: dict[str, None] = {}
        point = zlib.crc32(name.encode()) / 2**32
        for _ in range(2 * count if self.size else 0):
            point = (point + GOLDEN_RATIO) % 1
            other = self._nodes[bisect_right(self._ends, point * self._ends[-1])].id
            if other != name and len(drawn) < count:
                drawn[other] = None
        return list(drawn)
