"""What travels on a link: a four-byte length, then one frame. Bytes in, frames out; no sockets here.

A link carries any number of streams in each direction. The end that wants chunks opens one, and chooses its id. It
also gives the stream credit, so that a receiver that cannot keep up stops that stream and not the link.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import (
    MAX_CHANNELS,
    MAX_CHUNK_BYTES,
    MAX_CHUNKS,
    MAX_FILE_BYTES,
    MAX_MANIFEST_BYTES,
    MAX_METADATA_BYTES,
    MAX_STRIPES,
    MIN_CHUNK_BYTES,
    Coding,
    Count,
    Digest,
    Message,
    Nonce,
    Route,
    Signed,
    Text,
)
from treecast_core.system.framing import framed

HEARTBEAT_SECONDS = 0.2
MAX_CONTROL_FRAME = 64 << 10
MAX_DATA_FRAME = MAX_CHUNK_BYTES + 64  # Allowed only from a peer that we expect chunks, a survey or an order from.
MAX_FOLDER_FRAME = MAX_DATA_FRAME + MAX_MANIFEST_BYTES  # The same, for a folder.
MAX_DESCRIPTION_BYTES = MAX_CHUNK_BYTES - 1024  # A reply's survey and layout together.
MAX_STREAMS = 2 * MAX_CHANNELS  # In each direction of a link.
CHUNK_OVERHEAD_BYTES = 256  # What Python spends on a chunk, which matters for those that code to almost nothing.
MIN_WEIGHT, MAX_WEIGHT = 1e-18, 1e18
SUFFIX_PATTERN = r"\A\.[A-Za-z0-9]{1,16}\Z"

Bitmap = Annotated[bytes, Meta(max_length=MAX_CHUNKS // 8)]  # A set of chunks.


class Subscribe(Message, frozen=True, tag=1):
    """Push me these chunks as you verify them. It opens the stream, or replaces what was asked on it."""

    stream: Count
    ticket: Signed
    wanted: Bitmap
    credit: Count
    hashes: bool = False
    again: bool = False  # Even those that you have already sent.
    refused: Annotated[tuple[Nonce, ...], Meta(max_length=8)] = ()  # Tags of codings that did not work.


class Request(Message, frozen=True, tag=11):
    """Each chunk that is pulled or claimed gets an answer: the chunk itself, or news that it is shed."""

    stream: Count
    need: Count = 0  # How many chunks I lack, or 0 while my parents keep up. It holds until the next request.
    pulled: Bitmap = b""  # Send me these.
    claimed: Bitmap = b""  # Do not send these after all: I will get them elsewhere.
    passed_on: Bitmap = b""  # For the root: I am no longer the only device with these.


class News(Message, frozen=True, tag=12):
    stream: Count
    offered: Bitmap  # All that you may pull.
    shed: Bitmap = b""  # I will not send these unless you pull them.


class Credit(Message, frozen=True, tag=10):
    """Send chunks while the cost of all that you have sent on the stream is below this."""

    stream: Count
    credit: Count


class Unsubscribe(Message, frozen=True, tag=2):
    stream: Count


class Decline(Message, frozen=True, tag=3):
    """Ask someone else."""

    stream: Count


class Heartbeat(Message, frozen=True, tag=4):
    pass


class Hashes(Message, frozen=True, tag=5):
    stream: Count
    hashes: bytes
    manifest: bytes = b""


class Chunk(Message, frozen=True, tag=6):
    stream: Count
    index: Count
    coding: Nonce
    data: bytes

    @property
    def cost(self) -> int:
        return len(self.data) + CHUNK_OVERHEAD_BYTES


class Checkup(Message, frozen=True, tag=8):
    """Asks the root how it sees this device. This frame and its answer are the same in every protocol version."""


class Diagnosis(Message, frozen=True, tag=9):
    ok: bool
    text: str


class Hello(Message, frozen=True, tag=25):
    """To the root, which so learns what the device's router makes of its listening port."""

    port: Count  # That this link was dialled from.
    ip_versions: Annotated[tuple[int, ...], Meta(max_length=2)]  # All that the device has.


# The way up. A device tells the root of each reply. An attempt then brings one reply, or the sum of a group's.


class Notice(Message, frozen=True, tag=13):
    """I have a reply to this round."""

    round: Count
    model: Digest
    size: Annotated[int, Meta(ge=0, le=MAX_FILE_BYTES)]
    sha256: Digest
    suffix: Annotated[str, Meta(pattern=SUFFIX_PATTERN)]
    weight: Annotated[float, Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)]
    metrics: Annotated[bytes, Meta(max_length=MAX_METADATA_BYTES)]  # A JSON object, or nothing.
    layout: Digest | None  # Of its tensors' names, types and shapes, if it can be averaged.


class Withdrawal(Message, frozen=True, tag=14):
    round: Count


class Receipt(Message, frozen=True, tag=15):
    round: Count
    is_refused: bool  # Otherwise it has been taken.


class RollCall(Message, frozen=True, tag=16):
    """Opens an attempt."""

    attempt: Count
    round: Count
    is_sum: bool
    with_layout: bool = False
    may_code: bool = False
    has_base: bool = False


class Ready(Message, frozen=True, tag=17):
    attempt: Count
    secret: Annotated[bytes, Meta(min_length=32, max_length=32)]  # For this attempt's pad, and no other.
    survey: bytes = b""
    layout: bytes = b""
    coding: Coding | None = None


class Order(Message, frozen=True, tag=18):
    """Send this many chunks. A sum has a scale, and a copy starts at an offset."""

    attempt: Count
    routes: Annotated[tuple[Route, ...], Meta(min_length=1, max_length=MAX_STRIPES)]
    chunks: Count
    chunk_size: Annotated[int, Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    scale: bytes = b""
    is_stochastic: bool = False
    offset: Count = 0


class Fetch(Message, frozen=True, tag=19):
    """From a parent: send this stripe's addends, until you have sent this many."""

    attempt: Count
    stripe: Annotated[int, Meta(ge=0, lt=MAX_STRIPES)]
    credit: Count


class Addend(Message, frozen=True, tag=20):
    attempt: Count
    stripe: Count
    data: bytes


class Poll(Message, frozen=True, tag=21):
    attempt: Count


class Lag(Message, frozen=True, tag=22):
    """The answer to a poll: in each stripe, the child that I am waiting for, or nothing."""

    attempt: Count
    children: Annotated[tuple[Text, ...], Meta(max_length=MAX_STRIPES)]


class Trouble(Message, frozen=True, tag=23):
    """I cannot go on, because of this peer or, with none, by my own fault."""

    attempt: Count
    peer: Text
    why: Text


class Dismissal(Message, frozen=True, tag=24):
    attempt: Count


ToSender = Subscribe | Request | Credit | Unsubscribe
ToReceiver = Chunk | News | Hashes | Decline
Upward = Notice | Withdrawal | Receipt | RollCall | Ready | Order | Fetch | Addend | Poll | Lag | Trouble | Dismissal
Frame = ToSender | ToReceiver | Upward | Heartbeat | Hello | Checkup | Diagnosis

_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


def pack(frame: Frame) -> bytes:
    return framed(msgspec.msgpack.encode(frame))


class FrameReader:
    def __init__(self) -> None:
        self.limit = MAX_CONTROL_FRAME
        self._buffer = bytearray()

    def allow(self, size: int) -> None:
        self.limit = max(self.limit, size)

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4:
            length = int.from_bytes(buffer[:4])
            if length > self.limit:
                raise Untrusted(f"a frame of {length} bytes is over the limit of {self.limit}")
            if len(buffer) < 4 + length:
                return
            try:
                frame = _decoder.decode(buffer[4 : 4 + length])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise Untrusted(f"a frame is malformed: {error}") from None
            del buffer[: 4 + length]
            yield frame
