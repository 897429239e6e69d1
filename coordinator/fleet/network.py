"""The network as the planner should see it, from measured rates and from who has accused whom."""

import math
import statistics
from collections.abc import Iterable

from coordinator.fleet.blame import MAX_COMPLAINTS, Blame
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.links import GUESSED_LAN_UP, GUESSED_UP, credible
from coordinator.planning.model import Network, Node
from coordinator.planning.rates import UplinkEstimate, classes

ENOUGH_ACCUSERS = 2


def build_network(fleet: Fleet, members: Iterable[Device], round_number: int, sha256: bytes, now: float) -> Network:
    """Of those members that are present."""
    present = [device for device in members if device.is_present(now)]
    rates, blame = _Rates(fleet, present), Blame(fleet, present, round_number, now)

    def node(device: Device) -> Node:
        facts, name = device.facts, device.id
        limit = facts.upload_limit or math.inf
        is_fit = blame.failures[name] < ENOUGH_ACCUSERS and now < device.report_due
        up = rates.of(facts.up, rates.usual) if facts.up.rate else facts.upload_limit or rates.usual
        lan_up = rates.of(facts.lan_up, GUESSED_LAN_UP)
        up = min(up, max(rates.usual, credible(up, facts.peak_rate)))  # It may not have had the chance to send much.
        return Node(
            name,
            up=min(up, limit) if is_fit and not device.enrolment.metered else 0,
            down=facts.down.rate or fleet.record.typical_down.rate or math.inf,
            lan_up=min(lan_up, limit) if is_fit else 0,
            limit=limit,
            reachable=bool(facts.reachable) and blame.failed_dials[name] < ENOUGH_ACCUSERS,
            site=device.site if blame.cut_off[name] < ENOUGH_ACCUSERS else "",
            holds=device.holds(sha256),
            base=facts.held[0].sha256 if facts.held else b"",
        )

    nodes = [node(device) for device in present if blame.complaints[device.id] < MAX_COMPLAINTS]
    round_trips = [device.facts.round_trip for device in present if device.facts.round_trip]
    return Network(rates.root, nodes, blame.edges, statistics.median(round_trips or [0]))


class _Rates:
    """Nearly equal rates are taken as equal, and what is not known yet as like what is."""

    def __init__(self, fleet: Fleet, present: list[Device]) -> None:
        measured = [rate for device in present if (rate := device.facts.up.rate)]
        guess = statistics.median_low(measured) if measured else min(GUESSED_UP, fleet.known_root_up or math.inf)
        root = fleet.known_root_up or guess
        estimates = [estimate for device in present for estimate in (device.facts.up, device.facts.lan_up)]
        rates = [root, *(rate for estimate in estimates if (rate := estimate.cautious_rate))]
        self._firm, self._rough = classes(rates), classes(rates, rough=True)
        self.usual = self._rough.get(guess, guess)
        is_rough = fleet.record.root_up.is_rough and not fleet.root_limit
        self.root = min((self._rough if is_rough else self._firm)[root], fleet.root_limit or math.inf)

    def of(self, estimate: UplinkEstimate, usual: float) -> float:
        if not (rate := estimate.cautious_rate):
            return usual
        if not estimate.is_rough:
            return self._firm[rate]
        # It takes firm evidence to be given more children than the others.
        return max(min(self._rough[rate], usual), self._rough[rate] / 2)
