"""What the registry stores. These are MessagePack maps: a field may be added with a default, and none renamed."""

import msgspec

from coordinator.control import Selection
from coordinator.planning.model import Plan, Topology
from coordinator.planning.rates import DownlinkEstimate, UplinkEstimate
from treecast_core.protocol.messages import Address, Addresses, Held, RoundConfig, Signed, decode
from treecast_core.relay.content.alignment import Option


class Enrolment(msgspec.Struct, omit_defaults=True):
    """What the operator has said of a device."""

    certificate: bytes  # DER.
    site: str = ""
    metered: bool = False
    labels: list[str] = []
    revoked: bool = False


class ChannelFacts(msgspec.Struct, omit_defaults=True):
    """One device in one channel."""

    target: int
    published: list[bytes] = []  # The latest models that were meant for it: the only bases it may use.
    missed: int = 0  # Rounds in a row that named it and were overtaken before it had them.
    removed_at: int = 0  # The channel was removed after this round, and the device had not confirmed that.
    replied: bool = False  # To its target.

    @property
    def is_removed(self) -> bool:
        return self.removed_at == self.target


class PublicEndpoint(msgspec.Struct, omit_defaults=True):
    """A device's listening port as the coordinator has seen it, in one version of IP."""

    address: Address
    keeps_ports: bool = False
    punches: bool = False  # It has linked to another device behind a router.


class Facts(msgspec.Struct, omit_defaults=True):
    """What the coordinator has learnt of a device."""

    online: bool = False
    instance: bytes = b""
    addresses: Addresses = ()
    reachable: bool | None = None
    reached_at: Address | None = None
    round_trip: float = 0
    public_host: str = ""
    lan: bytes = b""
    upload_limit: int = 0
    download_limit: int = 0
    coder_speed: int = 0
    up: UplinkEstimate = msgspec.field(default_factory=UplinkEstimate)
    down: DownlinkEstimate = msgspec.field(default_factory=DownlinkEstimate)
    held: tuple[Held, ...] = ()
    channels: dict[str, ChannelFacts] = {}
    errors_seen: int = 0
    last_seen: float = 0  # By the coordinator's wall clock.
    version: str = ""
    protocol: int = 0  # 0 until it has said.
    codings: tuple[int, ...] = ()
    ways: dict[int, PublicEndpoint] = {}  # By version of IP.
    unpunchable: list[str] = []  # Devices that it could not link to.
    is_proxied: bool = False


class Outcome(msgspec.Struct, omit_defaults=True):
    """One device in one round. Times are seconds since the round began."""

    finished: float | None = None
    verified_bytes: int = 0
    wire_bytes: int = 0
    timeline: list[tuple[float, int]] = []
    replied: float | None = None
    reply: bytes = b""  # A digest of its first notice, which is the only one that can count.
    counted: bool = False  # Its reply has been taken.
    withdrawn: bool = False


class Revision(msgspec.Struct):
    at: float
    cause: str
    places: int


class GatheringRecord(msgspec.Struct):
    """One `average` or `collect`."""

    is_sum: bool
    bits: int | None
    at: float
    seconds: float = 0
    counted: int = 0
    groups: int = 0
    wire_bytes: int = 0
    setbacks: list[tuple[float, str]] = []
    missing: dict[str, str] = {}  # The first few.


class RoundRecord(msgspec.Struct):
    signed: Signed
    topology: Topology
    options: list[Option]
    plan: Plan
    revision: int = 0
    revisions: list[Revision] = []
    cancelled: bool = False
    successor: int | None = None  # The round that took over when this one's number turned out to be used.
    bound_seconds: float = 0
    gatherings: list[GatheringRecord] = []

    @property
    def config(self) -> RoundConfig:
        return decode(self.signed.payload, RoundConfig)


class ErrorRecord(msgspec.Struct):
    round: int
    device: str
    kind: str
    chunk: int | None
    sender: str | None
    detail: str
    time: float
    sequence: int


class Standing(msgspec.Struct):
    """A round that devices also get when they come to match its selection."""

    channel: str
    round: int
    sha256: bytes
    selection: Selection
    rank: int  # Its first number, which stays if it is issued again.


class FleetRecord(msgspec.Struct):
    """What the coordinator has learnt of the fleet as a whole."""

    last_round: int = 0
    last_active: float = 0
    root_up: UplinkEstimate = msgspec.field(default_factory=UplinkEstimate)
    typical_down: DownlinkEstimate = msgspec.field(default_factory=DownlinkEstimate)
    standing: list[Standing] = []  # Oldest first.
    expiries: dict[str, float] = {}  # When each channel that has one is removed, by the wall clock.


class RoundSummary(msgspec.Struct):
    """The part of a RoundRecord that is quick to read."""

    signed: Signed
    cancelled: bool = False
