"""One round's file on this host: which chunks are verified, and the way to and from the disk."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import chunks, coding

WRITE_BATCH_BYTES = 512 << 10
WRITE_DELAY_SECONDS = 0.25
MAX_UNWRITTEN_BYTES = 4 << 20

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Piece:
    """A verified chunk as it travels."""

    tag: bytes
    data: bytes


class Share:
    def __init__(self, config: RoundConfig, config_sha256: bytes, path: Path, disk: Executor) -> None:
        self.config, self.config_sha256, self.path = config, config_sha256, path
        self.hashes: bytes | None = None
        self.have = 0
        self.lan_only: str | None = None  # A metered device's site: it serves nobody else.
        self.may_encode = True
        self.changed = asyncio.Event()  # Set when there is something for the owner to write or to check.
        self._disk = disk
        self._unwritten: dict[int, bytes] = {}

    @property
    def missing(self) -> int:
        return chunks.everything(self.config.chunks) & ~self.have

    @property
    def verified_bytes(self) -> int:
        return min(self.config.size, self.have.bit_count() * self.config.chunk_size)

    @property
    def congested(self) -> bool:
        return len(self._unwritten) * self.config.chunk_size >= MAX_UNWRITTEN_BYTES

    def accept_hashes(self, hashes: bytes) -> bool:
        if hashlib.sha256(hashes).digest() != self.config.hashes_sha256:
            return False
        self.hashes = hashes
        return True

    def keep_matching(self, found: bytes) -> None:
        """Trusts just those chunks on disk whose hashes, `found`, are the signed ones."""
        assert self.hashes is not None
        same = (chunks.hash_at(found, i) == chunks.hash_at(self.hashes, i) for i in reversed(range(self.config.chunks)))
        self.have = int("0" + "".join("01"[match] for match in same), 2)
        self.changed.set()

    def is_genuine(self, index: int, data: bytes) -> bool:
        return self.hashes is not None and hashlib.sha256(data).digest() == chunks.hash_at(self.hashes, index)

    def add(self, index: int, data: bytes) -> None:
        self._unwritten[index] = data
        self.have |= 1 << index
        if len(self._unwritten) * self.config.chunk_size >= WRITE_BATCH_BYTES or not self.missing:
            self.changed.set()

    async def on_disk(self, job: Callable[[], T]) -> T:
        """One thread does all that touches `path`, so a rename never races with a read."""
        return await asyncio.get_running_loop().run_in_executor(self._disk, job)

    async def flush(self) -> None:
        if batch := dict(self._unwritten):
            await self.on_disk(lambda: self._write(batch))
            for index in batch:
                del self._unwritten[index]

    @property
    def is_written(self) -> bool:
        return not self._unwritten

    def _write(self, batch: dict[int, bytes]) -> None:
        with self.path.open("r+b") as file:
            for index, data in batch.items():
                file.seek(index * self.config.chunk_size)
                file.write(data)

    async def load(self, indexes: Sequence[int], how: Coding | None, base: Path | None) -> list[Piece | None]:
        """Reads, verifies and codes chunks. None stands for one that has gone bad."""
        in_memory = [self._unwritten.get(index) for index in indexes]

        def read() -> list[Piece | None]:
            with ExitStack() as files:
                fd = files.enter_context(self.path.open("rb", buffering=0)).fileno()
                base_fd = files.enter_context(base.open("rb", buffering=0)).fileno() if base else None
                return [self._piece(fd, *known, how, base_fd) for known in zip(indexes, in_memory, strict=True)]

        return await self.on_disk(read)

    def _piece(self, fd: int, index: int, data: bytes | None, how: Coding | None, base_fd: int | None) -> Piece | None:
        offset, length = index * self.config.chunk_size, self.config.chunk_length(index)
        if data is None:
            data = os.pread(fd, length, offset)
            if not self.is_genuine(index, data):
                return None
        if how:
            base = None if base_fd is None else coding.read_base(base_fd, how, offset, length)
            if len(coded := coding.encode(data, how.width, base)) < length:
                return Piece(how.tag, coded)
        return Piece(b"", data)
