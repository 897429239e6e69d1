"""One round on a device, from reserving space to a verified model that it keeps serving."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from pathlib import Path

from edge_agent.service.accept_model import AcceptModel
from edge_agent.storage.layout import ModelFolder
from edge_agent.storage.models import Model
from edge_agent.storage.store import Store
from treecast_core.errors import is_shortage, printable, reason
from treecast_core.protocol.messages import MAX_TEXT, Kind, Position, RoundConfig
from treecast_core.protocol.names import MANIFEST_FILE
from treecast_core.protocol.trust import Target
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, Unavailable
from treecast_core.relay.content.folders import Unstorable
from treecast_core.relay.content.manifest import Manifest
from treecast_core.relay.events import ChunkDamaged, Fault
from treecast_core.relay.receiving.download import Download
from treecast_core.relay.sending.upload import Offer
from treecast_core.system.disk import Disk

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
RETRIED_ENTRIES_PER_SECOND = 1000  # Each try at a folder holds the disk up for the other channels.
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


@dataclass(frozen=True)
class TransferContext:
    """What all of a device's transfers share."""

    disk: Disk
    save_state: Callable[[], Awaitable[None]]
    open_download: OpenDownload
    accept_model: AcceptModel | None
    hashing_turns: asyncio.Semaphore  # Each takes a few megabytes, and at a start every channel wants one.
    emit: Callable[[Event], None]


class _Hopeless(Exception):
    """Fetching again would not help."""

    def __init__(self, kind: Kind, why: str) -> None:
        super().__init__(why)
        self.kind = kind


class Transfer:
    def __init__(self, target: Target, store: Store, context: TransferContext) -> None:
        self.target = target
        self.is_delivered = False
        self.failure = ""
        self._config, self._store, self._context = target.config, store, context
        self._disk, self._emit = context.disk, context.emit
        self._is_on_trial = self._is_accepted = False
        self._file: ChunkFile | None = None  # It outlasts a failure, so that no byte is hashed or fetched twice.
        self._is_verified = False
        self._download: Download | None = None
        self._earlier_wire_bytes = 0
        self._refetch_pause = 0.0
        self._failed_with: int | None = None

    def position(self) -> Position:
        config, verified = self._config, self._file.verified_bytes if self._file else 0
        progress = verified, self.wire_bytes, printable(self.failure)[:MAX_TEXT], self._is_on_trial
        return Position(config.channel, config.round, self.target.place.revision, *progress)

    @property
    def wire_bytes(self) -> int:
        return self._earlier_wire_bytes + (self._download.wire_bytes if self._download else 0)

    @property
    def is_receiving(self) -> bool:
        return not (self.is_delivered or self._is_on_trial or self.failure)

    def offer(self) -> Offer | Unavailable:
        if not self._file or (self.failure and not self._is_on_trial):
            return Unavailable.GONE if self.failure else Unavailable.NOT_YET
        place = self.target.place
        # A place has no codings where the link is faster than our coder. Once we have the file, we have time to code.
        may_encode = bool(place.codings) or not self.is_receiving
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
        if self.is_delivered or self._is_on_trial:
            self._emit(ModelDamaged(self._store.folder_of(self._config)))
        elif self._download:
            self._download.ask_again()

    async def run(self) -> None:
        """Returns once the model is stored, or can never be."""
        while not self.is_delivered:
            try:
                await self._attempt()
            except (_Hopeless, Unstorable) as error:
                self._report(error.kind if isinstance(error, _Hopeless) else Kind.DISK, str(error))
                self._set_failure(str(error))
                return
            except OSError as error:
                await self._recover_from(error)

    async def _recover_from(self, error: OSError) -> None:
        entries = self._file.manifest.count if self._file and self._file.manifest else 0
        if is_lost := error.errno in (errno.ENOENT, errno.EIO):  # The partial file is gone, or cannot be trusted.
            self._file, self._is_verified, self._is_on_trial = None, False, False
        try:
            needed = await self._disk.run(self._file.unreserved_bytes) if self._file else self._config.size
            if await self._disk.run(self._store.make_room, error, needed):
                self._emit(Changed.STATUS)
                return
            why = await self._disk.run(self._store.explain, error, max(needed, self._config.size))
        except OSError:
            why = reason(error)
        if not self.failure or error.errno != self._failed_with:
            self._failed_with = error.errno
            self._report(Kind.DISK, f"cannot store the model: {why}")
            self._set_failure(f"cannot store the model: {why}")
        await asyncio.sleep(RETRY_SECONDS + entries / RETRIED_ENTRIES_PER_SECOND)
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
        await self._context.save_state()  # Rounds only go up, so this one is on disk before anything comes of it.
        if not (file := self._file):
            file = self._file = await self._open_file()
            self._emit(Changed.OFFER)
        while not self._is_verified:
            await file.flush()
            if file.missing:
                self._set_failure("")
                await self._fetch(file)
            self._is_verified = await self._check(file)
        is_shown = file.path.parent == self._store.folder_of(self._config).path
        if self._context.accept_model and not (is_shown or self._is_accepted):
            await self._try_out(file, self._context.accept_model)
        await self._disk.run(self._move, file, self._store.commit)
        self.is_delivered, self._is_on_trial = True, False
        log.info("Round %d is here: %s", self._config.round, file.path)
        self._set_failure("")
        self._emit(Changed.STATUS)
        if file.missing:  # A chunk went bad during the rename.
            self._emit(ModelDamaged(self._store.folder_of(self._config)))

    def _move(self, file: ChunkFile, move: Callable[[RoundConfig, Manifest | None, Path], Path]) -> None:
        file.path = move(self._config, file.manifest, file.path)

    async def _try_out(self, file: ChunkFile, accept_model: AcceptModel) -> None:
        config = self._config
        if not self._is_on_trial:
            await self._disk.run(self._move, file, self._store.put_on_trial)
        self._is_on_trial = True
        self._set_failure("")
        self._emit(Changed.STATUS)
        model = Model(file.path, config.round, config.sha256.hex(), config.channel, config.parse_metadata())
        if objection := await accept_model.objection_to(model):
            raise _Hopeless(Kind.REJECTED, f"accept_model refused it: {objection}")
        self._is_accepted = True

    async def _digest(self, file: ChunkFile) -> chunks.Digests:
        async with self._context.hashing_turns:
            return await asyncio.to_thread(chunks.digest_model, file.path, self._config.chunk_size, file.manifest)

    async def _open_file(self) -> ChunkFile:
        """The round's file, with whatever the device has of it already."""
        config, store = self._config, self._store
        stored = await self._disk.run(store.find, config.sha256)  # In turn, as a withdrawal may be under way.
        file = found = None
        try:
            if stored and stored.round == config.round and stored.path.name == config.name:
                path, has_bytes = stored.path, True
            else:
                path, has_bytes = await self._disk.run(store.reserve, config)
            file = ChunkFile(config, path, self._disk)
            if not has_bytes:
                return file
            if not config.manifest_sha256 or file.accept_manifest(await self._disk.run(_manifest_beside, path)):
                found = await self._digest(file)
        except OSError as error:
            is_twin_gone = stored and error.errno in (errno.ENOENT, errno.EIO)
            if is_shortage(error) or not (file or is_twin_gone):
                raise
        if file and found and (found.file == config.sha256 or not stored):
            file.compare_disk(found.chunks)
            if found.file == config.sha256 and file.missing:
                raise _Hopeless(Kind.FILE_HASH, "the signed chunk hashes do not belong to the signed file hash")
            self._is_verified = found.file == config.sha256 and stored is not None
            return file
        await self._disk.run(store.incoming.clear)
        if stored:
            self._report(Kind.STORED_CHUNK, f"the stored model of round {stored.round} has changed")
            await self._disk.run(store.withdraw, stored.folder, found is not None)
            self._emit(Changed.STATUS)
        return await self._open_file()

    async def _fetch(self, file: ChunkFile) -> None:
        with self._context.open_download(file, self.target) as self._download:
            try:
                await self._download.run()
            finally:
                self._earlier_wire_bytes, self._download = self.wire_bytes, None

    async def _check(self, file: ChunkFile) -> bool:
        """Whether the file on disk is whole. If it is not, the chunks that went bad are missing again."""
        whole, _ = await asyncio.gather(asyncio.to_thread(file.hash_on_disk), asyncio.to_thread(file.sync))
        if whole == self._config.sha256 or file.missing:
            return not file.missing
        found = await self._digest(file)
        file.compare_disk(found.chunks)
        if found.file == self._config.sha256 and not file.missing:  # A chunk went bad, but has been fetched again.
            return True
        if not file.missing:
            raise _Hopeless(Kind.FILE_HASH, "every chunk matches its signed hash, but the whole file does not")
        for index in islice(chunks.members(file.missing), REPORTED_BAD_CHUNKS):
            self._report(Kind.STORED_CHUNK, "it changed on disk before the whole-file check", index)
        self._emit(Changed.OFFER)
        await self._back_off()
        return False

    async def _back_off(self) -> None:
        """A card that spoils every write must not cost a model's traffic and hashing every second."""
        await asyncio.sleep(self._refetch_pause)
        self._refetch_pause = min(MAX_REFETCH_SECONDS, 2 * self._refetch_pause + 1)


def _manifest_beside(path: Path) -> bytes:
    return path.with_name(MANIFEST_FILE).read_bytes()
