"""The sending side: serves each child's subscription, in turn and within the upload limit."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import Protocol

from treecast_core.errors import Untrusted, is_shortage
from treecast_core.protocol.messages import Coding, Place
from treecast_core.protocol.trust import Trust
from treecast_core.relay import chunks
from treecast_core.relay.cache import Key, PieceCache
from treecast_core.relay.frames import Chunk, Decline, Frame, Hashes, Heartbeat, Padding, Subscribe, pack
from treecast_core.relay.link import Link
from treecast_core.relay.meter import RAMP_ROUND_TRIPS
from treecast_core.relay.patience import HEARTBEAT_SECONDS
from treecast_core.relay.share import Piece, Share
from treecast_core.system.daemon import now

MAX_LOAD_BYTES = 1 << 20
LIMIT_SLACK_SECONDS = 0.02  # Timers fire late; this much of the lost time is made up.
RETRY_SECONDS = 0.2
LEAD_SECONDS = 0.05
LAG_SECONDS = 0.2
PACED_BELOW = 50_000  # On a link this slow one burst fills the queue, and TCP then stalls for seconds.
PACING_FACTOR = 1.5
PROBE_SECONDS = 0.7
PROBE_BYTES = 2 << 20
PADDING = bytes(8 << 10)


class Absent(Enum):
    NOT_YET = auto()
    GONE = auto()


class Source(Protocol):
    """What the sending side needs of its host."""

    trust: Trust

    def share_for(self, round_number: int) -> Share | Absent: ...

    def base_path(self, sha256: bytes) -> Path | None: ...

    def doubt_base(self, sha256: bytes) -> None: ...

    def on_rot(self, share: Share, index: int, error: OSError | None) -> None: ...


@dataclass(eq=False)
class Outlet:
    """What we owe one link."""

    link: Link
    request: Subscribe | None = None
    share: Share | None = None  # None while the request waits for its round.
    coding: Coding | None = None
    owed: int = 0
    sent: int = 0
    ready: deque[int] = field(default_factory=deque)  # Owed and verified, in sending order.
    hashes_sent: bool = False
    backlog: bool = False
    throttles: int = 0
    rate: int = 0  # What the plan promises this child, if it knows.
    due: float = 0  # When its next frame is due, at that rate.
    yielding: bool = False
    load_chunks: int = 2
    padding_left: int | None = None
    padding_until: float = 0

    @property
    def owes_hashes(self) -> bool:
        return bool(self.request and self.request.hashes and not self.hashes_sent)

    @property
    def is_waited_on(self) -> bool:
        return self.request is not None and (self.share is None or bool(self.owed) or self.owes_hashes)

    def key(self, index: int) -> Key:
        assert self.share
        return self.share.config.round, index, self.coding.tag if self.coding else b""


class Upload:
    def __init__(self, source: Source, cache_bytes: int, limit: int) -> None:
        self.sent_bytes = 0
        self._source, self._limit = source, limit
        self._cache = PieceCache(cache_bytes)
        self._outlets: dict[Link, Outlet] = {}
        self._turns: dict[Outlet, None] = {}
        self._to_load: dict[Outlet, None] = {}
        self._load_wanted = asyncio.Event()
        self._free_at = self._contended_until = 0.0
        self._throttles = 0
        self._timer: asyncio.TimerHandle | None = None

    def subscribe(self, link: Link, request: Subscribe) -> None:
        outlet = self._outlets.setdefault(link, Outlet(link))
        outlet.request = request
        if request.again:
            outlet.sent, outlet.hashes_sent = 0, False
        self._admit(outlet)

    def serves(self, link: Link) -> bool:
        return link in self._outlets

    def drop(self, link: Link) -> None:
        if outlet := self._outlets.pop(link, None):
            outlet.request = outlet.share = outlet.padding_left = None

    def review(self) -> None:
        """Decides every subscription again, after a change of round, key or revocations."""
        for outlet in list(self._outlets.values()):
            self._admit(outlet)
        self._cache.keep_only({each.share.config.round for each in self._outlets.values() if each.share and each.owed})

    def _admit(self, outlet: Outlet) -> None:
        if not (request := outlet.request):
            return
        before, outlet.share = outlet.share, None
        try:
            place = self._source.trust.check_ticket(request.ticket, outlet.link.certificate)
        except Untrusted:
            return  # It gets nothing. It may be honest, though, and ahead of us in a key rotation.
        share = self._source.share_for(place.round)
        if share is Absent.NOT_YET:
            return
        if not isinstance(share, Share) or not _may_serve(share, place):
            self.drop(outlet.link)
            outlet.link.send(Decline(place.round))
            return
        if share is not before:
            outlet.sent, outlet.hashes_sent, outlet.load_chunks = 0, False, 2
        outlet.share, outlet.coding = share, self._choose_coding(share, place, request)
        outlet.owed = int.from_bytes(request.wanted, "little") & chunks.everything(share.config.chunks) & ~outlet.sent
        stripes = (chunks.stripe(index, len(place.routes), share.config.chunks) for index in range(len(place.routes)))
        outlet.rate, outlet.due = place.rate * sum(bool(stripe & outlet.owed) for stripe in stripes), now()
        outlet.link.pace(PACING_FACTOR * outlet.rate if 0 < outlet.rate < PACED_BELOW else None)
        outlet.ready = deque(chunks.members(outlet.owed & share.have))
        self._wake(outlet)

    def _choose_coding(self, share: Share, place: Place, request: Subscribe) -> Coding | None:
        for coding in place.codings if share.may_encode else ():
            if coding.tag in request.refused:
                self._source.doubt_base(coding.base)
            elif not coding.base or self._source.base_path(coding.base):
                return coding
        return None

    def offer(self, share: Share, index: int, piece: Piece) -> None:
        """A chunk has just been verified."""
        self._cache.put((share.config.round, index, piece.tag), piece)
        for outlet in self._outlets.values():
            if outlet.share is share and outlet.owed >> index & 1:
                outlet.ready.append(index)
                self._enqueue(outlet)
        self._take_turns()

    def probe(self, links: list[Link]) -> None:
        """Fills these links for a moment, so that their far ends see what our uplink can do."""
        for link in links:
            outlet = self._outlets.setdefault(link, Outlet(link))
            link.pace(None)
            outlet.padding_left, outlet.padding_until = (
                PROBE_BYTES,
                now() + PROBE_SECONDS + RAMP_ROUND_TRIPS * link.round_trip,
            )
            self._enqueue(outlet)
        self._take_turns()

    def end_probe(self) -> None:
        for outlet in self._outlets.values():
            outlet.padding_until = 0

    def on_drained(self, link: Link) -> None:
        if outlet := self._outlets.get(link):
            self._wake(outlet)

    def tick(self) -> bool:
        """Sends heartbeats. Returns whether any child is waiting."""
        waiting = [outlet.link for outlet in self._outlets.values() if outlet.is_waited_on]
        for link in waiting:
            if not link.blocked and now() - link.last_sent >= HEARTBEAT_SECONDS:
                link.send(Heartbeat())
        return bool(waiting)

    def forget_pieces(self) -> None:
        self._cache.keep_only(())

    def _wake(self, outlet: Outlet) -> None:
        self._enqueue(outlet)
        self._take_turns()

    def _enqueue(self, outlet: Outlet) -> None:
        if outlet not in self._turns:
            self._turns[outlet], outlet.throttles = None, self._throttles

    def _on_timer(self) -> None:
        self._timer = None
        self._take_turns()

    def _take_turns(self) -> None:
        while self._turns and not self._timer:
            if self._free_at > now():
                self._throttles += 1
                self._timer = asyncio.get_running_loop().call_at(self._free_at + 1e-6, self._on_timer)
                return
            outlet = next(iter(self._turns))
            del self._turns[outlet]
            outlet.backlog |= outlet.link.blocked or outlet.throttles != self._throttles
            if not self._may_send(outlet):
                continue
            if not (frame := self._next_chunk(outlet) or self._next_padding(outlet)):
                outlet.backlog, outlet.due = False, max(outlet.due, now())
                continue
            data = pack(frame)
            outlet.link.write(data)
            self.sent_bytes += len(data)
            if outlet.rate:
                outlet.due = (
                    min(max(outlet.due, now() - 2 * LAG_SECONDS), now() + LEAD_SECONDS) + len(data) / outlet.rate
                )
            if self._limit:
                self._free_at = max(self._free_at, now() - LIMIT_SLACK_SECONDS) + len(data) / self._limit
            self._enqueue(outlet)

    def _may_send(self, outlet: Outlet) -> bool:
        """TCP favours near children, and counts a link with two stripes as one. So while one child is behind its
        planned rate, the others keep to theirs."""
        if outlet.rate and outlet.backlog and outlet.due < now() - LAG_SECONDS:
            self._contended_until = now() + LAG_SECONDS
        if outlet.link.blocked or outlet.yielding:
            return False
        if outlet.rate and now() < self._contended_until and outlet.due > now() + LEAD_SECONDS:
            outlet.yielding = True
            asyncio.get_running_loop().call_at(outlet.due - LEAD_SECONDS / 2, self._stop_yielding, outlet)
        return not outlet.yielding

    def _stop_yielding(self, outlet: Outlet) -> None:
        outlet.yielding = False
        self._wake(outlet)

    def _next_chunk(self, outlet: Outlet) -> Frame | None:
        if not (share := outlet.share) or share.hashes is None:
            return None
        if outlet.owes_hashes:
            outlet.hashes_sent = True
            return Hashes(share.config.round, share.hashes)
        if outlet.padding_left is not None and now() >= outlet.padding_until:
            return None  # The probe's end goes first.
        upcoming = [self._cache.get(outlet.key(index)) for index in islice(outlet.ready, 3)]
        if not all(upcoming):
            self._to_load[outlet] = None
            self._load_wanted.set()
        if not upcoming or not (piece := upcoming[0]):
            return None
        index = outlet.ready.popleft()
        outlet.owed &= ~(1 << index)
        outlet.sent |= 1 << index
        return Chunk(share.config.round, index, piece.tag, _stamp(), outlet.backlog, piece.data)

    def _next_padding(self, outlet: Outlet) -> Frame | None:
        if outlet.padding_left is None:
            return None
        if outlet.padding_left <= 0 or now() >= outlet.padding_until:
            outlet.padding_left = None
            return Padding(_stamp(), outlet.backlog, b"")
        if outlet.share and outlet.ready:
            return None  # A real chunk is on its way from the disk.
        outlet.padding_left -= len(PADDING)
        return Padding(_stamp(), outlet.backlog, PADDING)

    async def load_forever(self) -> None:
        """One load at a time: a sibling that wants the same chunks then finds them in the cache."""
        while True:
            await self._load_wanted.wait()
            self._load_wanted.clear()
            while self._to_load:
                outlet = next(iter(self._to_load))
                await self._load(outlet)
                del self._to_load[outlet]
                self._wake(outlet)

    async def _load(self, outlet: Outlet) -> None:
        if not (share := outlet.share):
            return
        room = min(MAX_LOAD_BYTES, self._cache.capacity // (4 * len(self._outlets))) // share.config.chunk_size
        count = outlet.load_chunks = max(1, min(2 * outlet.load_chunks, room))  # The first chunk should not wait long.
        keys = [key for key in map(outlet.key, islice(outlet.ready, count + 2)) if not self._cache.get(key)]
        coding = outlet.coding
        base = self._source.base_path(coding.base) if coding and coding.base else None
        if coding and coding.base and not base:
            self._admit(outlet)
            return
        try:
            pieces = await share.load([index for _, index, _ in keys], coding, base) if keys else []
        except OSError as error:
            if is_shortage(error):
                await asyncio.sleep(RETRY_SECONDS)
            elif base:
                outlet.coding = None  # The base may be what is unreadable; if not, the next load fails too.
            else:
                self._source.on_rot(share, keys[0][1], error)
                self.review()
            return
        for key, piece in zip(keys, pieces, strict=True):
            if piece:
                self._cache.put(key, piece)
            else:
                self._source.on_rot(share, key[1], None)
        if not all(pieces):
            self.review()


def _stamp() -> int:
    return int(now() * 1000)


def _may_serve(share: Share, place: Place) -> bool:
    within_reach = share.lan_only is None or (place.site != "" and place.site == share.lan_only)
    return place.config_sha256 == share.config_sha256 and within_reach
