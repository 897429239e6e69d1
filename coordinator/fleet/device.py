"""One device as the coordinator sees it. Only its own methods change it."""

import math
from collections import deque
from dataclasses import dataclass, field

from coordinator.control import Selection
from coordinator.fleet import reach
from coordinator.fleet.channels import DeviceChannels
from coordinator.planning.model import same_site
from coordinator.records import Enrolment, Facts, PublicEndpoint
from treecast_core.errors import printable
from treecast_core.protocol.messages import (
    PROTOCOL,
    Address,
    Kind,
    Peer,
    Status,
    Traffic,
)
from treecast_core.protocol.versions import ANOTHER_FORMAT, upgrade_advice
from treecast_core.system.sockets import ip_version
from treecast_core.system.tls import fingerprint

ENOUGH_ACCUSERS = 2
CLONE_SECONDS = 600
UNREACHABLE_SECONDS = 3600
UNRESPONSIVE_SECONDS = 4
MAX_UNPUNCHABLE = 8


@dataclass(frozen=True, slots=True)
class Accusation:
    accuser: str
    channel: str
    kind: Kind
    round: int
    at: float


@dataclass(eq=False, slots=True)
class Device:
    id: str
    enrolment: Enrolment
    facts: Facts
    channels: DeviceChannels = field(init=False)
    certificate: bytes = b""
    answered: bool = False  # It has answered the present roll call; until then `facts.online` is hearsay.
    silent: bool = False  # Accused and not reporting: most likely unplugged or frozen.
    report_due: float = math.inf  # While it is receiving: when its next status would be overdue.
    cloned_at: float = -math.inf
    former_instances: deque[bytes] | None = None
    refuses_key: bool = False
    accusers: dict[tuple[str, str], Accusation] = field(default_factory=dict)  # By accuser and channel.
    missed_by: set[str] = field(default_factory=set)  # Children that have found it silent since its last status.
    warning: str = ""
    stalled_in: frozenset[int] = frozenset()  # The targets in which it could not pass on what it got.

    def __post_init__(self) -> None:
        self.certificate = fingerprint(self.enrolment.certificate)
        self.channels = DeviceChannels(self.facts)

    @property
    def online(self) -> bool:
        return self.facts.online and self.answered and not self.enrolment.revoked

    @property
    def site(self) -> str:
        """As enrolled, or inferred: behind one public address *and* one router is the same LAN."""
        facts = self.facts
        if self.enrolment.site or not (facts.lan and facts.public_host):
            return self.enrolment.site
        is_behind_nat = not facts.reachable and all(host != facts.public_host for host, _ in facts.addresses)
        return f"{facts.public_host}/{facts.lan.hex()[:8]}" if is_behind_nat else ""

    def matches(self, selection: Selection) -> bool:
        return selection.matches(self.id, self.site if selection.sites else "", self.enrolment.labels)

    @property
    def upgrade_advice(self) -> str:
        """Nothing, unless it is known to speak another protocol."""
        return upgrade_advice(device=self.facts.protocol or PROTOCOL, coordinator=PROTOCOL)

    def is_cloned(self, now: float) -> bool:
        return now - self.cloned_at < CLONE_SECONDS

    @property
    def absence(self) -> str:
        """Why it is not online."""
        if self.refuses_key:
            return "it refuses the signing key: restore a backup from after the last rotate-key, or enrol it again"
        return "offline"

    def is_unresponsive(self, now: float) -> bool:
        return self.silent or now > self.report_due + UNRESPONSIVE_SECONDS

    def is_present(self, channel: str, now: float) -> bool:
        """Whether it can be planned for. Everyone else is told to ask the root. Refusing a model is no obstacle."""
        return self._is_there(now) and not self.channels.has_failed(channel)

    def _is_there(self, now: float) -> bool:
        return self.facts.online and not (self.silent or self.upgrade_advice or self.is_cloned(now))

    def accusations(self, round_number: int, now: float) -> dict[str, Accusation]:
        """By accuser: those of this round, and failed dials, which outlast a round."""
        return {
            accusation.accuser: accusation
            for accusation in self.accusers.values()
            if accusation.round == round_number
            or (accusation.kind is Kind.PARENT_UNREACHABLE and now - accusation.at < UNREACHABLE_SECONDS)
        }

    def as_peer_of(self, dialler: "Device | None") -> Peer:
        """None stands for the root."""
        if dialler and same_site(self, dialler):
            return Peer(self.id, self.facts.addresses)
        return reach.as_peer(self.id, self.facts, dialler.facts if dialler else None)

    def as_child_of(self, parent: "Device | None") -> Peer:
        """The parent dials a child that is open. To punch, both dial. Otherwise only the child does."""
        peer = reach.as_peer(self.id, self.facts, parent.facts if parent else None)
        is_needless = peer.punch and parent is not None and not parent.as_peer_of(self).punch
        return Peer(self.id) if is_needless else peer

    # Presence

    def hear(self, status: Status, now: float, wall_time: float) -> bool:
        """Takes in a live status. Returns whether it matters to a plan."""
        facts = self.facts

        def what_plans_use() -> object:
            failed = list(filter(self.channels.has_failed, facts.channels))
            limits = facts.upload_limit, facts.download_limit
            return self._is_there(now), failed, facts.addresses, limits, facts.lan, facts.codings, facts.is_proxied

        before = what_plans_use()
        if status.instance != facts.instance:
            self.former_instances = self.former_instances or deque(maxlen=4)
            if status.instance in self.former_instances:  # A process never comes back, so there are two.
                self.cloned_at = now
            self.former_instances.append(facts.instance)
        if status.instance != facts.instance or self.silent:
            self.accusers.clear()
        if status.addresses != facts.addresses:
            facts.reachable = facts.reached_at = None
        facts.online = self.answered = True
        self.silent = self.refuses_key = False
        self.missed_by.clear()
        facts.last_seen = wall_time
        facts.instance = status.instance
        self.channels.hear(status)
        facts.addresses = status.addresses
        facts.lan = status.lan
        facts.is_proxied = status.is_proxied
        facts.upload_limit = status.upload_limit
        facts.download_limit = status.download_limit
        facts.coder_speed = status.coder_speed
        facts.codings = status.codings
        facts.protocol = status.protocol
        facts.version = printable(status.version)
        self.warning = printable(status.warning)
        return before != what_plans_use()

    def await_roll_call(self) -> None:
        self.answered = False
        self.report_due = math.inf

    def go_offline(self, last_seen: float | None = None) -> bool:
        """Returns whether that is news."""
        was_online = self.facts.online
        if last_seen and self.online:
            self.facts.last_seen = last_seen
        self.facts.online = False
        return was_online

    def note_refused_key(self) -> None:
        self.refuses_key = True

    def note_other_format(self) -> bool:
        """Returns whether that is news."""
        is_news = self.facts.protocol != ANOTHER_FORMAT
        self.facts.protocol = ANOTHER_FORMAT
        return is_news

    # The way to it

    def note_dial(self, reached_at: Address | None) -> bool:
        """Returns whether the result differs from the last dial's."""
        facts, before = self.facts, (self.facts.reachable, self.facts.reached_at)
        facts.reachable, facts.reached_at = reached_at is not None, reached_at
        return before != (facts.reachable, facts.reached_at)

    def note_link(self, round_trip: float, came_from: str | None) -> bool:
        """Returns whether its public address has changed."""
        facts, before = self.facts, self.facts.public_host
        facts.round_trip = min(round_trip, 2 * facts.round_trip or math.inf)
        if came_from and not (ip_version(came_from) == 6 and 4 in facts.ways):  # Only IPv4 shows who shares a router.
            facts.public_host = came_from
        return facts.public_host != before

    def note_greeting(self, seen: Address, own_port: int, versions: tuple[int, ...]) -> bool:
        """Returns whether it comes from elsewhere than before."""
        facts, version = self.facts, ip_version(seen[0])
        before, way = facts.ways.get(version), PublicEndpoint(seen, keeps_ports=seen[1] == own_port)
        if before and (before.address[0], before.keeps_ports) == (seen[0], way.keeps_ports):
            way.punches = before.punches
        else:
            facts.unpunchable = []
        if before and not (way.keeps_ports or before.keeps_ports) and before.address[0] == seen[0]:
            way = before  # Its port is another each time, and of no use.
        ways = {each: known for each, known in facts.ways.items() if each in versions} | {version: way}
        has_changed, facts.ways = ways != facts.ways, ways
        return has_changed

    def note_punched(self, other: str, version: int) -> bool:
        """Returns whether that is news."""
        facts, way = self.facts, self.facts.ways.get(version)
        is_news = other in facts.unpunchable or (way is not None and way.keeps_ports and not way.punches)
        facts.unpunchable = [name for name in facts.unpunchable if name != other]
        if way and way.keeps_ports:
            way.punches = True
        return is_news

    def note_punch_failed(self, other: str) -> None:
        """With many such failures, its own router is the likely cause."""
        facts = self.facts
        facts.unpunchable = [*(name for name in facts.unpunchable if name != other), other][-MAX_UNPUNCHABLE:]
        for way in facts.ways.values() if len(facts.unpunchable) == MAX_UNPUNCHABLE else ():
            way.punches = False

    def forget_failed_punches(self) -> None:
        self.facts.unpunchable = []

    def note_traffic(self, traffic: Traffic, fleet_rate: float) -> bool:
        """Returns whether its downlink has turned out to be slow."""
        facts, had_ample_downlink = self.facts, self.facts.down.rate is None
        facts.up.note(traffic)
        facts.down.note(traffic.receive_rate, fleet_rate)
        return had_ample_downlink and facts.down.rate is not None

    # Rounds

    def set_target(self, channel: str, number: int, sha256: bytes, *, missed_last: bool) -> None:
        self.channels.set_target(channel, number, sha256, missed_last=missed_last)
        self.report_due = math.inf

    def clear_target(self, channel: str) -> None:
        self.channels.clear_target(channel)
        self.accusers = {key: each for key, each in self.accusers.items() if each.channel != channel}

    def expect_report(self, by: float) -> None:
        self.report_due = by

    def note_error_saved(self, sequence: int) -> None:
        self.facts.errors_seen = max(self.facts.errors_seen, sequence)

    def note_accusation(self, accusation: Accusation) -> None:
        self.accusers[accusation.accuser, accusation.channel] = accusation
        self.silent |= accusation.at > self.report_due

    def note_stalled(self, round_number: int) -> None:
        self.stalled_in = self.stalled_in.intersection(self.channels.targets) | {round_number}

    def suspect_silence(self, child: str, now: float) -> bool:
        """If we or another child hear nothing from it either, it is gone. Returns whether that is news."""
        self.missed_by.add(child)
        has_witnesses = len(self.missed_by) >= ENOUGH_ACCUSERS and self.report_due < math.inf
        is_gone = (has_witnesses or now > self.report_due) and not self.silent
        self.silent |= is_gone
        return is_gone
