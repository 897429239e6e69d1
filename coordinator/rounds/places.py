"""Cuts a plan into each device's own place, and tells which places have to be sent."""

import math

from coordinator.fleet.device import Device
from coordinator.planning.model import Network, Node, children_of, depths_in, same_site
from coordinator.planning.rates import Gauge
from coordinator.rounds.round import Round
from treecast_core.protocol.messages import MAX_CHILDREN, Coding, Peer, Place, Route
from treecast_core.protocol.names import ROOT
from treecast_core.relay.sending.outlet import PACED_BELOW, PACING_FACTOR

CODER_MARGIN = 2  # Real weights code more slowly than the sample that measures the coder.
BASES_PER_PLACE = 2
MIN_PROBED_BYTES = 512 << 10
FREE_PROBE_SECONDS = 10  # In a round this long, a probe costs next to nothing.
STALE_ROUNDS = 10
SLOWED = 0.6
MIN_REPORT_SECONDS = 0.5
REPORTS_PER_SECOND = 500
REPORT_COST_BYTES = 66 * 100  # Each report costs the root a TCP acknowledgement; together they get 1% of its uplink.
RATE_DROP = 3

STRAIGHT_FROM_ROOT = (Route((Peer(ROOT),), (), 1),)


class Placer:
    def __init__(self, live: Round, network: Network, root_coder_speed: int, *, rates_known: bool) -> None:
        self._round, self._root_coder_speed, self._rates_known = live, root_coder_speed, rates_known
        self._plan, self._broken = live.record.plan, network.broken
        self._nodes = {node.id: node for node in network.nodes}
        self._children = [children_of(tree) for tree in self._plan.trees]
        self._depths = [depths_in(tree, self._nodes) for tree in self._plan.trees]
        receivers = sum(not node.holds for node in network.nodes)
        self.report_seconds = max(
            MIN_REPORT_SECONDS, receivers / REPORTS_PER_SECOND, receivers * REPORT_COST_BYTES / network.root_up
        )

    def place(self, device: Device, *, may_probe: bool) -> Place:
        live, node = self._round, self._nodes.get(device.id)
        stripes = range(len(self._plan.trees))
        routes = tuple(self._route(node, stripe) for stripe in stripes) if node else STRAIGHT_FROM_ROOT
        pace = min(self._plan.unit * len(stripes), node.down if node else math.inf)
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
            probe=may_probe and node is not None and not node.holds and self._probe_pays(device, routes, pace),
            report_ms=int(self.report_seconds * 1000),
            rate=int(pace / len(stripes)) if self._rates_known and node else 0,
            errors_seen=device.facts.errors_seen,
            cancelled=live.record.cancelled,
        )

    def children(self, parent: str, stripe: int) -> list[Peer]:
        """Those that `parent` feeds, with addresses for the ones that it should dial."""
        members = self._round.members
        return [
            Peer(child, members[child].addresses_from(""))
            for child in self._children[stripe].get(parent, ())
            if not self._nodes[child].holds
        ]

    def _route(self, node: Node, stripe: int) -> Route:
        tree, members = self._plan.trees[stripe], self._round.members
        parents = [tree[node.id]]
        elder = self._nodes.get(tree.get(parents[0], ROOT))
        if elder and _may_feed(elder, node) and (elder.id, node.id) not in self._broken:
            parents.append(elder.id)
        peers = [Peer(name, members[name].addresses_from(node.site)) for name in parents if name != ROOT]
        children = self.children(node.id, stripe)[:MAX_CHILDREN]
        return Route((*peers, Peer(ROOT)), tuple(children), self._depths[stripe][node.id])

    def _codings(self, device: Device, pace: float) -> tuple[Coding, ...]:
        """None on a link that is faster than the coder."""
        facts, options = device.facts, self._round.record.options
        if not options or min(facts.coder_speed or math.inf, self._root_coder_speed) < CODER_MARGIN * pace:
            return ()
        usable = device.bases
        differences = [option.coding for option in options if option.coding.base in usable][:BASES_PER_PLACE]
        # Planes alone gain too little to risk on a link that may turn out to be fast.
        planes = [option.coding for option in options if not option.coding.base and (self._rates_known or differences)]
        return (*differences, *planes)

    def _probe_pays(self, device: Device, routes: tuple[Route, ...], pace: float) -> bool:
        size, children = self._round.config.size, [child.id for route in routes for child in route.children]
        if device.enrolment.metered or size < MIN_PROBED_BYTES:
            return False
        toward = self._nodes.get((children or [routes[0].parents[0].id])[0])
        gauge: Gauge = device.facts.lan_up if same_site(toward, self._nodes[device.id]) else device.facts.up
        if gauge.checked_round is None:
            return True
        age, slowed = self._round.number - gauge.checked_round, (gauge.rate or 0) < SLOWED * gauge.peak
        return slowed or (age >= STALE_ROUNDS and (not children or size / pace > FREE_PROBE_SECONDS))


def _may_feed(elder: Node, child: Node) -> bool:
    if same_site(elder, child):
        return elder.lan_up > 0
    return elder.up > 0 and elder.reachable


def must_send(old: Place | None, new: Place, *, holds: bool) -> bool:
    """A changed fallback, depth or counter is not worth a message."""

    def essence(place: Place) -> object:
        if holds:
            routes: object = {child for route in place.routes for child in route.children}
        else:
            routes = [(route.parents[0], route.children) for route in place.routes], place.codings, place.reachable
        return routes, place.certificate, place.site, place.metered, place.cancelled

    if old is None or essence(old) != essence(new):
        return True
    is_held_back = new.rate > PACING_FACTOR * old.rate and 0 < old.rate < PACED_BELOW  # Its parents pace it.
    return not holds and (is_held_back or new.rate * RATE_DROP < old.rate)
