"""One round's file on this host: which chunks are verified, and their way to and from the disk."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import chunks, coding
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.files import sync

WRITE_BATCH_BYTES = 512 << 10
WRITE_DELAY_SECONDS = 0.25
MAX_UNWRITTEN_BYTES = 4 << 20
SYNC_EVERY_BYTES = 32 << 20  # Syncing as we go keeps the last sync short.


@dataclass(frozen=True, slots=True)
class CodedChunk:
    """A chunk as it travels. A raw one has the empty tag."""

    tag: bytes
    data: bytes


class Unavailable(Enum):
    """Why a host has no file to serve for a round."""

    NOT_YET = auto()
    GONE = auto()


FindBase = Callable[[bytes], Path | None]


class ChunkFile:
    def __init__(self, config: RoundConfig, path: Path, disk: Disk) -> None:
        self.config = config
        self.path = path  # It changes only on the disk's thread, so a rename never races with a load.
        self.hashes: bytes | None = None
        self.everything = chunks.everything(config.chunks)
        self.have = 0
        self._disk = disk
        self._unwritten: dict[int, bytes] = {}
        self._found_on_disk: bytes | None = None
        self._write_due = asyncio.Event()

    @property
    def missing(self) -> int:
        return self.everything ^ self.have

    @property
    def wanted(self) -> int:
        """The chunks to ask for. That is none until the hash list has shown which of those on disk are good."""
        return 0 if self._found_on_disk is not None else self.missing

    @property
    def verified_bytes(self) -> int:
        return min(self.config.size, self.have.bit_count() * self.config.chunk_size)

    @property
    def is_congested(self) -> bool:
        return len(self._unwritten) * self.config.chunk_size >= MAX_UNWRITTEN_BYTES

    def accept_hashes(self, hashes: bytes) -> bool:
        """Returns whether that is the signed hash list."""
        if hashlib.sha256(hashes).digest() != self.config.hashes_sha256:
            return False
        self.hashes = hashes
        if self._found_on_disk is not None:
            self.compare_disk(self._found_on_disk)
        return True

    def compare_disk(self, found: bytes) -> None:
        """From now on we have just those chunks whose hashes on disk, `found`, are the signed ones."""
        self._found_on_disk = None
        if self.hashes is None and not self.accept_hashes(found):
            self._found_on_disk = found
            return
        signed, indexes = self.hashes or b"", reversed(range(self.config.chunks))
        bits = ("1" if chunks.hash_at(found, index) == chunks.hash_at(signed, index) else "0" for index in indexes)
        self.have = int("0" + "".join(bits), 2)
        self._write_due.set()

    def is_genuine(self, index: int, data: bytes) -> bool:
        return self.hashes is not None and hashlib.sha256(data).digest() == chunks.hash_at(self.hashes, index)

    def has(self, index: int) -> bool:
        return bool(self.have >> index & 1)

    def add(self, index: int, data: bytes) -> None:
        self._unwritten[index] = data
        self.have |= 1 << index
        if len(self._unwritten) * self.config.chunk_size >= WRITE_BATCH_BYTES or not self.missing:
            self._write_due.set()

    def discard(self, index: int) -> None:
        self.have &= ~(1 << index)

    async def write_until_whole(self, on_written: Callable[[], None]) -> None:
        """Writes chunks in batches as they are added."""
        synced = 0
        syncing: asyncio.Future[None] | None = None
        try:
            while self.missing or self._unwritten:
                await wait_for(self._write_due, WRITE_DELAY_SECONDS)
                await self.flush()
                on_written()
                if syncing and syncing.done():
                    syncing.result()
                    syncing = None
                if not syncing and self.verified_bytes - synced >= SYNC_EVERY_BYTES:
                    synced = self.verified_bytes
                    syncing = asyncio.ensure_future(asyncio.to_thread(sync, self.path))
            if syncing:
                await syncing
        finally:
            if syncing:
                syncing.cancel()

    async def flush(self) -> None:
        if batch := dict(self._unwritten):
            await self._disk.run(self._write, batch)
            for index in batch:
                del self._unwritten[index]

    def _write(self, batch: dict[int, bytes]) -> None:
        with self.path.open("r+b") as file:
            for index, data in batch.items():
                file.seek(index * self.config.chunk_size)
                file.write(data)

    async def load(self, indexes: Sequence[int], how: Coding | None, base: Path | None) -> list[CodedChunk | None]:
        """Reads, verifies and codes chunks. None stands for one that has gone bad."""
        in_memory = [self._unwritten.get(index) for index in indexes]

        def read() -> list[CodedChunk | None]:
            with ExitStack() as files:
                fd = files.enter_context(self.path.open("rb", buffering=0)).fileno()
                base_fd = files.enter_context(base.open("rb", buffering=0)).fileno() if base else None
                return [self._load_one(fd, *known, how, base_fd) for known in zip(indexes, in_memory, strict=True)]

        return await self._disk.run(read)

    def _load_one(
        self, fd: int, index: int, data: bytes | None, how: Coding | None, base_fd: int | None
    ) -> CodedChunk | None:
        offset, length = index * self.config.chunk_size, self.config.chunk_length(index)
        if data is None:
            data = os.pread(fd, length, offset)
            if not self.is_genuine(index, data):
                return None
        if how:
            base = None if base_fd is None else coding.read_base(base_fd, how, offset, length)
            if len(coded := coding.encode(data, how.width, base)) < length:
                return CodedChunk(how.tag, coded)
        return CodedChunk(b"", data)
