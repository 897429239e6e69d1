"""A host's way out: admits receivers' streams, and sends what the scheduler picks."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, Place, Signed, Traffic
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk, Unavailable
from treecast_core.relay.content.coding import KNOWN_CODINGS
from treecast_core.relay.content.sources import FindBase
from treecast_core.relay.events import BaseSuspected, ChunkDamaged, RelayEvent, RelayStalled
from treecast_core.relay.limit import RateLimit
from treecast_core.relay.sending.gauge import Gauge, Reading
from treecast_core.relay.sending.loader import ChunkCache, Loader
from treecast_core.relay.sending.scheduler import Scheduler
from treecast_core.relay.sending.seeding import Seeding, Taker
from treecast_core.relay.sending.streams import Coverage, SendQueue, SendStream, Terms
from treecast_core.relay.sending.window import SendWindow
from treecast_core.relay.tempo import Tempo
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now


@dataclass(frozen=True)
class Offer:
    """A file that this host serves, and on what terms."""

    file: ChunkFile
    config_sha256: bytes
    site: str = ""
    is_metered: bool = False  # Then it serves nobody outside its site.
    may_encode: bool = True
    is_root: bool = False

    def is_local(self, place: Place) -> bool:
        return self.site != "" and place.site == self.site

    def admits(self, place: Place) -> bool:
        return place.config_sha256 == self.config_sha256 and (self.is_local(place) or not self.is_metered)


FindOffer = Callable[[Place], Offer | Unavailable]


class Upload:
    def __init__(
        self,
        check_ticket: Callable[[Signed, bytes], Place],
        find_offer: FindOffer,
        find_base: FindBase,
        emit: Callable[[RelayEvent], None],
        tempo: Tempo,
        cache_bytes: int,
        limit: RateLimit,
    ) -> None:
        self._check_ticket, self._find_offer, self._find_base, self._emit = check_ticket, find_offer, find_base, emit
        self._tempo = tempo
        self._queues: dict[Link, SendQueue] = {}
        self._link_of: dict[SendQueue, Link] = {}
        self._queue_of: dict[SendStream, SendQueue] = {}
        self._cache = ChunkCache(cache_bytes)
        self._loader = Loader(self._cache, find_base, lambda: len(self._queue_of))
        self._window, self._gauge = SendWindow(), Gauge()
        self._scheduler = Scheduler(self._loader.first_ready, self._window.has_room, limit)
        self._coverages: dict[int, Coverage] = {}  # By round, as is the next.
        self._seedings: dict[int, Seeding] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        await self._loader.run(self._on_loaded)

    @property
    def sent_bytes(self) -> int:
        return self._scheduler.sent_bytes

    def take_sample(self) -> Traffic:
        return self._gauge.take_sample()

    def serves(self, link: Link) -> bool:
        return link in self._queues

    def receivers(self, file: ChunkFile, *, only_local: bool) -> list[str]:
        """Those that take this file from us, and could give some of it back."""
        return [
            self._link_of[queue].peer
            for stream, queue in self._queue_of.items()
            if (terms := stream.terms) and terms.file is file
            if terms.is_local or not (only_local or terms.place.metered)
        ]

    def passed_on(self, file: ChunkFile) -> int:
        return coverage.sent if (coverage := self._coverages.get(file.config.round)) else 0

    # Streams

    def on_frame(self, link: Link, frame: frames.ToSender) -> None:
        queue = self._queue_for(link)
        stream = queue.streams.get(frame.stream)
        match frame:
            case frames.Subscribe():
                if len(frame.ticket.payload) > frames.MAX_CONTROL_FRAME:  # The link may allow large frames, for chunks.
                    raise Untrusted("its ticket is over the limit")
                if not stream:
                    if len(queue.streams) >= frames.MAX_STREAMS:
                        raise Untrusted(f"it opened more than {frames.MAX_STREAMS} streams")
                    stream = queue.streams[frame.stream] = SendStream(frame, self._tempo)
                    self._queue_of[stream] = queue
                stream.update(frame)
                self._admit(stream)
            case frames.Request() if stream:
                stream.on_request(frame, now())
                if frame.claimed:
                    self._tell_news(queue, now())
            case frames.Credit() if stream:
                stream.grant(frame.credit)
            case frames.Unsubscribe() if stream:
                self._end(stream)
        self._send([queue])

    def _queue_for(self, link: Link) -> SendQueue:
        if not (queue := self._queues.get(link)):
            queue = self._queues[link] = SendQueue()
            self._link_of[queue] = link
        return queue

    def _end(self, stream: SendStream) -> None:
        stream.terms = None
        queue = self._queue_of.pop(stream)
        del queue.streams[stream.request.stream]

    def on_close(self, link: Link) -> None:
        if queue := self._queues.get(link):
            self._remove(queue)

    def _remove(self, queue: SendQueue) -> None:
        for stream in list(queue.streams.values()):
            self._end(stream)
        self._scheduler.remove(queue)
        link = self._link_of.pop(queue)
        self._window.forget(link)
        del self._queues[link]

    def review(self) -> None:
        """Decides on every stream again, after a change of round, key or revocations."""
        for stream in list(self._queue_of):
            self._admit(stream)
        rounds = {stream.file.config.round for stream in self._queue_of if stream.file}
        self._coverages = {number: each for number, each in self._coverages.items() if number in rounds}
        self._cache.keep_only(rounds)
        self._send(self._link_of)

    def _admit(self, stream: SendStream) -> None:
        queue = self._queue_of[stream]
        link = self._link_of[queue]
        stream.terms = None
        try:
            place = self._check_ticket(stream.request.ticket, link.certificate)
        except Untrusted:
            return  # It gets nothing, but it may be honest, and ahead of us in a key rotation.
        offer = self._find_offer(place)
        # Each stream that is served costs memory, and no child needs two for one round.
        is_second = any(other.file and other.file.config.round == place.round for other in queue.streams.values())
        if isinstance(offer, Offer) and offer.admits(place) and not is_second:
            coverage = self._coverages.setdefault(place.round, Coverage())
            terms = Terms(offer.file, place, coverage, offer.is_local(place), offer.is_root)
            stream.serve(terms, self._choose_coding(place, stream.request) if offer.may_encode else None)
            self._seed_through(stream, terms, link.round_trip)
        elif offer is not Unavailable.NOT_YET:
            self._end(stream)
            link.send(frames.Decline(stream.request.stream))

    def _seed_through(self, stream: SendStream, terms: Terms, round_trip: float) -> None:
        place, count = terms.place, terms.file.config.chunks
        if not terms.is_root or all(peer.id != ROOT for peer in place.neighbours):
            stream.seeding = None
            return
        if place.round not in self._seedings:
            self._seedings[place.round] = Seeding(count, self._tempo, now(), self._wake_all)
        taker = stream.seeding[1] if stream.seeding else Taker(round_trip)
        taker.follow(place, count)
        stream.seeding = self._seedings[place.round], taker

    def _choose_coding(self, place: Place, request: frames.Subscribe) -> Coding | None:
        for coding in place.codings:
            if coding.tag in request.refused:
                self._emit(BaseSuspected(coding.base))
            elif coding.id in KNOWN_CODINGS and (not coding.base or self._find_base(coding.base)):
                return coding
        return None

    # Sending

    def is_awaited(self, file: ChunkFile, index: int) -> bool:
        return bool(self._awaiting(file, index))

    def _awaiting(self, file: ChunkFile, index: int) -> list[SendQueue]:
        bit = 1 << index
        return [queue for stream, queue in self._queue_of.items() if stream.to_push & bit and stream.file is file]

    def forward(self, file: ChunkFile, index: int, chunk: CodedChunk, *, is_unplanned: bool) -> None:
        """Passes on a chunk that has just been verified. No tree carries an unplanned one, so every child gets it."""
        self._cache.put((file.config.round, index, chunk.tag), chunk)
        for stream in self._queue_of if is_unplanned else ():
            if stream.file is file:
                stream.push_also(index)
        if queues := self._awaiting(file, index):
            self._send(queues)

    def _on_loaded(self, stream: SendStream, damage: list[ChunkDamaged]) -> None:
        for event in damage:
            self._emit(event)
        if damage:
            self.review()
        elif queue := self._queue_of.get(stream):
            self._send([queue])

    def on_drained(self, link: Link) -> None:
        if queue := self._queues.get(link):
            self._tell_news(queue, now())
            queue.is_blocked = link.blocked
            self._send([queue])

    def _tell_news(self, queue: SendQueue, time: float) -> None:
        link = self._link_of[queue]
        for stream in queue.streams.values():
            if not link.blocked and (news := stream.take_news(time)):
                link.send(news)

    def _wake_all(self) -> None:
        for stream, queue in self._queue_of.items():
            if stream.seeding:
                self._scheduler.wake(queue)

    def _send(self, woken: Iterable[SendQueue] = ()) -> None:
        for queue in woken:
            self._scheduler.wake(queue)
        time = now()
        while turn := self._scheduler.next_frame(time):
            queue, data = turn
            link = self._link_of[queue]
            link.write(data)
            queue.is_blocked = link.blocked
            self._scheduler.wake(queue)
            if not queue.is_local:
                self._window.on_written(link, len(data), time)
        resume_at = self._scheduler.resume_at(time) + 1e-6  # A timer may fire a tick of the clock early.
        if resume_at < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(resume_at, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._send()

    def tick(self, receive_rate: float) -> bool:
        """Sheds what has queued, and sends news and heartbeats. Returns whether any stream is open."""
        time = now()
        for queue in [queue for queue in self._link_of if not queue.streams]:
            self._remove(queue)
        self._measure(receive_rate, time)
        self._direct_seeding(time)
        for stream, queue in self._queue_of.items():
            stream.tick(time, is_choked=self._gauge.is_choked)
            if (link := self._link_of[queue]).blocked:
                continue
            if news := stream.take_news(time):
                link.send(news)
            elif time - link.last_sent >= frames.HEARTBEAT_SECONDS and stream.is_waited_on:
                link.send(frames.Heartbeat())
        return bool(self._queue_of)

    def _measure(self, receive_rate: float, time: float) -> None:
        busy = self._window.busy_links
        blocked = sum(queue.is_blocked and not queue.is_local for queue in self._link_of)
        self._window.tick(time)
        reading = Reading(time, self._window.delivered, busy, blocked, self._scheduler.is_held_back)
        self._gauge.note(reading, self._tempo.round_trip, receive_rate)

    def _direct_seeding(self, time: float) -> None:
        planned: dict[Seeding, dict[Taker, int]] = {}
        for stream, queue in self._queue_of.items():
            if stream.terms and stream.seeding:
                seeding, taker = stream.seeding
                if stream.to_push and seeding.take_stalled(taker, time, self._link_of[queue].last_heard):
                    self._emit(RelayStalled(stream.terms.place.round, self._link_of[queue].peer))
                planned.setdefault(seeding, {})[taker] = stream.to_push
        self._seedings = {number: each for number, each in self._seedings.items() if each in planned}
        for seeding, takers in planned.items():
            seeding.tick(takers, time)
        if planned:
            self._wake_all()
            self._send()

    def clear_cache(self) -> None:
        self._cache.keep_only(())
