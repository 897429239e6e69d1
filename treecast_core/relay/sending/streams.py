"""What we owe each stream and each link, and the next frame that pays some of it. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from treecast_core.protocol.messages import Coding, Place
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk
from treecast_core.relay.sending.seeding import Seeding, Taker
from treecast_core.relay.tempo import History, Tempo
from treecast_core.relay.wire.frames import Chunk, Frame, Hashes, News, Request, Subscribe

SHED_BEATS = 3
NEWS_PER_TICK = 3  # News is outside the upload limit, so a receiver must not be able to ask for much of it.
QUIET_NEWS_BEATS = 4  # A hungry receiver gets news at every beat, or this seldom while it waits for what it pulled.


class Urgency(IntEnum):
    UNBOUNDED = 0  # Outside the uplink's window: a LAN is not the uplink, and the root's children may be many and slow.
    PUSH = 1  # A whole subtree waits for it.
    PULL = 2


@dataclass
class Coverage:
    """What a host has sent of one round, to anyone."""

    sent: int = 0


@dataclass(frozen=True)
class Terms:
    """What a stream was admitted to."""

    file: ChunkFile
    place: Place
    coverage: Coverage
    is_local: bool  # Its receiver is in our site.
    is_root: bool  # We have all chunks from the start, so that they queue says nothing.


@dataclass(eq=False)
class SendStream:
    request: Subscribe
    tempo: Tempo
    terms: Terms | None = None  # None while the request waits for its round.
    coding: Coding | None = None
    seeding: tuple[Seeding, Taker] | None = None
    credit: int = 0
    spent: int = 0
    to_push: int = 0
    pulled: int = 0
    need: int = 0
    sent: int = 0
    has_sent_hashes: bool = False
    _shed: int = 0  # Told once is enough: a second notice could cross a pull.
    _newly_shed: int = 0
    _is_resting: bool = False
    _told: int = 0
    _news_left: int = NEWS_PER_TICK
    _news_due: float = 0
    _queued: History = field(default_factory=History)

    @property
    def file(self) -> ChunkFile | None:
        return self.terms.file if self.terms else None

    @property
    def owes_hashes(self) -> bool:
        return self.request.hashes and not self.has_sent_hashes

    @property
    def is_waited_on(self) -> bool:
        return not self.terms or bool(self.request.wanted) or self.owes_hashes

    @property
    def has_credit(self) -> bool:
        return self.spent < self.credit

    def update(self, request: Subscribe) -> None:
        self.request = request
        self.grant(request.credit)
        if request.again:
            self.sent, self.pulled, self.has_sent_hashes = 0, 0, False
        self.to_push = chunks.from_bitmap(request.wanted) & ~self.sent
        self._shed &= ~self.to_push
        self._newly_shed &= ~self.to_push

    def grant(self, credit: int) -> None:
        self.credit = max(self.credit, credit)

    def serve(self, terms: Terms, coding: Coding | None) -> None:
        self.terms, self.coding = terms, coding
        self._is_resting &= bool(terms.place.neighbours)
        self.to_push &= terms.file.everything

    def on_request(self, request: Request, now: float) -> None:
        if request.need and not self.need:
            self._news_due = now
        self.need = request.need
        self.pulled |= chunks.from_bitmap(request.pulled)
        self._shed &= ~self.pulled
        self._newly_shed &= ~self.pulled
        self._give_up(chunks.from_bitmap(request.claimed))
        if self.seeding:
            seeding, taker = self.seeding
            seeding.on_passed_on(taker, chunks.from_bitmap(request.passed_on), now)

    def _give_up(self, shed: int) -> None:
        self._newly_shed |= shed & ~self._shed
        self._shed |= shed
        self.to_push &= ~shed
        self.pulled &= ~shed

    def push_also(self, index: int) -> None:
        if self.request.wanted:
            self.to_push |= 1 << index & ~self._shed

    # Chunks

    def _pushable(self, file: ChunkFile) -> int:
        if not self.seeding:
            return 0 if self._is_resting else self.to_push & file.have
        seeding, taker = self.seeding
        return seeding.choices(taker, self.to_push)

    @property
    def urgency(self) -> Urgency | None:
        if not (terms := self.terms):
            return None
        pushable = self._pushable(terms.file)
        if not (pushable or self.pulled or self.owes_hashes):
            return None
        if terms.is_local or (terms.is_root and pushable & self.to_push):
            return Urgency.UNBOUNDED
        return Urgency.PUSH if pushable or self.owes_hashes else Urgency.PULL

    @property
    def upcoming(self) -> int:
        if not (terms := self.terms):
            return 0
        pushable = self._pushable(terms.file)
        # If we cannot send everything to everyone, our receivers had better get different chunks.
        fresh = pushable & ~terms.coverage.sent if terms.place.neighbours and not terms.is_root else 0
        return fresh or pushable or self.pulled & terms.file.have

    def next_frame(self, first_ready: "FirstReady", now: float) -> Frame | None:
        if not (terms := self.terms):
            return None
        if self.owes_hashes and terms.file.hashes is not None:
            self.has_sent_hashes = True
            manifest = b"" if terms.file.manifest is None else terms.file.manifest.compressed
            return Hashes(self.request.stream, terms.file.hashes, manifest)
        if not self.has_credit or not (ready := first_ready(self)):
            return None
        index, chunk = ready
        bit = 1 << index
        if self.seeding:
            seeding, taker = self.seeding
            seeding.on_sent(taker, index, now, as_planned=bool(self.to_push & bit), was_pulled=bool(self.pulled & bit))
        self.to_push &= ~bit
        self.pulled &= ~bit
        self.sent |= bit
        terms.coverage.sent |= bit
        frame = Chunk(self.request.stream, index, chunk.tag, chunk.data)
        self.spent += frame.cost
        return frame

    # News

    def tick(self, now: float, *, is_choked: bool) -> None:
        """Gives up the pushes that have queued for a while, if the receiver can pull them from others."""
        self._news_left = NEWS_PER_TICK
        if self.pulled and self.terms:
            self._give_up(self.pulled & ~self.terms.file.have)  # A chunk may go bad on disk after it was offered.
        if self.seeding:
            seeding, taker = self.seeding
            self._give_up(self.to_push & seeding.withheld(taker) & ~self.pulled)
        elif (terms := self.terms) and terms.place.neighbours and not terms.is_root:
            self._is_resting = is_choked and not terms.is_local
            if self._is_resting:
                self._give_up(self.pulled)
            if self.to_push:
                queued = self.to_push & terms.file.have
                self._queued.note(queued, now)
                self._give_up(queued & self._queued.at(now - SHED_BEATS * self.tempo.beat))

    def take_news(self, now: float) -> News | None:
        if not ((terms := self.terms) and terms.place.neighbours and self._news_left):
            return None
        offered = self.seeding[0].offered if self.seeding else 0 if self._is_resting else terms.file.have
        is_wanted = self.need > 0 or self.seeding is not None
        is_due = offered != self._told and ((is_wanted and now >= self._news_due) or offered == terms.file.everything)
        if not (is_due or self._newly_shed):
            return None
        news = News(self.request.stream, chunks.to_bitmap(offered), chunks.to_bitmap(self._newly_shed))
        self._news_due = now + self.tempo.beat * (1 if self.need and not self.pulled else QUIET_NEWS_BEATS)
        self._told, self._newly_shed, self._news_left = offered, 0, self._news_left - 1
        return news


FirstReady = Callable[[SendStream], tuple[int, CodedChunk] | None]  # A stream's next chunk, if that is in memory.


@dataclass(eq=False)
class SendQueue:
    """All that we owe one link. Its streams take turns."""

    streams: dict[int, SendStream] = field(default_factory=dict)
    is_blocked: bool = False  # The network has yet to take the last frame.

    @property
    def is_local(self) -> bool:
        return any(stream.terms and stream.terms.is_local for stream in self.streams.values())

    @property
    def urgency(self) -> Urgency | None:
        most = None
        for stream in self.streams.values():
            if (urgency := stream.urgency) is not None and (most is None or urgency < most):
                most = urgency
        return most

    @property
    def need(self) -> int:
        return max((stream.need for stream in self.streams.values()), default=0)

    def next_frame(self, first_ready: FirstReady, now: float) -> Frame | None:
        for stream_id, stream in self.streams.items():
            if frame := stream.next_frame(first_ready, now):
                self.streams[stream_id] = self.streams.pop(stream_id)  # It goes to the back of the line.
                return frame
        return None
