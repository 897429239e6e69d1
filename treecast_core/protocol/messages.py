"""Every control message, with the limits that decoding enforces.

Messages are MessagePack arrays. A field may be appended with a default; any other change needs a new FORMAT. Stored
keys, tokens and rounds use that format too. PROTOCOL is the version of what travels on links. Each end states its
own, so that both can tell the user which one needs an upgrade.
"""

import json
from collections.abc import Iterable
from enum import StrEnum
from itertools import accumulate, islice
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from treecast_core.errors import OtherFormat, Untrusted
from treecast_core.protocol.names import DEFAULT_CHANNEL, NAME_PATTERN, is_file_name

FORMAT = 1
PROTOCOL = 5
BYTE_PLANES = 3  # The id of the coding in relay/content/coding.py. Any change to its bytes needs a new id.
MAX_MESSAGE_BYTES = 256 << 10
MAX_FILE_BYTES = 32 << 30
MIN_CHUNK_BYTES = 8 << 10
MAX_CHUNK_BYTES = 1 << 20
MAX_CHUNKS = MAX_FILE_BYTES // MAX_CHUNK_BYTES
MAX_STRIPES = 8
MAX_CHILDREN = 64
MAX_ADDRESSES = 8
MAX_SHIFTS = 64
MAX_CHANNELS = 64  # On one device.
MAX_LISTED_CHANNELS = 4 * MAX_CHANNELS  # With those that are being removed.
REPORTED_MODELS = 4  # In each channel.
MAX_METADATA_BYTES = 4 << 10
MAX_MANIFEST_BYTES = 8 << 20
MAX_NEIGHBOURS = 16
MAX_PUNCHES = 32
MAX_KEYS = 1000
MAX_REVOKED = 4000
MAX_TEXT = 300
MAX_RATE = 10**11

Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
PublicKey = Digest
Nonce = Annotated[bytes, Meta(max_length=16)]
Count = Annotated[int, Meta(ge=0, le=1 << 53)]
Rate = Annotated[int, Meta(ge=0, le=MAX_RATE)]  # Bytes a second.
Port = Annotated[int, Meta(ge=1, le=65535)]
Width = Annotated[int, Meta(ge=0, le=8)]
Shift = Annotated[int, Meta(ge=-MAX_FILE_BYTES, le=MAX_FILE_BYTES)]
CodingId = Annotated[int, Meta(ge=0, le=255)]
Address = tuple[Text, Port]
Addresses = Annotated[tuple[Address, ...], Meta(max_length=MAX_ADDRESSES)]


class Message(msgspec.Struct, array_like=True, frozen=True):
    pass


class Signed(Message, frozen=True):
    payload: bytes
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class RoundConfig(Message, frozen=True):
    fleet: Name
    round: Count
    created_ms: Count  # By the coordinator's clock, and read only by the coordinator.
    name: str
    size: Annotated[int, Meta(ge=0, le=MAX_FILE_BYTES)]
    sha256: Digest
    chunk_size: Annotated[int, Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    hashes_sha256: Digest
    plan_sha256: Digest
    channel: Name = DEFAULT_CHANNEL
    metadata: Annotated[bytes, Meta(max_length=MAX_METADATA_BYTES)] = b""  # A JSON object, or nothing.
    manifest_sha256: Digest | None = None  # Only a folder has one.

    def __post_init__(self) -> None:
        if not is_file_name(self.name) or self.chunks > MAX_CHUNKS:
            raise ValueError("the file name or the chunk count is out of range")

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_size)

    def parse_metadata(self) -> dict[str, Any]:
        return dict(json.loads(self.metadata or b"{}"))

    def chunk_length(self, index: int) -> int:
        return min(self.chunk_size, self.size - index * self.chunk_size)


class Peer(Message, frozen=True):
    id: Name
    addresses: Addresses = ()  # Empty: it can't be dialled from here. Devices know the root's address already.
    punch: bool = False  # Its router lets us in only while it dials us too.


class Route(Message, frozen=True):
    """A device's position in one stripe's tree."""

    parents: Annotated[tuple[Peer, ...], Meta(min_length=1, max_length=4)]  # The parent, then the fallbacks.
    children: Annotated[tuple[Peer, ...], Meta(max_length=MAX_CHILDREN)]
    depth: Count


class Coding(Message, frozen=True):
    """One way to code chunks: in `width` byte planes, as a difference from `base` if there is one.

    With a width of 0, only the chunks that have not changed are coded, which costs next to no time.
    """

    width: Width
    base: Annotated[bytes, Meta(max_length=32)] = b""
    # From each file offset on, how far away the matching bytes of the base are.
    shifts: Annotated[tuple[tuple[Count, Shift], ...], Meta(max_length=MAX_SHIFTS)] = ()
    id: CodingId = BYTE_PLANES

    @property
    def tag(self) -> bytes:
        """Names the coding in a chunk frame. Raw chunks have the empty tag."""
        return bytes([self.id, self.width]) + self.base[:7]


class Place(Message, frozen=True):
    """A device's part in a round. It is also the ticket that the device shows to its parents."""

    config_sha256: Digest
    round: Count
    revision: Count
    certificate: Digest
    routes: Annotated[tuple[Route, ...], Meta(min_length=1, max_length=MAX_STRIPES)]
    codings: Annotated[tuple[Coding, ...], Meta(max_length=4)] = ()  # Best first.
    site: Text = ""
    metered: bool = False
    reachable: bool = False  # Its parents will dial it.
    retired: bool = False  # Messages are arrays, so a field that has no more use keeps its position.
    report_ms: Count = 500
    rate: Count = 0  # Bytes a second that each stripe should bring, or 0 if nobody knows.
    errors_seen: Count = 0
    cancelled: bool = False
    # Those that it links to, besides the trees, to pull late chunks. With none, it takes only what its parents push.
    neighbours: Annotated[tuple[Peer, ...], Meta(max_length=MAX_NEIGHBOURS)] = ()
    inside: bool = False  # Its site has another gateway, so it pulls only from within the site.
    channel: Name = DEFAULT_CHANNEL
    removed_at: Count = 0  # The channel was removed after this round, so its models up to it go.

    @property
    def ends_channel(self) -> bool:
        """Such a place is also cancelled."""
        return self.removed_at == self.round


class Assignment(Message, frozen=True):
    """A device's target in one channel."""

    config: Signed
    place: Signed

    @property
    def size(self) -> int:
        return sum(len(part.payload) + len(part.signature) for part in (self.config, self.place))


class Introduction(Message, frozen=True):
    """Dial this peer now, since it is dialling you."""

    certificate: Digest  # Of the device that it is for.
    peer: Peer


class Assignments(Message, frozen=True):
    """The payload of a device's `config` topic: the targets that it has yet to confirm, or else its newest."""

    items: Annotated[tuple[Assignment, ...], Meta(max_length=MAX_CHANNELS)]
    introduction: Signed | None = None  # It comes alone, and is not retained.


def fitting(assignments: Iterable[Assignment]) -> list[Assignment]:
    """The first of these, as many as leave room in one message."""
    candidates = list(islice(assignments, MAX_CHANNELS))
    totals = accumulate(assignment.size for assignment in candidates)
    return [each for each, total in zip(candidates, totals, strict=True) if total <= MAX_MESSAGE_BYTES // 2]


class Bulletin(Message, frozen=True):
    fleet: Name
    epoch: Nonce  # New on each of the coordinator's connections. Devices answer it with their status.
    hosts: Annotated[tuple[Text, ...], Meta(max_length=MAX_ADDRESSES)]
    revoked: Annotated[tuple[Digest, ...], Meta(max_length=MAX_REVOKED)]
    protocol: Count = 1


class KeyMessage(Message, frozen=True):
    """The payload of the `key` topic."""

    first_key: PublicKey
    successors: Annotated[tuple[Signed, ...], Meta(max_length=MAX_KEYS)]  # Each key, signed by the one before.
    bulletin: Signed


class Traffic(Message, frozen=True):
    """What a host has moved since its last report."""

    send_rate: Rate  # Out of its site.
    is_uplink_full: bool  # It had more to send than the network would take.
    receivers: Count = 0  # The most that it was sending to at once.
    is_choked: bool = False  # Its uplink is so slow that it has stopped relaying.
    receive_rate: Rate = 0
    silent_parents: Annotated[tuple[Name, ...], Meta(max_length=MAX_STRIPES)] = ()


class Held(Message, frozen=True):
    round: Count
    sha256: Digest
    channel: Name = DEFAULT_CHANNEL


class Position(Message, frozen=True):
    """How far a device has come with its target in one channel."""

    channel: Name
    round: Count
    revision: Count  # Of its place.
    verified_bytes: Count = 0
    wire_bytes: Count = 0
    failure: Text = ""
    is_on_trial: bool = False  # It has the model and relays it, but `accept_model` runs or, with a failure, said no.
    proof: Assignment | None = None  # For a coordinator that has lost track of rounds.


class Punch(Message, frozen=True):
    """How dialling a peer through its router went."""

    peer: Name
    ip_version: Count  # 0 if it failed.


class Status(Message, frozen=True):
    instance: Nonce  # New in each agent process.
    online: bool = False
    epoch: Nonce = b""
    addresses: Addresses = ()
    lan: Nonce = b""  # A digest of its subnet and its router's hardware address.
    upload_limit: Count = 0  # Bytes a second, as is the next.
    coder_speed: Count = 0
    held: Annotated[tuple[Held, ...], Meta(max_length=MAX_LISTED_CHANNELS * REPORTED_MODELS)] = ()  # Newest first.
    retired_round: Count = 0
    retired_verified: Count = 0
    retired_wire: Count = 0
    retired_failure: Text = ""
    retired_list: Annotated[tuple[msgspec.Raw, ...], Meta(max_length=32)] = ()
    answers: bool = False  # It is the first status since a roll call.
    retired_proof: Assignment | None = None
    protocol: Count = 1
    version: Annotated[str, Meta(max_length=32)] = ""
    codings: Annotated[tuple[CodingId, ...], Meta(max_length=16)] = ()  # Those that it can decode.
    retired_revision: Count = 0
    retired_count: Count = 0
    warning: Text = ""  # A trouble that does not keep it from getting models.
    key_digest: Nonce = b""  # Of the last key message that it accepted, so that a dropped one is sent again.
    traffic: Traffic | None = None
    positions: Annotated[tuple[Position, ...], Meta(max_length=MAX_LISTED_CHANNELS)] = ()
    is_partial: bool = False  # A report of progress: it has no models, and only the positions under way.
    download_limit: Count = 0
    is_proxied: bool = False
    knocks: Annotated[tuple[Name, ...], Meta(max_length=MAX_PUNCHES)] = ()  # Those that it wants an introduction to.
    punches: Annotated[tuple[Punch, ...], Meta(max_length=MAX_PUNCHES)] = ()  # Since its last status.


class Kind(StrEnum):
    BAD_CHUNK = "bad_chunk"
    BAD_FRAME = "bad_frame"
    PARENT_UNREACHABLE = "parent_unreachable"
    PARENT_LOST = "parent_lost"
    PARENT_STALLED = "parent_stalled"
    BAD_CODING = "bad_coding"
    BAD_BASE = "bad_base"
    STORED_CHUNK = "stored_chunk"
    FILE_HASH = "file_hash"
    DISK = "disk"
    BAD_CONFIG = "bad_config"
    OLD_ROUND = "old_round"
    BAD_KEY = "bad_key"
    COMMAND = "command"
    REJECTED = "rejected"
    CLONED = "cloned"


class ErrorReport(Message, frozen=True):
    sequence: Count
    round: Count
    kind: Kind
    chunk: Count | None = None
    sender: Name | None = None
    detail: Text = ""


T = TypeVar("T")


def encode(message: object) -> bytes:
    return bytes([FORMAT]) + msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[T], limit: int = MAX_MESSAGE_BYTES) -> T:
    if len(data) > limit:
        raise Untrusted(f"a message of {len(data)} bytes is over the limit of {limit}")
    if data[:1] != bytes([FORMAT]):
        raise OtherFormat(f"the message is not in format {FORMAT}; is one end newer than the other?")
    try:
        return msgspec.msgpack.decode(data[1:], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Untrusted(f"the message is malformed: {error}") from None
