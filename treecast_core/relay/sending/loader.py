"""Brings the chunks that outlets are about to send from the disk into the cache."""

import asyncio
from collections.abc import Callable, Sized
from itertools import islice

from treecast_core.errors import is_shortage
from treecast_core.relay.content.share import Piece
from treecast_core.relay.host import Host
from treecast_core.relay.sending.cache import PieceCache
from treecast_core.relay.sending.outlet import Outlet

LOOK_AHEAD = 3
MAX_LOAD_BYTES = 1 << 20
RETRY_SECONDS = 0.2


class Loader:
    def __init__(self, host: Host, cache: PieceCache, outlets: Sized, review: Callable[[], None]) -> None:
        """`review` decides the subscriptions again, when a chunk or a base turns out to be gone."""
        self._host, self._cache, self._outlets, self._review = host, cache, outlets, review
        self._queue: dict[Outlet, None] = {}
        self._wanted = asyncio.Event()

    def next_piece(self, outlet: Outlet) -> Piece | None:
        """The outlet's next chunk, if it is in the cache. Orders a load if the cache is about to run out."""
        if not outlet.share:
            return None
        upcoming = [self._cache.get(outlet.key(index)) for index in islice(outlet.ready, LOOK_AHEAD)]
        if not all(upcoming):
            self._queue[outlet] = None
            self._wanted.set()
        return upcoming[0] if upcoming else None

    async def run(self, on_loaded: Callable[[list[Outlet]], None]) -> None:
        """One load at a time: a sibling that wants the same chunks then finds them in the cache."""
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            while self._queue:
                await self._load(outlet := next(iter(self._queue)))
                del self._queue[outlet]
                on_loaded([outlet])

    async def _load(self, outlet: Outlet) -> None:
        if not (share := outlet.share):
            return
        room = min(MAX_LOAD_BYTES, self._cache.capacity // (4 * len(self._outlets))) // share.config.chunk_size
        count = outlet.load_chunks = max(1, min(2 * outlet.load_chunks, room))  # The first chunk should not wait long.
        upcoming = islice(outlet.ready, count + LOOK_AHEAD - 1)
        keys = [key for key in map(outlet.key, upcoming) if not self._cache.get(key)]
        coding = outlet.coding
        base = self._host.base_path(coding.base) if coding and coding.base else None
        if coding and coding.base and not base:
            self._review()
            return
        try:
            pieces = await share.load([index for _, index, _ in keys], coding, base) if keys else []
        except OSError as error:
            if is_shortage(error):
                await asyncio.sleep(RETRY_SECONDS)
            elif base:
                outlet.coding = None  # The base may be what is unreadable; if not, the next load fails too.
            else:
                self._host.on_rot(share, keys[0][1], error)
                self._review()
            return
        for key, piece in zip(keys, pieces, strict=True):
            if piece:
                self._cache.put(key, piece)
            else:
                self._host.on_rot(share, key[1], None)
        if not all(pieces):
            self._review()
