"""The network as the planner should see it, from measured rates and from who has accused whom."""

import math
import statistics
from collections.abc import Iterable

from coordinator.fleet.blame import MAX_COMPLAINTS, Blame
from coordinator.fleet.device import ENOUGH_ACCUSERS, Device
from coordinator.fleet.fleet import Fleet
from coordinator.planning.model import Network, Node
from coordinator.planning.rates import guess_uplink, rounded

LAN_UP = 6_000_000
MOST_CREDIBLE = 8  # Times the usual uplink. A rate is its sender's own word, and a boast must not reshape the plan.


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
            reachable=bool(facts.reachable) and blame.failed_dials[name] < ENOUGH_ACCUSERS,
            site=device.site if blame.cut_off[name] < ENOUGH_ACCUSERS else "",
            holds=device.channels.can_serve(channel, sha256),
            base=next((held.sha256 for held in device.channels.held(channel)), b""),
        )

    nodes = [node(device) for device in present if blame.complaints[device.id] < MAX_COMPLAINTS]
    round_trips = [device.facts.round_trip for device in present if device.facts.round_trip]
    root_up = min(fleet.known_root_up or usual, fleet.root_limit or math.inf)
    return Network(root_up, nodes, blame.edges, statistics.median(round_trips or [0]))
