"""One round on a device, from reserving space to a verified model that it keeps serving."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from edge_agent.storage.layout import ModelFolder
from edge_agent.storage.store import Store
from treecast_core.errors import is_shortage, reason
from treecast_core.protocol.messages import Kind
from treecast_core.protocol.trust import Target
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, Unavailable
from treecast_core.relay.events import ChunkDamaged, Fault
from treecast_core.relay.receiving.download import Download
from treecast_core.relay.sending.upload import Offer
from treecast_core.system.disk import Disk
from treecast_core.system.files import sync
from treecast_core.system.hashing import file_sha256

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
MAX_REFETCH_SECONDS = 600.0
REPORTED_BAD_CHUNKS = 8


class Changed(Enum):
    OFFER = auto()  # What the transfer offers to children.
    STATUS = auto()  # What the device holds, or why it cannot.


@dataclass(frozen=True)
class ModelDamaged:
    folder: ModelFolder


Event = Fault | Changed | ModelDamaged
OpenDownload = Callable[[ChunkFile, Target], AbstractContextManager[Download]]


class _HashesDisagree(Exception):
    """The signed chunk hashes and file hash cannot both be right, so fetching again would not help."""


class Transfer:
    def __init__(
        self,
        target: Target,
        store: Store,
        disk: Disk,
        save_state: Callable[[], Awaitable[None]],
        open_download: OpenDownload,
        emit: Callable[[Event], None],
    ) -> None:
        self.target = target
        self.is_delivered = False
        self.failure = ""
        self._config, self._store, self._disk = target.config, store, disk
        self._save_state, self._open_download, self._emit = save_state, open_download, emit
        self._file: ChunkFile | None = None  # It outlasts a failure, so that no byte is hashed or fetched twice.
        self._is_verified = False
        self._download: Download | None = None
        self._earlier_wire_bytes = 0
        self._refetch_pause = 0.0
        self._failed_with: int | None = None

    @property
    def verified_bytes(self) -> int:
        return self._file.verified_bytes if self._file else 0

    @property
    def wire_bytes(self) -> int:
        return self._earlier_wire_bytes + (self._download.wire_bytes if self._download else 0)

    @property
    def is_receiving(self) -> bool:
        return not (self.is_delivered or self.failure)

    def offer(self) -> Offer | Unavailable:
        if self.failure or not self._file:
            return Unavailable.GONE if self.failure else Unavailable.NOT_YET
        place = self.target.place
        # A place has no codings where the link is faster than our coder. Once we have the file, we have time to code.
        may_encode = bool(place.codings) or self.is_delivered
        return Offer(self._file, place.config_sha256, place.site, place.metered, may_encode)

    def follow(self, target: Target) -> None:
        """Takes a new place in the same round."""
        self.target = target
        self._emit(Changed.OFFER)
        if self._download:
            self._download.follow(target)

    def on_chunk_damaged(self, damage: ChunkDamaged) -> None:
        if not self._file or not self._file.has(damage.index):
            return
        self._file.discard(damage.index)
        self._is_verified = False
        self._report(Kind.STORED_CHUNK, reason(damage.error) if damage.error else "it changed on disk", damage.index)
        if self.is_delivered:
            self._emit(ModelDamaged(ModelFolder(self._store.folder, self._config.round, self._config.sha256)))
        elif self._download:
            self._download.ask_again()

    async def run(self) -> None:
        """Returns once the model is stored, or can never be."""
        while not self.is_delivered:
            try:
                await self._attempt()
            except _HashesDisagree as error:
                self._report(Kind.FILE_HASH, str(error))
                self._set_failure(str(error))
                return
            except OSError as error:
                await self._recover_from(error)

    async def _recover_from(self, error: OSError) -> None:
        needed = 0 if self._file else self._config.size
        if is_lost := error.errno in (errno.ENOENT, errno.EIO):  # The partial file is gone, or cannot be trusted.
            self._file, self._is_verified = None, False
        try:
            if await self._disk.run(self._store.make_room, error, needed):
                self._emit(Changed.STATUS)
                return
            why = await self._disk.run(self._store.explain, error, self._config.size)
        except OSError:
            why = reason(error)
        if not self.failure or error.errno != self._failed_with:
            self._failed_with = error.errno
            self._report(Kind.DISK, f"cannot store the model: {why}")
            self._set_failure(f"cannot store the model: {why}")
        await asyncio.sleep(RETRY_SECONDS)
        if is_lost:
            await self._back_off()

    def _report(self, kind: Kind, detail: str, chunk: int | None = None) -> None:
        self._emit(Fault(self._config.round, kind, detail, chunk=chunk))

    def _set_failure(self, failure: str) -> None:
        if failure != self.failure:
            self.failure = failure
            self._emit(Changed.OFFER)
            self._emit(Changed.STATUS)

    async def _attempt(self) -> None:
        await self._save_state()  # Rounds only go up, so this one is on disk before anything comes of it.
        if not (file := self._file):
            file = self._file = await self._open_file()
            self._emit(Changed.OFFER)
        while not self._is_verified:
            await file.flush()
            if file.missing:
                self._set_failure("")
                await self._fetch(file)
            self._is_verified = await self._check(file)
        await self._disk.run(self._commit, file)
        self.is_delivered = True
        log.info("Round %d is here: %s", self._config.round, file.path)
        self._set_failure("")
        self._emit(Changed.STATUS)
        if file.missing:  # A chunk went bad during the rename.
            self._emit(ModelDamaged(ModelFolder(self._store.folder, self._config.round, self._config.sha256)))

    def _commit(self, file: ChunkFile) -> None:
        file.path = self._store.commit(self._config, file.path)

    async def _open_file(self) -> ChunkFile:
        """The round's file, with whatever the device has of it already."""
        config, store = self._config, self._store
        stored = await self._disk.run(store.find, config.sha256)  # In turn, as a withdrawal may be under way.
        if stored and stored.round == config.round and stored.path.name == config.name:
            path, has_bytes = stored.path, True
        else:
            path, has_bytes = await self._disk.run(store.reserve, config)
        file = ChunkFile(config, path, self._disk)
        if not has_bytes:
            return file
        try:
            found = await asyncio.to_thread(chunks.digest_file, path, config.chunk_size)
        except OSError as error:
            if is_shortage(error):
                raise
            found = None
        if found and (found.file == config.sha256 or not stored):
            file.compare_disk(found.chunks)
            if found.file == config.sha256 and file.missing:
                raise _HashesDisagree("the signed chunk hashes do not belong to the signed file hash")
            self._is_verified = found.file == config.sha256 and stored is not None
            return file
        await self._disk.run(store.clear_incoming)
        if stored:
            self._report(Kind.STORED_CHUNK, f"the stored model of round {stored.round} has changed")
            await self._disk.run(store.withdraw, stored.folder, found is not None)
            self._emit(Changed.STATUS)
        return await self._open_file()

    async def _fetch(self, file: ChunkFile) -> None:
        with self._open_download(file, self.target) as self._download:
            try:
                await self._download.run()
            finally:
                self._earlier_wire_bytes, self._download = self.wire_bytes, None

    async def _check(self, file: ChunkFile) -> bool:
        """Whether the file on disk is whole. If it is not, the chunks that went bad are missing again."""
        whole, _ = await asyncio.gather(asyncio.to_thread(file_sha256, file.path), asyncio.to_thread(sync, file.path))
        if whole == self._config.sha256 or file.missing:
            return not file.missing
        found = await asyncio.to_thread(chunks.digest_file, file.path, self._config.chunk_size)
        file.compare_disk(found.chunks)
        if not file.missing and found.file != self._config.sha256:
            raise _HashesDisagree("every chunk matches its signed hash, but the whole file does not")
        for index in islice(chunks.members(file.missing), REPORTED_BAD_CHUNKS):
            self._report(Kind.STORED_CHUNK, "it changed on disk before the whole-file check", index)
        self._emit(Changed.OFFER)
        await self._back_off()
        return False

    async def _back_off(self) -> None:
        """A card that spoils every write must not cost a model's traffic and hashing every second."""
        await asyncio.sleep(self._refetch_pause)
        self._refetch_pause = min(MAX_REFETCH_SECONDS, 2 * self._refetch_pause + 1)
