"""One round on a device, from reserving space to a verified model that it keeps serving."""

import asyncio
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from treecast_core.errors import reason
from treecast_core.protocol.messages import Kind
from treecast_core.protocol.trust import Target
from treecast_core.relay.content import chunks
from treecast_core.relay.content.share import WRITE_DELAY_SECONDS, Share
from treecast_core.relay.receiving.download import Download
from treecast_core.system.daemon import wait_for
from treecast_core.system.files import sync

if TYPE_CHECKING:
    from edge_agent.service.agent import Agent

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 600.0
SYNC_EVERY_BYTES = 32 << 20  # So that the last sync is short.
REPORTED_BAD_CHUNKS = 8


class Hopeless(Exception):
    """Fetching again would give the same bytes."""


class Transfer:
    def __init__(self, agent: "Agent", target: Target) -> None:
        self.target = target
        self.share: Share | None = None
        self.delivered = False
        self.failure = ""
        self._agent, self._store, self._config = agent, agent.store, target.config
        self._download: Download | None = None
        self._earlier_wire_bytes = 0
        self._unreadable: OSError | None = None
        self._mismatches = 0

    @property
    def wire_bytes(self) -> int:
        return self._earlier_wire_bytes + (self._download.wire_bytes if self._download else 0)

    def follow(self, target: Target) -> None:
        self.target = target
        if self.share:
            self._take_place(self.share)
        if self._download:
            self._download.follow(target)

    def _take_place(self, share: Share) -> None:
        place = self.target.place
        share.lan_only = place.site if place.metered else None
        share.may_encode = bool(place.codings) or self.delivered
        self._agent.relay.review()

    def on_rot(self, index: int, error: OSError | None) -> None:
        if self.share and self.share.have >> index & 1:
            self._agent.report(Kind.STORED_CHUNK, index, detail=reason(error) if error else "it changed on disk")
            self.share.have &= 0 if error else ~(1 << index)
            self._unreadable = error
            self.share.changed.set()
            self._fetch_again()

    async def run(self) -> None:
        while True:
            try:
                await self._attempt()
            except OSError as error:
                self._fail(Kind.DISK, f"cannot store the model: {reason(error)}")
            except Hopeless as error:
                self._fail(Kind.FILE_HASH, str(error))
                return
            await asyncio.sleep(RETRY_SECONDS)

    def _fail(self, kind: Kind, why: str) -> None:
        self.stop()
        if kind is Kind.FILE_HASH or not self.failure:
            self._agent.report(kind, detail=why)
            self.failure = why
            self._agent.on_change()
        self._agent.relay.review()

    def stop(self) -> None:
        self._stop_download()
        self.share, self.delivered = None, False

    def _stop_download(self) -> None:
        if self._download:
            self._earlier_wire_bytes, self._download = self.wire_bytes, None
            self._agent.relay.receive(None)

    def _fetch_again(self) -> None:
        if self._download:
            self._download.subscribe(again=True)
            self._agent.relay.stir()

    async def _attempt(self) -> None:
        # Rounds only go up: this one is on disk before anything comes of it.
        await self._agent.memory.save(self._agent.disk)
        share, found = await self._open()
        self.share, self._unreadable = share, None
        self._take_place(share)
        if self.failure:
            self.failure = ""
            self._agent.on_change()
        while True:
            if share.missing:
                self._download = Download(self._agent.relay, self._agent, share, self.target, found)
                self._agent.relay.receive(self._download)
            if not (self._store.find(self._config.sha256) and not share.missing):
                await self._fill(share)
            await self._deliver(share)
            while not share.missing:
                await wait_for(share.changed, None)
            self.delivered, found = False, None
            await share.on_disk(lambda: self._withdraw(share))
            self._agent.on_change()

    async def _open(self) -> tuple[Share, bytes | None]:
        """The round's file, and the chunk hashes of what is in it if they have yet to be compared."""
        config, store = self._config, self._store
        share = Share(config, self.target.place.config_sha256, Path(), self._agent.disk)
        await share.on_disk(store.refresh)
        if model := store.find(config.sha256):
            share.path = model.path
            if await self._is_whole(share):
                return share, None
            self._agent.report(Kind.STORED_CHUNK, detail=f"the stored model of round {model.round} has changed")
            await share.on_disk(lambda: store.withdraw(config.sha256, to_mend=True))
        share.path, resumed = await share.on_disk(lambda: store.reserve(config))
        if not resumed and config.size:
            return share, None
        found = await asyncio.to_thread(chunks.digest_file, share.path, config.chunk_size)
        if share.accept_hashes(found.chunks):
            share.keep_matching(found.chunks)
            return share, None
        return share, found.chunks

    async def _is_whole(self, share: Share) -> bool:
        try:
            found = await asyncio.to_thread(chunks.digest_file, share.path, self._config.chunk_size)
        except OSError:
            return False
        if found.file != self._config.sha256:
            return False
        if not share.accept_hashes(found.chunks):
            raise Hopeless("the signed chunk hashes do not belong to the signed file hash")
        share.keep_matching(found.chunks)
        return True

    async def _fill(self, share: Share) -> None:
        """Writes chunks as they come, until the whole file matches its hash."""
        synced, syncing = 0, None
        try:
            while True:
                if self._unreadable:
                    raise self._unreadable
                await share.flush()
                if self._download:
                    self._download.set_paused(share.congested)
                if not share.missing and share.is_written:
                    if syncing:
                        await syncing
                    if await self._check(share):
                        return
                elif share.verified_bytes - synced >= SYNC_EVERY_BYTES and (not syncing or syncing.done()):
                    if syncing:
                        syncing.result()
                    synced, syncing = share.verified_bytes, asyncio.ensure_future(asyncio.to_thread(sync, share.path))
                await wait_for(share.changed, WRITE_DELAY_SECONDS)
        finally:
            if syncing:
                syncing.cancel()

    async def _check(self, share: Share) -> bool:
        whole, _ = await asyncio.gather(
            asyncio.to_thread(chunks.file_sha256, share.path), asyncio.to_thread(sync, share.path)
        )
        if whole == self._config.sha256:
            return not share.missing and share.is_written
        found = await asyncio.to_thread(chunks.digest_file, share.path, self._config.chunk_size)
        if found.file == self._config.sha256:  # A chunk was mended between the two reads.
            return False
        share.keep_matching(found.chunks)
        if not share.missing:
            raise Hopeless("every chunk matches its signed hash, but the whole file does not")
        for index in list(chunks.members(share.missing))[:REPORTED_BAD_CHUNKS]:
            self._agent.report(Kind.STORED_CHUNK, index, detail="it changed on disk before the whole-file check")
        self._agent.relay.review()
        # A card that corrupts every write must not cost a model's traffic every second.
        await asyncio.sleep(min(MAX_RETRY_SECONDS, 2.0**self._mismatches - 1))
        self._mismatches = min(10, self._mismatches + 1)
        if not self._download:
            raise OSError("the file changed on disk")
        self._fetch_again()
        return False

    async def _deliver(self, share: Share) -> None:
        def commit() -> None:
            share.path = self._store.commit(self._config, share.path)

        self._stop_download()
        await share.on_disk(commit)
        self.delivered = share.may_encode = True
        log.info("Round %d is here: %s", self._config.round, share.path)
        self._agent.on_delivered()
        await share.on_disk(self._store.prune)

    def _withdraw(self, share: Share) -> None:
        self._store.withdraw(self._config.sha256, to_mend=True)
        share.path, _ = self._store.reserve(self._config)
        self._unreadable = None
