"""The root of every tree: the same relay as a device's, which serves the snapshots."""

import asyncio
import logging
from collections.abc import Callable

from coordinator.gathering.reception import Reception
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from treecast_core.errors import is_shortage, reason
from treecast_core.protocol.messages import ErrorReport, Kind, Place
from treecast_core.protocol.trust import Trust
from treecast_core.relay import node
from treecast_core.relay.content.chunk_file import ChunkFile, Unavailable
from treecast_core.relay.events import BaseSuspected, ChunkDamaged
from treecast_core.relay.node import LinkOpened, Relay
from treecast_core.relay.sending.upload import Offer
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.system.disk import Disk

log = logging.getLogger(__name__)

CACHE_BYTES = 32 << 20
SPARE_LINKS = 64
GREETING_SECONDS = 3


class Root:
    def __init__(
        self,
        transport: Transport,
        trust: Trust,
        rounds: Rounds,
        snapshots: Snapshots,
        disk: Disk,
        upload_limit: int,
        reception: Reception,
        emit: Callable[[node.Event | ErrorReport], None],
    ) -> None:
        self._rounds, self._snapshots, self._disk, self._emit = rounds, snapshots, disk, emit
        self.relay = Relay(
            transport,
            trust,
            self._find_offer,
            snapshots.find,
            self._on_event,
            cache_bytes=CACHE_BYTES,
            upload_limit=upload_limit,
        )
        self.relay.serve(reception)
        self._reception = reception
        self._suspected: set[bytes] = set()
        self._to_check: asyncio.Queue[bytes] = asyncio.Queue()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.relay.run())
            while True:
                sha256 = await self._to_check.get()
                try:
                    if await asyncio.to_thread(self._snapshots.has_rotted, sha256):
                        self._on_damaged(sha256, 0, Kind.BAD_BASE, "it has changed")
                except OSError:
                    self._suspected.discard(sha256)  # The next complaint tries again.

    def _find_offer(self, place: Place) -> Offer | Unavailable:
        live = self._rounds.get(place.round)
        if not (live and live.members) or live.record.cancelled or live.config.sha256 not in self._snapshots:
            return Unavailable.GONE
        config = live.config
        file = ChunkFile(config, self._snapshots.path(config.sha256), self._disk, is_packed=True)
        try:
            if config.manifest_sha256:
                file.manifest = self._snapshots.open(config.sha256).manifest
                if not file.manifest or file.manifest.sha256 != config.manifest_sha256:
                    raise OSError("its manifest has changed")
        except OSError as error:
            if not is_shortage(error):
                self._on_damaged(config.sha256, live.number, Kind.STORED_CHUNK, reason(error))
            return Unavailable.GONE
        file.hashes, file.have = live.hashes, file.everything
        return Offer(file, live.config_sha256, is_root=True)

    def _on_event(self, event: node.Event) -> None:
        match event:
            case BaseSuspected(sha256) if sha256 in self._snapshots and sha256 not in self._suspected:
                self._suspected = {sha256, *(known for known in self._suspected if known in self._snapshots)}
                self._to_check.put_nowait(sha256)
            case ChunkDamaged() if live := self._rounds.get(event.round):
                why = reason(event.error) if event.error else f"chunk {event.index} has changed"
                self._on_damaged(live.config.sha256, live.number, Kind.STORED_CHUNK, why)
            case LinkOpened(link):
                asyncio.get_running_loop().call_later(GREETING_SECONDS, self._close_if_spare, link)
        self._emit(event)

    def _on_damaged(self, sha256: bytes, round_number: int, kind: Kind, why: str) -> None:
        if sha256 in self._snapshots:
            self._snapshots.mark_damaged(sha256, why)
            self.relay.upload.clear_cache()
            detail = f"the snapshot {sha256.hex()[:12]} is damaged ({why}), and is no longer used"
            log.error("%s", detail.capitalize())
            sequence = int.from_bytes(sha256[:6])  # The registry keeps one report for each sequence number.
            self._emit(ErrorReport(sequence, round_number, kind, detail=detail))

    def _close_if_spare(self, link: Link) -> None:
        """Most links to a large fleet were only a check or a greeting."""
        if len(self.relay.links) > SPARE_LINKS and not (self.relay.upload.serves(link) or self._reception.needs(link)):
            link.close()
