"""What we owe each stream and each link, and the next frame that pays some of it. Pure."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from treecast_core.protocol.messages import Coding, Place
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk
from treecast_core.relay.wire.frames import Chunk, Frame, Hashes, Padding, Subscribe
from treecast_core.relay.wire.meter import RAMP_ROUND_TRIPS

PACED_BELOW = 50_000  # On a link this slow one burst fills the queue, and TCP then stalls for seconds.
PACING_FACTOR = 1.5
PROBE_SECONDS = 0.7
PROBE_BYTES = 2 << 20
PADDING = bytes(8 << 10)


@dataclass(eq=False)
class SendStream:
    request: Subscribe
    file: ChunkFile | None = None  # None while the request waits for its round.
    coding: Coding | None = None
    rate: int = 0  # What the plan promises this child, if it knows.
    credit: int = 0
    spent: int = 0
    owed: int = 0
    sent: int = 0
    ready: deque[int] = field(default_factory=deque)  # The chunks that are owed and verified, in sending order.
    has_sent_hashes: bool = False

    @property
    def owes_hashes(self) -> bool:
        return self.request.hashes and not self.has_sent_hashes

    @property
    def is_waited_on(self) -> bool:
        return self.file is None or bool(self.owed) or self.owes_hashes

    @property
    def lacks_credit(self) -> bool:
        return self.spent >= self.credit and bool(self.ready)

    def update(self, request: Subscribe) -> None:
        self.request = request
        self.grant(request.credit)
        if request.again:
            self.sent, self.has_sent_hashes = 0, False

    def grant(self, credit: int) -> None:
        self.credit = max(self.credit, credit)

    def serve(self, file: ChunkFile, place: Place, coding: Coding | None) -> None:
        count, stripes = file.config.chunks, len(place.routes)
        self.file, self.coding = file, coding
        self.owed = int.from_bytes(self.request.wanted, "little") & chunks.everything(count) & ~self.sent
        self.ready = deque(chunks.members(self.owed & file.have))
        carried = sum(bool(chunks.stripe(index, stripes, count) & self.owed) for index in range(stripes))
        self.rate = place.rate * carried

    def suspend(self) -> None:
        self.file, self.rate = None, 0
        self.ready.clear()

    def awaits(self, file: ChunkFile, index: int) -> bool:
        return file is self.file and bool(self.owed >> index & 1)

    def on_verified(self, index: int) -> None:
        self.ready.append(index)

    def next_frame(self, first_ready: "FirstReady", stamp: int, backlog: bool) -> Frame | None:
        if not self.file:
            return None
        if self.owes_hashes and self.file.hashes is not None:
            self.has_sent_hashes = True
            return Hashes(self.request.stream, self.file.hashes)
        if not self.ready or self.lacks_credit or not (chunk := first_ready(self)):
            return None
        index = self.ready.popleft()
        self.owed &= ~(1 << index)
        self.sent |= 1 << index
        frame = Chunk(self.request.stream, index, chunk.tag, stamp, backlog, chunk.data)
        self.spent += frame.cost
        return frame


FirstReady = Callable[[SendStream], CodedChunk | None]  # A stream's next chunk, if that is in memory.


@dataclass(eq=False)
class SendQueue:
    """All that we owe one link. Its streams take turns, and a probe pads what they leave idle."""

    streams: dict[int, SendStream] = field(default_factory=dict)
    is_blocked: bool = False  # The network has yet to take the last frame.
    _padding_left: int | None = None
    _padding_until: float = 0

    @property
    def rate(self) -> int:
        return sum(stream.rate for stream in self.streams.values())

    @property
    def pacing_rate(self) -> float | None:
        return PACING_FACTOR * self.rate if 0 < self.rate < PACED_BELOW else None

    @property
    def lacks_credit(self) -> bool:
        return any(stream.lacks_credit for stream in self.streams.values())

    @property
    def may_have_more(self) -> bool:
        return self._padding_left is not None or any(each.ready or each.owes_hashes for each in self.streams.values())

    @property
    def is_empty(self) -> bool:
        return not self.streams and self._padding_left is None

    def start_probe(self, round_trip: float, now: float) -> None:
        self._padding_left = PROBE_BYTES
        self._padding_until = now + PROBE_SECONDS + RAMP_ROUND_TRIPS * round_trip

    def end_probe(self) -> None:
        self._padding_until = 0

    def next_frame(self, first_ready: FirstReady, backlog: bool, now: float) -> Frame | None:
        stamp = int(now * 1000)
        if self._padding_left is not None and (self._padding_left <= 0 or now >= self._padding_until):
            self._padding_left = None
            return Padding(stamp, backlog, b"")
        for stream_id, stream in self.streams.items():
            if frame := stream.next_frame(first_ready, stamp, backlog):
                self.streams[stream_id] = self.streams.pop(stream_id)  # It goes to the back of the line.
                return frame
        is_loading = any(stream.ready for stream in self.streams.values())
        if self._padding_left is None or is_loading:
            return None
        self._padding_left -= len(PADDING)
        return Padding(stamp, backlog, PADDING)
