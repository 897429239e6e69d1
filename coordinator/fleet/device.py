"""One device as the coordinator sees it."""

import math
from collections import deque
from dataclasses import dataclass, field

from coordinator.records import Enrolment, Facts
from treecast_core.protocol.messages import PROTOCOL, Addresses, Kind
from treecast_core.protocol.versions import upgrade_advice
from treecast_core.system.tls import fingerprint

CLONE_SECONDS = 600
UNREACHABLE_SECONDS = 3600
UNRESPONSIVE_SECONDS = 4
WAN_ADDRESSES = 3


@dataclass(frozen=True, slots=True)
class Accusation:
    kind: Kind
    round: int
    at: float


@dataclass(eq=False, slots=True)
class Device:
    id: str
    enrolment: Enrolment
    facts: Facts
    certificate: bytes = b""
    answered: bool = False  # It has answered the present roll call; until then `facts.online` is hearsay.
    silent: bool = False  # Accused and not reporting: most likely unplugged or frozen.
    report_due: float = math.inf  # While it is receiving: when its next status would be overdue.
    cloned_at: float = -math.inf
    former_instances: deque[bytes] | None = None
    failure: str = ""
    refuses_key: bool = False
    accusers: dict[str, Accusation] = field(default_factory=dict)
    warning: str = ""

    def __post_init__(self) -> None:
        self.certificate = fingerprint(self.enrolment.certificate)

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

    @property
    def bases(self) -> list[bytes]:
        """A difference reveals its base, so what it claims to hold counts only if it was published to it."""
        return [held.sha256 for held in self.facts.held if held.sha256 in self.facts.published]

    def holds(self, sha256: bytes) -> bool:
        return any(held.sha256 == sha256 for held in self.facts.held)

    @property
    def has_target(self) -> bool:
        """Whether it holds the model of its target now."""
        return any(held.round == self.facts.target for held in self.facts.held)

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

    def is_present(self, now: float) -> bool:
        """Whether it can be planned for. Everyone else is told to ask the root."""
        return self.facts.online and not (self.silent or self.failure or self.upgrade_advice or self.is_cloned(now))

    def accusations(self, round_number: int, now: float) -> dict[str, Accusation]:
        """Those of this round, and failed dials, which outlast a round."""
        return {
            accuser: accusation
            for accuser, accusation in self.accusers.items()
            if accusation.round == round_number
            or (accusation.kind is Kind.PARENT_UNREACHABLE and now - accusation.at < UNREACHABLE_SECONDS)
        }

    def addresses_from(self, site: str) -> Addresses:
        """How a device of that site can dial it."""
        facts = self.facts
        if site and site == self.site:
            return facts.addresses
        if not (facts.reachable and facts.reached_at):
            return ()
        return tuple(dict.fromkeys([facts.reached_at, *facts.addresses]))[:WAN_ADDRESSES]
