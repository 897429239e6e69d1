"""One round's file or folder on this host: which chunks are verified, and their way to and from the disk."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from pathlib import Path

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.protocol.names import MANIFEST_FILE
from treecast_core.relay.content import chunks, coding, folders
from treecast_core.relay.content.manifest import Manifest
from treecast_core.relay.content.readback import Readback
from treecast_core.relay.content.sources import OnDisk, Source, Stream
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.files import sync
from treecast_core.system.libc import sync_disk_of

WRITE_BATCH_BYTES = 512 << 10
WRITE_DELAY_SECONDS = 0.25
# Syncing as we go, and ever more often towards the end, keeps the last sync short.
MIN_SYNC_BYTES, MAX_SYNC_BYTES = 1 << 20, 32 << 20
MAX_READBACK_BYTES = 4 << 20  # After each write. More would hold up the next.


@dataclass(frozen=True, slots=True)
class CodedChunk:
    """A chunk as it travels. A raw one has the empty tag."""

    tag: bytes
    data: bytes


class Unavailable(Enum):
    """Why a host has no file to serve for a round."""

    NOT_YET = auto()
    GONE = auto()


class ChunkFile:
    def __init__(self, config: RoundConfig, path: Path, disk: Disk, *, is_packed: bool = False) -> None:
        """With `is_packed`, a folder's stream is in the one file at `path`, as on the root."""
        self.config = config
        self.path = path  # It changes only on the disk's thread, so a rename never races with a load.
        self.hashes: bytes | None = None
        self.manifest: Manifest | None = None  # A folder's comes with the hash list, or from the disk before it.
        self.everything = chunks.everything(config.chunks)
        self.have = 0
        self._disk, self._is_packed = disk, is_packed
        self._is_laid_out = False
        self._readback = Readback()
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
    def unwritten_bytes(self) -> int:
        return len(self._unwritten) * self.config.chunk_size

    def unreserved_bytes(self) -> int:
        """The space that it has yet to take. A folder takes all of it at the first write."""
        return folders.disk_bytes(self.path, self.manifest) if self.manifest and not self.path.exists() else 0

    def accept_manifest(self, compressed: bytes) -> bool:
        """Returns whether we now have the signed manifest, or need none."""
        if self.manifest is None and self.config.manifest_sha256:
            try:
                manifest = folders.parse(compressed)
            except Untrusted:
                return False
            if (manifest.sha256, manifest.size) != (self.config.manifest_sha256, self.config.size):
                return False
            self.manifest = manifest
        return True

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
        if self.unwritten_bytes >= WRITE_BATCH_BYTES or not self.missing:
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
                if not (left := self.config.size - self.verified_bytes):
                    continue
                if not syncing and self.verified_bytes - synced >= min(MAX_SYNC_BYTES, max(MIN_SYNC_BYTES, left)):
                    synced = self.verified_bytes
                    syncing = asyncio.ensure_future(asyncio.to_thread(self.sync))
                await self._read_back()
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

    async def _read_back(self) -> None:
        first_gap = min([*islice(chunks.members(self.missing), 1), *self._unwritten], default=self.config.chunks)
        end = min(
            first_gap * self.config.chunk_size, self.config.size, self._readback.hashed_bytes + MAX_READBACK_BYTES
        )
        if end > self._readback.hashed_bytes:
            await self._disk.run(self._readback.advance, self._stream(), end)

    def hash_on_disk(self) -> bytes | None:
        """Of the whole model, or None if only hashing it afresh can tell. It blocks."""
        readback, self._readback = self._readback, Readback()
        has_wrong_size = self.manifest is None and self.path.stat().st_size != self.config.size
        return None if has_wrong_size else readback.finish(self._stream(), self.config.size)

    def _stream(self) -> Stream:
        return Stream(OnDisk(self.path), None if self._is_packed else self.manifest)

    def sync(self) -> None:
        sync(self.path) if self.manifest is None else sync_disk_of(self.path)

    def _write(self, batch: dict[int, bytes]) -> None:
        if self.manifest is None:
            with self.path.open("r+b") as file:
                for index, data in batch.items():
                    file.seek(index * self.config.chunk_size)
                    file.write(data)
            return
        if not self._is_laid_out:
            self.path.with_name(MANIFEST_FILE).write_bytes(self.manifest.compressed)  # For a restart.
            folders.lay_out(self.path, self.manifest)
            self._is_laid_out = True
        for index, data in batch.items():
            folders.write(self.path, self.manifest, index * self.config.chunk_size, data)

    async def load(self, indexes: Sequence[int], how: Coding | None, base: Source | None) -> list[CodedChunk | None]:
        """Reads, verifies and codes chunks. None stands for one that has gone bad."""
        known = [(index, self._unwritten.get(index)) for index in indexes]

        def read() -> list[CodedChunk | None]:
            own = self._stream()
            return [self._load_one(own, index, data, how, base) for index, data in known]

        return await self._disk.run(read)

    def _load_one(
        self, own: Stream, index: int, data: bytes | None, how: Coding | None, base: Source | None
    ) -> CodedChunk | None:
        length = self.config.chunk_length(index)
        if data is None:
            data = own.read(index * self.config.chunk_size, length)
            if not self.is_genuine(index, data):
                return None
        if how and len(coded := coding.encode(data, how.width, self.read_base(index, how, base))) < length:
            return CodedChunk(how.tag, coded)
        return CodedChunk(b"", data)

    def read_base(self, index: int, how: Coding, base: Source | None) -> bytes | None:
        """The base's counterpart of this chunk. It blocks."""
        offset, length = index * self.config.chunk_size, self.config.chunk_length(index)
        return Stream(base, self.manifest).read_as_base(how, offset, length) if base else None
