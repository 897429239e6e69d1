"""Hands what each receiver saw to the estimate of the link that it speaks of."""

import dataclasses
from collections.abc import Callable, Sequence, Set

from msgspec.structs import replace

from coordinator.fleet.fleet import Fleet
from coordinator.planning.model import same_site
from coordinator.planning.rates import FAIR_BYTES, DownlinkEstimate, FlowAggregator, Observation, RateSample
from treecast_core.protocol.messages import Flow
from treecast_core.protocol.names import ROOT

GUESSED_UP = 1_200_000  # About 10 Mbit/s, until something has been measured.
GUESSED_LAN_UP = 6_000_000
GROWTH = 1.5
PEAK_MARGIN = 1.5  # Receivers time a flow over other moments than its sender does.

Audience = Callable[[str, bool], Set[str]]  # Who should be hearing from a sender, inside its site or outside.


class LinkRates:
    def __init__(self, fleet: Fleet, root_peak_rate: Callable[[], int]) -> None:
        self._fleet, self._root_peak_rate = fleet, root_peak_rate
        self._root_was_full: RateSample | None = None
        self._aggregators: dict[tuple[str, bool], FlowAggregator] = {}

    def learn(self, receiver: str, flows: Sequence[Flow], audience: Audience) -> bool:
        """Takes in what a device or the root saw. Returns whether a rate has moved."""
        device, moved = self._fleet.devices.get(receiver), False
        downlink = device.facts.down if device else DownlinkEstimate()
        known_down = downlink.rate
        known = [flow for flow in flows if flow.sender == ROOT or flow.sender in self._fleet.devices]
        if device and device.facts.up.has_collapsed:  # Its acknowledgements are stuck, which slows every parent.
            known = [replace(flow, limited=False) for flow in known]
        inside = {flow.sender: same_site(device, self._fleet.devices.get(flow.sender)) for flow in known}
        outer = [flow for flow in known if not inside[flow.sender]]
        intake, all_limited = sum(flow.rate for flow in outer), all(flow.limited for flow in outer)
        if outer:
            downlink.saw(intake, all_limited=all_limited)
        if device and (fair := [flow.rate for flow in outer if flow.size >= FAIR_BYTES]):
            self._fleet.record.typical_down.saw(max(fair), all_limited=False)
        for flow in known:
            lan = inside[flow.sender]
            listeners = audience(flow.sender, lan)
            if receiver in listeners or (listeners and flow.sender == ROOT):  # Anyone may have fallen back on the root.
                moved |= self._count(
                    receiver,
                    Observation(flow, intake, all_limited, DownlinkEstimate() if lan else downlink),
                    listeners,
                    lan,
                )
        return moved or (downlink.rate is None) != (known_down is None)

    def _count(self, receiver: str, observation: Observation, listeners: Set[str], lan: bool) -> bool:
        name, estimate = observation.flow.sender, self._fleet.record.root_up
        if sender := self._fleet.devices.get(name):
            estimate = sender.facts.lan_up if lan else sender.facts.up
        if not (aggregator := self._aggregators.get((name, lan))) or aggregator.audience is not listeners:
            aggregator = self._aggregators[name, lan] = FlowAggregator(listeners)
        if not (sample := aggregator.add(receiver, observation, estimate.rate)):
            return False
        if not sender:
            return self.note_root(sample)
        return estimate.note(sample, GUESSED_LAN_UP if lan else GUESSED_UP, self._fleet.record.last_round)

    def note_root(self, sample: RateSample) -> bool:
        """A few children cannot tell the root's uplink from their own downlinks. If more of them together get
        more than ever before, it was their downlinks."""
        sample = dataclasses.replace(sample, rate=int(credible(sample.rate, self._root_peak_rate())))
        few, best = self._root_was_full, self._fleet.record.root_up.peak
        if few and sample.rate > GROWTH * max(few.rate, best) and sample.receivers > GROWTH * few.receivers:
            self._fleet.record.typical_down, self._root_was_full = DownlinkEstimate(few.intake), None
        if sample.full:
            self._root_was_full = sample
        return self._fleet.record.root_up.note(sample, GUESSED_UP, self._fleet.record.last_round)


def credible(rate: float, peak_rate: int) -> float:
    """No receiver's word makes a link faster than its sender has seen it, or one liar could turn a plan into a star."""
    return min(rate, PEAK_MARGIN * peak_rate) if peak_rate else rate
