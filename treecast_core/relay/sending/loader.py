"""Keeps the chunks that streams are about to send in memory, so that siblings share one read and one coding."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Container
from itertools import islice

from treecast_core.errors import is_shortage
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk
from treecast_core.relay.content.sources import FindBase
from treecast_core.relay.events import ChunkDamaged
from treecast_core.relay.sending.streams import SendStream
from treecast_core.relay.wire.frames import CHUNK_OVERHEAD_BYTES
from treecast_core.system.daemon import wait_for

LOOK_AHEAD = 3
FIRST_LOAD_CHUNKS = 4  # Loads start small, so that the first chunk does not wait long.
MAX_LOAD_BYTES = 1 << 20
RETRY_SECONDS = 0.2

Key = tuple[int, int, bytes]  # The round, the chunk, and the tag of the coding that was asked for.


class ChunkCache:
    """The oldest chunk goes first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._chunks: OrderedDict[Key, CodedChunk] = OrderedDict()
        self._size = 0

    def get(self, key: Key) -> CodedChunk | None:
        return self._chunks.get(key)

    def put(self, key: Key, chunk: CodedChunk) -> None:
        if key not in self._chunks:
            self._chunks[key] = chunk
            self._size += len(chunk.data) + CHUNK_OVERHEAD_BYTES
        while self._size > self.capacity:
            self._remove(next(iter(self._chunks)))

    def keep_only(self, rounds: Container[int]) -> None:
        for key in [key for key in self._chunks if key[0] not in rounds]:
            self._remove(key)

    def _remove(self, key: Key) -> None:
        self._size -= len(self._chunks.pop(key).data) + CHUNK_OVERHEAD_BYTES


class Loader:
    def __init__(self, cache: ChunkCache, find_base: FindBase, count_readers: Callable[[], int]) -> None:
        self._cache, self._find_base, self._count_readers = cache, find_base, count_readers
        self._waiting: dict[SendStream, None] = {}
        self._has_work = asyncio.Event()

    def first_ready(self, stream: SendStream) -> tuple[int, CodedChunk] | None:
        """The stream's next chunk, if it is in the cache. Orders a load if the cache is about to run out."""
        first = None
        for key in _keys(stream, LOOK_AHEAD):
            if not (chunk := self._cache.get(key)):
                self._waiting[stream] = None
                self._has_work.set()
                break
            first = first or (key[1], chunk)
        return first

    async def run(self, on_loaded: Callable[[SendStream, list[ChunkDamaged]], None]) -> None:
        """One load runs at a time, so a sibling that wants the same chunks then finds them in the cache."""
        while True:
            await wait_for(self._has_work, None)
            while self._waiting:
                stream = next(iter(self._waiting))
                damage = await self._load(stream, stream.file) if stream.file else []
                del self._waiting[stream]
                on_loaded(stream, damage)

    async def _load(self, stream: SendStream, file: ChunkFile) -> list[ChunkDamaged]:
        room = min(MAX_LOAD_BYTES, self._cache.capacity // (4 * max(1, self._count_readers())))
        count = max(1, min(FIRST_LOAD_CHUNKS + stream.sent.bit_count(), room // file.config.chunk_size))
        coding = stream.coding
        base = self._find_base(coding.base) if coding and coding.base else None
        if coding and coding.base and not base:
            stream.coding = coding = None
        keys = [key for key in _keys(stream, count + LOOK_AHEAD - 1) if not self._cache.get(key)]
        indexes = [index for _, index, _ in keys]
        try:
            loaded = await file.load(indexes, coding, base) if keys else []
        except OSError as error:
            if is_shortage(error):
                await asyncio.sleep(RETRY_SECONDS)
            elif base:
                stream.coding = None  # The base may be what is unreadable. If it is not, the next load fails too.
            else:
                return [ChunkDamaged(file.config.round, indexes[0], error)]
            return []
        for key, chunk in zip(keys, loaded, strict=True):
            if chunk:
                self._cache.put(key, chunk)
        return [ChunkDamaged(file.config.round, index) for index, ok in zip(indexes, loaded, strict=True) if not ok]


def _keys(stream: SendStream, count: int) -> list[Key]:
    """Of the stream's next chunks."""
    if not (file := stream.file):
        return []
    tag = stream.coding.tag if stream.coding else b""
    return [(file.config.round, index, tag) for index in islice(chunks.members(stream.upcoming), count)]
