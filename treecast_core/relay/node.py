"""A relay: hands each frame from the links to the upload, a download or the way up. The root has no download."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from treecast_core.protocol.messages import MAX_RATE, MAX_STRIPES, Addresses, Peer, Traffic
from treecast_core.protocol.trust import Target, Trust
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.relay.content.sources import FindBase
from treecast_core.relay.events import RelayEvent
from treecast_core.relay.limit import RateLimit
from treecast_core.relay.links import LinkPool, LinkUser
from treecast_core.relay.receiving.download import Download, DownloadContext
from treecast_core.relay.receiving.intake import Intake
from treecast_core.relay.sending.gauge import SAMPLE_SECONDS
from treecast_core.relay.sending.upload import FindOffer, Upload
from treecast_core.relay.tempo import Tempo
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.libc import return_free_memory
from treecast_core.system.worker import WorkerThread

TICK_BEATS = 0.8
MAX_TICK_SECONDS = 0.4
LATE_SECONDS = 1.0
IDLE_TICK_SECONDS = 15
LIMIT_SLACK_SECONDS = 0.02  # Timers fire late, and this much of the lost time is made up.


@dataclass(frozen=True)
class LinkOpened:
    link: Link


@dataclass(frozen=True)
class CheckupAsked:
    link: Link


@dataclass(frozen=True)
class Greeted:
    link: Link
    hello: frames.Hello


Event = RelayEvent | LinkOpened | CheckupAsked | Greeted


class Relay:
    def __init__(
        self,
        transport: Transport,
        trust: Trust,
        find_offer: FindOffer,
        find_base: FindBase,
        emit: Callable[[Event], None],
        *,
        cache_bytes: int,
        upload_limit: int,
        download_limit: int = 0,
    ) -> None:
        self.links = LinkPool(transport, trust.is_revoked, self, emit)
        self.send_limit, self.intake = RateLimit(upload_limit, LIMIT_SLACK_SECONDS), Intake(download_limit)
        self._tempo = Tempo()
        self.upload = Upload(trust.check_ticket, find_offer, find_base, emit, self._tempo, cache_bytes, self.send_limit)
        self._emit = emit
        self._download_context = DownloadContext(
            self.links,
            itertools.count(),
            find_base,
            WorkerThread(),
            self.upload,
            self._tempo,
            self.intake,
            emit,
        )
        self._downloads: list[Download] = []
        self._ways_up: list[LinkUser] = []
        self._received_bytes = 0
        self._received_since = 0.0
        self._has_work, self._is_busy = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for job in (self.links.run(), self.upload.run(), self._tick_forever()):
                tasks.create_task(job)

    @contextmanager
    def download(self, file: ChunkFile, target: Target, root: Callable[[], Addresses]) -> Iterator[Download]:
        download = Download(self._download_context, file, target, root)
        if not self._downloads:
            self._received_bytes, self._received_since = 0, now()
        self._downloads.append(download)
        self._has_work.set()
        try:
            yield download
        finally:
            self._downloads.remove(download)
            download.close()

    def serve(self, way_up: LinkUser) -> None:
        """It gets the frames of the way up, and all that happens to links."""
        self._ways_up.append(way_up)

    def ensure_links(self, peers: Iterable[Peer]) -> None:
        """Dials those of these peers that have no link, and keeps trying for a while."""
        self.links.ensure(peers)
        self._has_work.set()

    def review(self) -> None:
        """Applies a change of round, key or revocations to every link."""
        self.links.close_revoked()
        self.upload.review()
        self._has_work.set()

    async def until_busy(self) -> None:
        await self._is_busy.wait()

    def take_traffic(self) -> Traffic:
        """What has moved since the last call."""
        seconds = max(SAMPLE_SECONDS, now() - self._received_since)
        receive_rate = min(MAX_RATE, int(self._received_bytes / seconds))
        self._received_bytes, self._received_since = 0, now()
        silent = sorted({name for download in self._downloads for name in download.silent_parents})
        return replace(self.upload.take_sample(), receive_rate=receive_rate, silent_parents=tuple(silent[:MAX_STRIPES]))

    # What the links tell us

    def _link_users(self) -> list[Download | LinkUser]:
        return [*self._downloads, *self._ways_up]

    def on_open(self, link: Link) -> None:
        for user in self._link_users():
            user.on_open(link)
        self._emit(LinkOpened(link))

    def on_dial_failed(self, peer: str, why: str) -> None:
        for user in self._link_users():
            user.on_dial_failed(peer, why)

    def on_frame(self, link: Link, frame: frames.Frame) -> None:
        if isinstance(frame, frames.ToReceiver):
            self._received_bytes += len(frame.data) if isinstance(frame, frames.Chunk) else 0
            for download in self._downloads:
                download.on_frame(link, frame)
        elif isinstance(frame, frames.ToSender):
            self.upload.on_frame(link, frame)
            self._has_work.set()
        elif isinstance(frame, frames.Hello):
            self._emit(Greeted(link, frame))
        elif isinstance(frame, frames.Checkup):
            self._emit(CheckupAsked(link))
        else:
            for way_up in self._ways_up:
                way_up.on_frame(link, frame)

    def on_drained(self, link: Link) -> None:
        for way_up in self._ways_up:
            way_up.on_drained(link)
        self.upload.on_drained(link)

    def on_close(self, link: Link, offence: str) -> None:
        self.upload.on_close(link)
        for user in self._link_users():
            user.on_close(link, offence)

    async def _tick_forever(self) -> None:
        """Ticks often while there is work, and seldom otherwise."""
        while True:
            self._is_busy.set()
            due = now() + (pause := min(MAX_TICK_SECONDS, TICK_BEATS * self._tempo.beat))
            await asyncio.sleep(pause)
            self._tempo.tick(min(LATE_SECONDS, now() - due), self.links.usual_round_trip)
            self._has_work.clear()
            is_dialling = self.links.tick()
            for download in self._downloads:
                download.tick(we_were_late=now() - due > LATE_SECONDS)
            is_sending = self.upload.tick(sum(download.rate for download in self._downloads))
            if not (is_dialling or is_sending or self._downloads):
                self._is_busy.clear()
                self.upload.clear_cache()
                return_free_memory()
                await wait_for(self._has_work, IDLE_TICK_SECONDS)
