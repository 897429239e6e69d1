"""Cuts a plan into each device's own place, and tells which places have to be sent."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.fleet.device import Device
from coordinator.planning.model import Job, Network, Node, Plan, children_of, depths_in, is_fed_inside, same_site
from coordinator.planning.neighbours import Neighbours
from coordinator.rounds.round import Round
from treecast_core.protocol.messages import MAX_CHILDREN, Coding, Peer, Place, Route
from treecast_core.protocol.names import ROOT

CODER_MARGIN = 2  # Real weights code more slowly than the sample that measures the coder.
BASES_PER_PLACE = 2
MIN_REPORT_SECONDS = 0.5
REPORTS_PER_SECOND = 500
REPORT_COST_BYTES = 66 * 100  # The root's TCP acknowledgements of reports may take 1% of its uplink.
MAX_RELAY_PARENTS = 3

STRAIGHT_FROM_ROOT = (Route((Peer(ROOT),), (), 1),)


@dataclass(frozen=True)
class RootFacts:
    coder_speed: int
    is_rate_known: bool
    has_file: bool


class Placer:
    def __init__(self, live: Round, network: Network, plan: Plan, root: RootFacts) -> None:
        self._round, self._plan, self._root = live, plan, root
        self._broken = network.broken
        self._stand_ins: dict[str, list[str]] = {}  # By site; under "", those that anyone can dial.
        for holder in () if root.has_file else (node for node in network.nodes if node.holds):
            if holder.site and holder.lan_up:
                self._stand_ins.setdefault(holder.site, []).append(holder.id)
            if holder.up and holder.reachable:
                self._stand_ins.setdefault("", []).append(holder.id)
        self._nodes = {node.id: node for node in network.nodes}
        self._children = [children_of(tree) for tree in self._plan.trees]
        self._depths = [depths_in(tree, self._nodes) for tree in self._plan.trees]
        is_pulled = Job(live.config.size, live.config.chunk_size, live.record.topology).is_pulled
        self._neighbours = Neighbours(network, plan) if is_pulled and not plan.is_star else None
        receivers = sum(not node.holds for node in network.nodes)
        self.report_seconds = max(
            MIN_REPORT_SECONDS, receivers / REPORTS_PER_SECOND, receivers * REPORT_COST_BYTES / network.root_up
        )

    def place(self, device: Device) -> Place:
        live, node = self._round, self._nodes.get(device.id)
        stripes = range(len(self._plan.trees))
        routes = tuple(self._route(node, stripe) for stripe in stripes) if node else STRAIGHT_FROM_ROOT
        pace = min(self._plan.rate, node.down if node else math.inf)
        return Place(
            live.config_sha256,
            live.number,
            live.record.revision,
            device.certificate,
            routes,
            self._codings(device, pace),
            site=device.site,
            metered=device.enrolment.metered,
            reachable=bool(device.facts.reachable),
            report_ms=int(self.report_seconds * 1000),
            rate=int(pace / len(stripes)) if self._root.is_rate_known and node else 0,
            errors_seen=device.facts.errors_seen,
            cancelled=live.is_called_off(device),
            neighbours=self._peers(self._neighbours.of(node), node) if self._neighbours and node else (),
            inside=node is not None and is_fed_inside(node, self._plan, self._nodes),
            channel=live.channel,
            removed_at=device.facts.channels[live.channel].removed_at,
        )

    def _peers(self, names: list[str], seen_from: Node) -> tuple[Peer, ...]:
        members = self._round.members
        return tuple(Peer(name) if name == ROOT else members[name].as_peer_of(members[seen_from.id]) for name in names)

    def children(self, parent: str, stripe: int) -> list[Peer]:
        """Those that `parent` feeds, with addresses for the ones that it should dial."""
        members = self._round.members
        return [
            members[child].as_child_of(members.get(parent))
            for child in self._children[stripe].get(parent, ())
            if not self._nodes[child].holds
        ]

    def _route(self, node: Node, stripe: int) -> Route:
        tree = self._plan.trees[stripe]
        parents = [tree[node.id]]
        grandparent = self._nodes.get(tree.get(parents[0], ROOT))
        if grandparent and _may_feed(grandparent, node) and (grandparent.id, node.id) not in self._broken:
            parents.append(grandparent.id)
        # Where the root has no copy, those that hold the file stand in for it.
        for site in () if node.holds else (node.site, ""):
            parents += self._stand_ins.get(site, [])[:MAX_RELAY_PARENTS]
        names = [name for name in dict.fromkeys(parents) if name != ROOT]
        peers = self._peers([*names[:MAX_RELAY_PARENTS], ROOT], node)
        children = self.children(node.id, stripe)[:MAX_CHILDREN]
        return Route(peers, tuple(children), self._depths[stripe][node.id])

    def _codings(self, device: Device, pace: float) -> tuple[Coding, ...]:
        """On a link that is faster than the coder, only what has not changed is left out."""
        facts = device.facts
        if not (options := [option for option in self._round.record.options if option.coding.id in facts.codings]):
            return ()
        bases = device.channels.bases(self._round.channel)
        usable = [option for option in options if option.coding.base in bases][:BASES_PER_PLACE]
        if min(facts.coder_speed or math.inf, self._root.coder_speed) < CODER_MARGIN * pace:
            return tuple(replace(option.coding, width=0) for option in usable if option.has_unchanged_parts)
        differences = [option.coding for option in usable]
        # Planes alone gain too little to risk on a link that may turn out to be fast.
        planes = [
            option.coding for option in options if not option.coding.base and (self._root.is_rate_known or differences)
        ]
        return (*differences, *planes)


def _may_feed(grandparent: Node, child: Node) -> bool:
    if same_site(grandparent, child):
        return grandparent.lan_up > 0
    return grandparent.up > 0 and grandparent.reachable and not child.root_only


def must_send(old: Place | None, new: Place, *, holds: bool) -> bool:
    """A changed fallback, neighbour, depth or counter is not worth a message."""

    def what_matters(place: Place) -> object:
        if holds:
            routes: object = {child for route in place.routes for child in route.children}
        else:
            edges = [(route.parents[0], route.children) for route in place.routes]
            routes = edges, place.codings, place.reachable, bool(place.neighbours), place.inside
        return routes, place.certificate, place.site, place.metered, place.cancelled, place.removed_at

    return old is None or what_matters(old) != what_matters(new)
