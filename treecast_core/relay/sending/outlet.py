"""What we owe one link, and the next frame that pays some of it."""

from collections import deque
from dataclasses import dataclass, field

from treecast_core.protocol.messages import Coding, Place
from treecast_core.relay.content import chunks
from treecast_core.relay.content.share import Piece, Share
from treecast_core.relay.sending.cache import Key
from treecast_core.relay.wire.frames import Chunk, Frame, Hashes, Padding, Subscribe
from treecast_core.relay.wire.link import Link
from treecast_core.relay.wire.meter import RAMP_ROUND_TRIPS
from treecast_core.system.daemon import now

PACED_BELOW = 50_000  # On a link this slow one burst fills the queue, and TCP then stalls for seconds.
PACING_FACTOR = 1.5
PROBE_SECONDS = 0.7
PROBE_BYTES = 2 << 20
PADDING = bytes(8 << 10)


@dataclass(eq=False)
class Outlet:
    link: Link
    request: Subscribe | None = None
    share: Share | None = None  # None while the request waits for its round.
    coding: Coding | None = None
    owed: int = 0
    sent: int = 0
    ready: deque[int] = field(default_factory=deque)  # Owed and verified, in sending order.
    hashes_sent: bool = False
    load_chunks: int = 2
    padding_left: int | None = None
    padding_until: float = 0
    # The rest is for taking turns.
    backlog: bool = False
    throttles: int = 0
    rate: int = 0  # What the plan promises this child, if it knows.
    due: float = 0  # When its next frame is due, at that rate.
    yielding: bool = False

    @property
    def owes_hashes(self) -> bool:
        return bool(self.request and self.request.hashes and not self.hashes_sent)

    @property
    def is_waited_on(self) -> bool:
        return self.request is not None and (self.share is None or bool(self.owed) or self.owes_hashes)

    def key(self, index: int) -> Key:
        assert self.share
        return self.share.config.round, index, self.coding.tag if self.coding else b""

    def start_afresh(self) -> None:
        self.sent, self.hashes_sent, self.load_chunks = 0, False, 2

    def serve(self, share: Share, place: Place, coding: Coding | None) -> None:
        """Its request has been granted."""
        assert self.request
        count, stripes = share.config.chunks, len(place.routes)
        self.share, self.coding = share, coding
        self.owed = int.from_bytes(self.request.wanted, "little") & chunks.everything(count) & ~self.sent
        self.ready = deque(chunks.members(self.owed & share.have))
        carried = sum(bool(chunks.stripe(index, stripes, count) & self.owed) for index in range(stripes))
        self.rate, self.due = place.rate * carried, now()
        self.link.pace(PACING_FACTOR * self.rate if 0 < self.rate < PACED_BELOW else None)

    def start_probe(self) -> None:
        self.link.pace(None)
        self.padding_left = PROBE_BYTES
        self.padding_until = now() + PROBE_SECONDS + RAMP_ROUND_TRIPS * self.link.round_trip

    def next_frame(self, piece: Piece | None) -> Frame | None:
        """`piece` is the first of the ready chunks, if that is in memory."""
        share, stamp = self.share, int(now() * 1000)
        if share and share.hashes is not None and self.owes_hashes:
            self.hashes_sent = True
            return Hashes(share.config.round, share.hashes)
        if self.padding_left is not None and (self.padding_left <= 0 or now() >= self.padding_until):
            self.padding_left = None
            return Padding(stamp, self.backlog, b"")
        if share and piece:
            index = self.ready.popleft()
            self.owed &= ~(1 << index)
            self.sent |= 1 << index
            return Chunk(share.config.round, index, piece.tag, stamp, self.backlog, piece.data)
        if self.padding_left is None or (share and self.ready):  # A real chunk is on its way from the disk.
            return None
        self.padding_left -= len(PADDING)
        return Padding(stamp, self.backlog, PADDING)
