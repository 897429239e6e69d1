"""Hands what each receiver saw to the tally and the gauge of the link that it speaks of."""

from collections.abc import Callable, Sequence, Set

from msgspec.structs import replace

from coordinator.fleet.fleet import Fleet
from coordinator.planning.model import same_site
from coordinator.planning.rates import FAIR_BYTES, Downlink, Sighting, Tally, Total
from treecast_core.protocol.messages import Flow
from treecast_core.protocol.names import ROOT

GUESSED_UP = 1_200_000  # About 10 Mbit/s, until something has been measured.
GUESSED_LAN_UP = 6_000_000
GROWTH = 1.5

Audience = Callable[[str, bool], Set[str]]  # Who should be hearing from a sender, inside its site or outside.


class LinkRates:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._root_was_full: Total | None = None
        self._tallies: dict[tuple[str, bool], Tally] = {}

    def learn(self, receiver: str, flows: Sequence[Flow], audience: Audience) -> bool:
        """Takes in what a device or the root saw. Returns whether a rate has moved."""
        device, moved = self._fleet.devices.get(receiver), False
        downlink = device.facts.down if device else Downlink()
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
            self._fleet.totals.typical_down.saw(max(fair), all_limited=False)
        for flow in known:
            lan = inside[flow.sender]
            listeners = audience(flow.sender, lan)
            if receiver in listeners or (listeners and flow.sender == ROOT):  # Anyone may have fallen back on the root.
                moved |= self._count(
                    receiver, Sighting(flow, intake, all_limited, Downlink() if lan else downlink), listeners, lan
                )
        return moved or (downlink.rate is None) != (known_down is None)

    def _count(self, receiver: str, sighting: Sighting, listeners: Set[str], lan: bool) -> bool:
        name, gauge = sighting.flow.sender, self._fleet.totals.root_up
        if sender := self._fleet.devices.get(name):
            gauge = sender.facts.lan_up if lan else sender.facts.up
        if not (tally := self._tallies.get((name, lan))) or tally.audience is not listeners:
            tally = self._tallies[name, lan] = Tally(listeners)
        if not (total := tally.add(receiver, sighting, gauge.rate)):
            return False
        if not sender:
            return self.note_root(total)
        self._fleet.touch(sender)
        return gauge.note(total, GUESSED_LAN_UP if lan else GUESSED_UP, self._fleet.totals.last_round)

    def note_root(self, total: Total) -> bool:
        """A few children cannot tell the root's uplink from their own downlinks. If more of them together get
        more than ever before, it was their downlinks."""
        few, best = self._root_was_full, self._fleet.totals.root_up.peak
        if few and total.rate > GROWTH * max(few.rate, best) and total.receivers > GROWTH * few.receivers:
            self._fleet.totals.typical_down, self._root_was_full = Downlink(few.intake), None
        if total.full:
            self._root_was_full = total
        return self._fleet.totals.root_up.note(total, GUESSED_UP, self._fleet.totals.last_round)
