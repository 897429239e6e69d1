"""All devices: who is there, what their links can do, and the planner's picture of that."""

import math
import random
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence, Set

from coordinator.admin.enrolment import unknown_device
from coordinator.control import Publish
from coordinator.planning.model import Network, Node, same_site
from coordinator.planning.rates import FAIR_BYTES, Downlink, Gauge, Sighting, Tally, Total, classes
from coordinator.records import Enrolment, Facts, Totals
from coordinator.service.device import Device
from treecast_core.errors import TreecastError, UsageError, printable
from treecast_core.protocol.messages import Flow, Kind, Status
from treecast_core.protocol.names import ROOT

GUESSED_UP = 1_200_000  # About 10 Mbit/s, until something has been measured.
GUESSED_LAN_UP = 6_000_000
GROWTH = 1.5
ENOUGH_ACCUSERS = 2
MAX_COMPLAINTS = 6

Audience = Callable[[str, bool], Set[str]]  # Who should be hearing from a sender, inside its site or outside.


class Fleet:
    def __init__(self, stored: dict[str, tuple[Enrolment, Facts]], totals: Totals, root_limit: int) -> None:
        self.devices = {name: Device(name, *parts) for name, parts in stored.items()}
        self.totals, self.root_limit = totals, root_limit
        self.unsaved: dict[str, Device] = {}
        self._root_was_full: Total | None = None
        self._tallies: dict[tuple[str, bool], Tally] = {}

    def touch(self, device: Device) -> None:
        self.unsaved[device.id] = device

    def enrolled(self) -> list[Device]:
        return [device for device in self.devices.values() if not device.enrolment.revoked]

    def merge(self, enrolments: dict[str, Enrolment]) -> list[Device]:
        """Takes in the operator's changes, and returns the known devices that they concern."""
        changed = []
        for name, enrolment in enrolments.items():
            if not (device := self.devices.get(name)):
                self.devices[name] = Device(name, enrolment, Facts())
            elif device.enrolment != enrolment:
                if device.enrolment.certificate != enrolment.certificate:  # Perhaps on other hardware, too.
                    facts = Facts(target=device.facts.target, published=device.facts.published)
                    device = self.devices[name] = Device(name, enrolment, facts)
                    self.touch(device)
                device.enrolment = enrolment
                changed.append(device)
        return changed

    def select(self, request: Publish) -> list[Device]:
        for name in request.to or ():
            if name not in self.devices:
                raise unknown_device(name, self.devices)
            if self.devices[name].enrolment.revoked:
                raise UsageError(f"{name!r} has been revoked. Leave it out, or enrol it again with --replace.")
        chosen = self.enrolled() if request.to is None else [self.devices[name] for name in set(request.to)]
        for site in request.sites:
            if not any(device.site == site for device in self.devices.values()):
                raise UsageError(f"No device is at the site {site!r}. `treecast status` shows the sites.")
        chosen = [
            device
            for device in sorted(chosen, key=lambda device: device.id)
            if (not request.sites or device.site in request.sites)
            and set(request.labels) <= set(device.enrolment.labels)
        ]
        if not chosen:
            raise UsageError("No enrolled device matches. Check the selection, or add devices with `treecast enroll`.")
        if request.sample is None:
            return chosen
        if request.sample < 1:
            raise UsageError("A sample takes at least one device.")
        if len(online := [device for device in chosen if device.online]) < request.sample:
            raise TreecastError(f"Cannot sample {request.sample} devices: {len(online)} are online. Ask for fewer.")
        return sorted(random.Random(request.seed).sample(online, request.sample), key=lambda device: device.id)

    def hear(self, device: Device, status: Status, now: float) -> bool:
        """Takes in a live status. Returns whether it matters to a plan."""
        facts, failure = device.facts, printable(status.failure) if status.round == device.facts.target else ""
        before = (device.is_present(now), facts.addresses, facts.upload_limit, facts.lan)
        if status.instance != facts.instance:
            device.former_instances = device.former_instances or deque(maxlen=4)
            if status.instance in device.former_instances:  # A process never comes back, so there are two.
                device.cloned_at = now
            device.former_instances.append(facts.instance)
        if status.instance != facts.instance or device.silent:
            device.accusers.clear()
        if status.addresses != facts.addresses:
            facts.reachable = facts.reached_at = None
        if (facts.online, facts.instance, facts.held) != (True, status.instance, status.held):
            self.touch(device)
        facts.online, facts.instance, facts.held, facts.addresses = True, status.instance, status.held, status.addresses
        facts.lan, facts.upload_limit, facts.coder_speed = status.lan, status.upload_limit, status.coder_speed
        device.refuses_key = False
        device.answered, device.silent, device.failure = True, False, failure
        return before != (device.is_present(now), facts.addresses, facts.upload_limit, facts.lan)

    def learn(self, receiver: str, flows: Sequence[Flow], audience: Audience) -> bool:
        """Takes in what a device or the root saw. Returns whether a rate has moved."""
        device, moved = self.devices.get(receiver), False
        downlink = device.facts.down if device else Downlink()
        known_down = downlink.rate
        known = [flow for flow in flows if flow.sender == ROOT or flow.sender in self.devices]
        inside = {flow.sender: same_site(device, self.devices.get(flow.sender)) for flow in known}
        outer = [flow for flow in known if not inside[flow.sender]]
        intake, all_limited = sum(flow.rate for flow in outer), all(flow.limited for flow in outer)
        if outer:
            downlink.saw(intake, all_limited=all_limited)
        if device and (fair := [flow.rate for flow in outer if flow.size >= FAIR_BYTES]):
            self.totals.typical_down.saw(max(fair), all_limited=False)
        for flow in known:
            lan = inside[flow.sender]
            listeners = audience(flow.sender, lan)
            if receiver in listeners or (listeners and flow.sender == ROOT):  # Anyone may have fallen back on the root.
                moved |= self._count(
                    receiver, Sighting(flow, intake, all_limited, Downlink() if lan else downlink), listeners, lan
                )
        return moved or (downlink.rate is None) != (known_down is None)

    def _count(self, receiver: str, sighting: Sighting, listeners: Set[str], lan: bool) -> bool:
        name, gauge = sighting.flow.sender, self.totals.root_up
        if sender := self.devices.get(name):
            gauge = sender.facts.lan_up if lan else sender.facts.up
        if not (tally := self._tallies.get((name, lan))) or tally.audience is not listeners:
            tally = self._tallies[name, lan] = Tally(listeners)
        if not (total := tally.add(receiver, sighting, gauge.rate)):
            return False
        if not sender:
            return self.note_root(total)
        self.touch(sender)
        return gauge.note(total, GUESSED_LAN_UP if lan else GUESSED_UP, self.totals.last_round)

    def note_root(self, total: Total) -> bool:
        """A few children cannot tell the root's uplink from their own downlinks. If more of them together get
        more than ever before, it was their downlinks."""
        few, best = self._root_was_full, self.totals.root_up.peak
        if few and total.rate > GROWTH * max(few.rate, best) and total.receivers > GROWTH * few.receivers:
            self.totals.typical_down, self._root_was_full = Downlink(few.intake), None
        if total.full:
            self._root_was_full = total
        return self.totals.root_up.note(total, GUESSED_UP, self.totals.last_round)

    @property
    def known_root_up(self) -> int:
        return self.totals.root_up.rate or self.root_limit

    def network(self, members: Iterable[Device], round_number: int, sha256: bytes, now: float) -> Network:
        """The planner's picture of those members that are present."""
        present = [device for device in members if device.is_present(now)]
        accusations = {device.id: device.accusations(round_number, now) for device in present if device.accusers}
        complaints = Counter(accuser for accusers in accusations.values() for accuser in accusers)
        cut_off = Counter(
            accuser
            for accused, accusers in accusations.items()
            for accuser, accusation in accusers.items()
            if accusation.kind is Kind.PARENT_UNREACHABLE and self.devices[accuser].site == self.devices[accused].site
        )
        measured = [rate for device in present if (rate := device.facts.up.rate)]
        # What is not known yet is most likely like what is.
        known_root = self.known_root_up
        guess = statistics.median_low(measured) if measured else min(GUESSED_UP, known_root or math.inf)
        root_up = known_root or guess
        gauges = [gauge for device in present for gauge in (device.facts.up, device.facts.lan_up)]
        rates = [root_up, *(rate for gauge in gauges if (rate := gauge.cautious_rate))]
        firm, rough = classes(rates), classes(rates, rough=True)

        def rate_of(gauge: Gauge, otherwise: float) -> float:
            if not (rate := gauge.cautious_rate):
                return otherwise
            if not gauge.is_rough:
                return firm[rate]
            usual = rough.get(guess, guess)  # It takes firm evidence to be given more children than the others.
            return max(min(rough[rate], usual), rough[rate] / 2)

        nodes = []
        for device in present:
            if complaints[device.id] >= MAX_COMPLAINTS:  # Nobody suits it, or it is slandering: the root will do.
                continue
            facts, limit = device.facts, device.facts.upload_limit or math.inf
            kinds = [
                accusation.kind is Kind.PARENT_UNREACHABLE
                for accuser, accusation in accusations.get(device.id, {}).items()
                if complaints[accuser] < MAX_COMPLAINTS
            ]
            fit = kinds.count(False) < ENOUGH_ACCUSERS and now < device.report_due
            up = rate_of(facts.up, facts.upload_limit or rough.get(guess, guess))
            nodes.append(
                Node(
                    device.id,
                    up=min(up, limit) if fit and not device.enrolment.metered else 0,
                    down=facts.down.rate or self.totals.typical_down.rate or math.inf,
                    lan_up=min(rate_of(facts.lan_up, GUESSED_LAN_UP), limit) if fit else 0,
                    limit=limit,
                    reachable=bool(facts.reachable) and kinds.count(True) < ENOUGH_ACCUSERS,
                    site=device.site if cut_off[device.id] < ENOUGH_ACCUSERS else "",
                    holds=device.holds(sha256),
                    base=facts.held[0].sha256 if facts.held else b"",
                )
            )
        broken = {(accused, accuser) for accused, accusers in accusations.items() for accuser in accusers}
        round_trip = statistics.median(
            [device.facts.round_trip for device in present if device.facts.round_trip] or [0]
        )
        root_up = (rough if self.totals.root_up.is_rough and not self.root_limit else firm)[root_up]
        return Network(min(root_up, self.root_limit or math.inf), nodes, broken, round_trip)
