"""The network as the planner should see it, from measured rates and from who has accused whom."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from coordinator.fleet.blame import MAX_COMPLAINTS, Blame
from coordinator.fleet.device import ENOUGH_ACCUSERS, Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.reach import Reach, reach
from coordinator.planning.model import Network, Node, same_site
from coordinator.planning.rates import guess_uplink, rounded

LAN_UP = 6_000_000
MOST_CREDIBLE = 8  # Times the usual uplink. A rate is its sender's own word, and a boast must not reshape the plan.
CLEAR_GAIN = 1.1
# What each reach is to the planner, in a plan that does not count on punching and in one that does.
WITHOUT_PUNCHING = {Reach.PUNCHES: Reach.DIALS_OUT}
WITH_PUNCHING = {Reach.PUNCHES: Reach.OPEN, Reach.DIALS_OUT: Reach.ROOT_ONLY}


def build_network(
    fleet: Fleet, members: Iterable[Device], channel: str, round_number: int, sha256: bytes, now: float
) -> Network:
    """Of those members that are present."""
    present = [device for device in members if device.is_present(channel, now)]
    return network_of(fleet, present, channel, round_number, sha256, now)


def network_of(
    fleet: Fleet, present: list[Device], channel: str, round_number: int, sha256: bytes, now: float
) -> Network:
    blame = Blame(fleet, present, round_number, now)
    guess = guess_uplink(fleet.record.root_up.rate or fleet.root_limit)
    usual = statistics.median_high([device.facts.up.rate or guess for device in present] or [guess])

    def node(device: Device) -> Node:
        facts, name = device.facts, device.id
        limit = facts.upload_limit or math.inf
        is_fit = blame.failures[name] < ENOUGH_ACCUSERS and now < device.report_due
        may_relay = is_fit and not device.enrolment.metered and round_number not in device.stalled_in
        up = min(MOST_CREDIBLE * usual, rounded(facts.up.rate or facts.upload_limit or usual, usual))
        return Node(
            name,
            up=min(up, limit) if may_relay else 0,
            down=min(facts.down.rate or fleet.record.typical_down.rate or math.inf, facts.download_limit or math.inf),
            lan_up=min(LAN_UP, limit) if is_fit else 0,
            limit=limit,
            site=device.site if blame.cut_off[name] < ENOUGH_ACCUSERS else "",
            holds=device.channels.can_serve(channel, sha256),
            base=next((held.sha256 for held in device.channels.held(channel)), b""),
        )

    nodes = [node(device) for device in present if blame.complaints[device.id] < MAX_COMPLAINTS]
    root_up = min(fleet.known_root_up or usual, fleet.root_limit or math.inf)
    nodes = _with_reach(nodes, {device.id: device for device in present}, blame, root_up)
    failed = {
        edge
        for device in present
        for other in filter(None, map(fleet.devices.get, device.facts.unpunchable))
        if not (device.facts.reachable or other.facts.reachable or same_site(device, other))
        for edge in ((device.id, other.id), (other.id, device.id))
    }
    round_trips = [device.facts.round_trip for device in present if device.facts.round_trip]
    return Network(root_up, nodes, blame.edges | failed, statistics.median(round_trips or [0]))


def _with_reach(nodes: list[Node], devices: Mapping[str, Device], blame: Blame, root_up: float) -> list[Node]:
    """The planner knows only who can be dialled. Those that punch can be, but not by those that merely dial out,
    whom the root must then feed. So a plan counts on punching, or on IPv6, only where that promises more."""
    facts = [devices[node.id].facts for node in nodes]
    most = [Reach.DIALS_OUT if blame.failed_dials[node.id] >= ENOUGH_ACCUSERS else Reach.OPEN for node in nodes]
    best, best_rate = [Reach.OPEN] * len(nodes), 0.0
    for version in sorted({4, *(version for each in facts for version in each.ways)}):
        found = [min(limit, reach(each, version)) for each, limit in zip(facts, most, strict=True)]
        for choice in (WITHOUT_PUNCHING, WITH_PUNCHING) if Reach.PUNCHES in found else (WITHOUT_PUNCHING,):
            reaches = [choice.get(each, each) for each in found]
            if (rate := _best_rate(nodes, reaches, root_up)) > CLEAR_GAIN * best_rate:
                best, best_rate = reaches, rate
    return [
        node
        if each is Reach.OPEN
        else replace(
            node, reachable=False, root_only=each is Reach.ROOT_ONLY, up=node.up * (each is not Reach.ROOT_ONLY)
        )
        for node, each in zip(nodes, best, strict=True)
    ]


def _best_rate(nodes: list[Node], reaches: list[Reach], root_up: float) -> float:
    """The least of three bounds that the uplinks set, one for each reach. A site counts as its best member."""
    units: dict[object, tuple[Reach, float]] = {}
    for node, each in zip(nodes, reaches, strict=True):
        units[node.site or (node.id,)] = max((each, node.up), units.get(node.site or (node.id,), (each, 0)))
    counts, ups = Counter(each for each, _ in units.values()), dict.fromkeys(Reach, 0.0)
    for each, up in units.values():
        ups[each] += up
    apart, hidden = counts[Reach.ROOT_ONLY], counts[Reach.DIALS_OUT]
    return min(
        root_up / (apart + 1),
        (root_up + ups[Reach.OPEN]) / max(1, apart + hidden),
        (root_up + ups[Reach.OPEN] + ups[Reach.DIALS_OUT]) / max(1, len(units)),
    )
