"""A host's way out: admits children's streams, and sends what the scheduler picks."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, Place, Signed
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk, FindBase, Unavailable
from treecast_core.relay.content.coding import KNOWN_CODINGS
from treecast_core.relay.events import BaseSuspected, ChunkDamaged, RelayEvent
from treecast_core.relay.sending.loader import ChunkCache, Loader
from treecast_core.relay.sending.scheduler import Scheduler
from treecast_core.relay.sending.streams import SendQueue, SendStream
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now


@dataclass(frozen=True)
class Offer:
    """A file that this host serves, and on what terms."""

    file: ChunkFile
    config_sha256: bytes
    only_site: str | None = None  # A metered device serves nobody outside its site.
    may_encode: bool = True

    def admits(self, place: Place) -> bool:
        is_within_reach = self.only_site is None or (place.site != "" and place.site == self.only_site)
        return place.config_sha256 == self.config_sha256 and is_within_reach


FindOffer = Callable[[int], Offer | Unavailable]


class Upload:
    def __init__(
        self,
        check_ticket: Callable[[Signed, bytes], Place],
        find_offer: FindOffer,
        find_base: FindBase,
        emit: Callable[[RelayEvent], None],
        cache_bytes: int,
        limit: int,
    ) -> None:
        self._check_ticket, self._find_offer, self._find_base, self._emit = check_ticket, find_offer, find_base, emit
        self._queues: dict[Link, SendQueue] = {}
        self._link_of: dict[SendQueue, Link] = {}
        self._queue_of: dict[SendStream, SendQueue] = {}
        self._cache = ChunkCache(cache_bytes)
        self._loader = Loader(self._cache, find_base, lambda: len(self._queue_of))
        self._scheduler = Scheduler(self._loader.first_ready, limit)
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        await self._loader.run(self._on_loaded)

    @property
    def sent_bytes(self) -> int:
        return self._scheduler.sent_bytes

    @property
    def peak_rate(self) -> int:
        return self._scheduler.peak_rate

    @property
    def receivers(self) -> int:
        return len(self._queues)

    def serves(self, link: Link) -> bool:
        return link in self._queues

    # Streams

    def on_frame(self, link: Link, frame: frames.Subscribe | frames.Credit | frames.Unsubscribe) -> None:
        queue = self._queue_for(link)
        stream = queue.streams.get(frame.stream)
        match frame:
            case frames.Subscribe():
                if len(frame.ticket.payload) > frames.MAX_CONTROL_FRAME:  # The link may allow large frames, for chunks.
                    raise Untrusted("its ticket is over the limit")
                if not stream:
                    if len(queue.streams) >= frames.MAX_STREAMS:
                        raise Untrusted(f"it opened more than {frames.MAX_STREAMS} streams")
                    stream = queue.streams[frame.stream] = SendStream(frame)
                    self._queue_of[stream] = queue
                stream.update(frame)
                self._admit(stream)
            case frames.Credit() if stream:
                stream.grant(frame.credit)
            case frames.Unsubscribe() if stream:
                self._end(stream)
                queue.end_probe()
        self._send([queue])

    def _queue_for(self, link: Link) -> SendQueue:
        if not (queue := self._queues.get(link)):
            queue = self._queues[link] = SendQueue()
            self._link_of[queue] = link
            self._scheduler.add(queue, now())
        return queue

    def _end(self, stream: SendStream) -> None:
        stream.suspend()
        queue = self._queue_of.pop(stream)
        del queue.streams[stream.request.stream]

    def on_close(self, link: Link) -> None:
        if queue := self._queues.get(link):
            self._remove(queue)

    def _remove(self, queue: SendQueue) -> None:
        for stream in list(queue.streams.values()):
            self._end(stream)
        self._scheduler.remove(queue)
        del self._queues[self._link_of.pop(queue)]

    def review(self) -> None:
        """Decides on every stream again, after a change of round, key or revocations."""
        for stream in list(self._queue_of):
            self._admit(stream)
        self._cache.keep_only({stream.file.config.round for stream in self._queue_of if stream.file and stream.owed})
        self._send()

    def _admit(self, stream: SendStream) -> None:
        queue = self._queue_of[stream]
        link = self._link_of[queue]
        stream.suspend()
        try:
            place = self._check_ticket(stream.request.ticket, link.certificate)
        except Untrusted:
            return  # It gets nothing, but it may be honest, and ahead of us in a key rotation.
        offer = self._find_offer(place.round)
        # Each stream that is served costs memory, and no child needs two for one round.
        is_second = any(other.file and other.file.config.round == place.round for other in queue.streams.values())
        if isinstance(offer, Offer) and offer.admits(place) and not is_second:
            stream.serve(offer.file, place, self._choose_coding(place, stream.request) if offer.may_encode else None)
            link.pace(queue.pacing_rate)
            self._scheduler.add(queue, now())
        elif offer is not Unavailable.NOT_YET:
            self._end(stream)
            link.send(frames.Decline(stream.request.stream))

    def _choose_coding(self, place: Place, request: frames.Subscribe) -> Coding | None:
        for coding in place.codings:
            if coding.tag in request.refused:
                self._emit(BaseSuspected(coding.base))
            elif coding.id in KNOWN_CODINGS and (not coding.base or self._find_base(coding.base)):
                return coding
        return None

    # Sending

    def is_awaited(self, file: ChunkFile, index: int) -> bool:
        return any(stream.awaits(file, index) for stream in self._queue_of)

    def forward(self, file: ChunkFile, index: int, chunk: CodedChunk) -> None:
        """Passes on a chunk that has just been verified."""
        self._cache.put((file.config.round, index, chunk.tag), chunk)
        if waiting := [stream for stream in self._queue_of if stream.awaits(file, index)]:
            for stream in waiting:
                stream.on_verified(index)
            self._send([self._queue_of[stream] for stream in waiting])

    def _on_loaded(self, stream: SendStream, damage: list[ChunkDamaged]) -> None:
        for event in damage:
            self._emit(event)
        if damage:
            self.review()
        elif queue := self._queue_of.get(stream):
            self._send([queue])

    def on_drained(self, link: Link) -> None:
        if queue := self._queues.get(link):
            queue.is_blocked = False
            self._send([queue])

    def _send(self, woken: Iterable[SendQueue] = ()) -> None:
        for queue in woken:
            self._scheduler.wake(queue)
        while turn := self._scheduler.next_frame(now()):
            queue, data = turn
            link = self._link_of[queue]
            link.write(data)
            queue.is_blocked = link.blocked
        resume_at = self._scheduler.resume_at + 1e-6  # A timer may fire a tick of the clock early.
        if resume_at < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(resume_at, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._send()

    def probe(self, links: list[Link]) -> None:
        """Fills these links for a moment, so that their far ends see what our uplink can do."""
        for link in links:
            link.pace(None)
            self._queue_for(link).start_probe(link.round_trip, now())
        self._send(self._queues[link] for link in links)

    def end_probe(self) -> None:
        for queue in self._queues.values():
            queue.end_probe()

    def tick(self) -> bool:
        """Sends heartbeats. Returns whether any child is waiting."""
        for queue in [queue for queue in self._link_of if queue.is_empty]:
            self._remove(queue)
        waiting = [self._link_of[queue] for stream, queue in self._queue_of.items() if stream.is_waited_on]
        for link in waiting:
            if not link.blocked and now() - link.last_sent >= frames.HEARTBEAT_SECONDS:
                link.send(frames.Heartbeat())
        return bool(waiting)

    def clear_cache(self) -> None:
        self._cache.keep_only(())
