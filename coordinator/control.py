"""What commands and the Python API ask of `serve`: one request and one reply on each connection."""

from typing import Annotated, Any, Literal

import msgspec

from treecast_core.errors import TreecastError
from treecast_core.protocol.names import DEFAULT_CHANNEL

MAX_REQUEST_BYTES = 16 << 20
OTHER_RELEASE = (
    "`treecast serve` and this program are of different releases. Restart the one that ran before the upgrade."
)

RoundNumber = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class _Request(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """After an upgrade the ends may differ, and a field that was ignored could send a model to the wrong devices."""


class Selection(msgspec.Struct, frozen=True):
    """The devices with any of these ids, at any of these sites, and with all of these labels. Empty means no test."""

    ids: frozenset[str] = frozenset()
    sites: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()

    def matches(self, device: str, site: str, labels: list[str]) -> bool:
        is_named, is_there = not self.ids or device in self.ids, not self.sites or site in self.sites
        return is_named and is_there and self.labels.issubset(labels)

    def covers(self, other: "Selection") -> bool:
        """Whether it matches every device that the other ever could."""
        pairs = (self.ids, other.ids), (self.sites, other.sites)
        return self.labels <= other.labels and all(not ours or (theirs and theirs <= ours) for ours, theirs in pairs)


class Publish(_Request, tag="Start"):  # Releases before 0.5.0 sent other fields as "Publish".
    """The file, or a folder's stream, travels beside it. So `serve` needs no right to read the user's folders."""

    name: str
    selection: Selection = Selection()
    sample: int | None = None
    seed: int | None = None
    topology: Literal["striped", "binary"] = "striped"
    at_least: int = 0  # A quorum that could never be met is refused before the round starts.
    dry_run: bool = False
    channel: str = DEFAULT_CHANNEL
    standing: bool = False
    metadata: bytes = b""
    expires: float | None = None
    manifest: bytes = b""


class Started(msgspec.Struct):
    round: int
    sha256: str
    size: int
    recipients: int
    notes: list[str]
    expected_seconds: float
    limit: str
    trees: list[dict[str, str]]  # Only in a dry run.


class Watch(_Request):
    """Answered as soon as `until` devices hold the file, or after `seconds`."""

    round: int
    until: int = 0
    seconds: float = 0
    names: bool = False


class RoundProgress(msgspec.Struct):
    round: int
    delivered: int
    hopeful: int  # Those that may still get it without anyone's help.
    on_trial: int  # Those whose `accept_model` is at work.
    verified_bytes: int
    wire_bytes: int
    saved_bytes: int
    delivered_ids: list[str]
    missing: dict[str, str]


class Recall(_Request):
    """A round that has started. With no number, the latest."""

    round: RoundNumber | None = None
    channel: str | None = None


class Gather(_Request):
    """For a round's replies. Each `GatherUpdate` comes before the reply, and hanging up calls it off."""

    round: int
    is_sum: bool
    needed: int
    grace: float
    timeout: float | None
    max_bytes: int | None  # Of one reply.
    bits: int | None = None
    only: frozenset[str] = frozenset()  # Empty means all recipients.
    room: int = 0  # For copies, as are the next three.
    held: dict[str, int] = {}  # How many bytes are there already, by `part_name`.
    done: frozenset[str] = frozenset()  # Devices that counted in an earlier request of this call.
    refused: dict[str, str] = {}  # Those that the caller has left out, each with the reason.


class GatherProgress(msgspec.Struct, tag=True):
    replied: int
    counted: int
    fraction: float


class Piece(msgspec.Struct, tag=True):
    """Of the mean's file, or of the copy with this `part_name`."""

    name: str
    offset: int
    data: bytes


class Counted(msgspec.Struct, tag=True):
    device: str
    weight: float
    metrics: bytes
    file_name: str
    sha256: bytes


GatherUpdate = GatherProgress | Piece | Counted


def part_name(file_name: str, sha256: bytes) -> str:
    return f".{file_name}.{sha256.hex()}.part"


class Gathered(msgspec.Struct):
    round: int
    missing: dict[str, str]
    wire_bytes: int


class Acknowledge(_Request):
    """The caller has these devices' replies safely, so they may be deleted."""

    round: RoundNumber
    devices: frozenset[str]


class Cancel(_Request):
    round: int | None = None
    channel: str | None = None


class Cancelled(msgspec.Struct):
    round: int
    channel: str
    was_standing: bool


class RemoveChannel(_Request):
    channel: str


class Describe(_Request):
    channel: str | None = None  # Only this one.


class Look(_Request):
    """For an operator, who has no registry to read."""

    at: Literal["round", "rounds", "errors"]
    round: RoundNumber | None = None
    channel: str | None = None


class Reload(_Request):
    """The folder has changed. The answer is whether the broker has taken that in too."""


class Flush(_Request):
    """The registry is about to be read."""


class Holding(msgspec.Struct):
    """One device in one channel."""

    round: int | None = None
    sha256: str | None = None
    target: int | None = None
    missed: int = 0
    replied: bool = False  # To its target.

    @property
    def is_behind(self) -> bool:
        return (self.target or 0) > (self.round or 0)


class DeviceView(msgspec.Struct):
    """`round`, `sha256`, `target` and `missed` are of the channel that was asked for, or of the default one."""

    id: str
    online: bool
    round: int | None
    sha256: str | None
    target: int | None
    missed: int
    site: str | None
    labels: list[str]
    metered: bool
    address: str | None
    reachable: bool | None
    up_mbit: float | None
    down_mbit: float | None
    problem: str | None
    version: str | None
    last_seen: float | None  # In seconds since 1970.
    channels: dict[str, Holding]
    nat: str | None  # none, home, strict or proxy.
    punches: bool


class ChannelView(msgspec.Struct):
    round: int
    standing: list[int]
    devices: int = 0
    behind: int = 0
    replied: int = 0


class FleetView(msgspec.Struct):
    round: int | None
    devices: list[DeviceView]
    revoked: list[str]
    up_mbit: float | None
    notes: list[str]
    channels: dict[str, ChannelView]


Request = Publish | Watch | Recall | Gather | Acknowledge | Cancel | RemoveChannel | Describe | Look | Reload | Flush


class Reply(msgspec.Struct):
    value: Any = None
    error: str = ""
    is_usage_error: bool = False


class NotServing(TreecastError):
    pass
