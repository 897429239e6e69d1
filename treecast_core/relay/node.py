"""A relay: hands each frame from the links to the upload or to a download. The root is one with no download."""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treecast_core.protocol.messages import Addresses, Flow, Peer
from treecast_core.protocol.trust import Target, Trust
from treecast_core.relay.content.chunk_file import ChunkFile, FindBase
from treecast_core.relay.events import ProbeMeasured, RelayEvent
from treecast_core.relay.links import LinkPool
from treecast_core.relay.receiving.download import Download, DownloadContext
from treecast_core.relay.sending.upload import FindOffer, Upload
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.system.daemon import now, return_free_memory, wait_for
from treecast_core.system.worker import WorkerThread

TICK_SECONDS = 0.25
LATE_SECONDS = 1.0
IDLE_TICK_SECONDS = 15
PROBE_START_SECONDS = 3.0


@dataclass(frozen=True)
class LinkOpened:
    link: Link


@dataclass(frozen=True)
class CheckupAsked:
    link: Link


Event = RelayEvent | LinkOpened | CheckupAsked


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
    ) -> None:
        self.links = LinkPool(transport, trust.is_revoked, self)
        self.upload = Upload(trust.check_ticket, find_offer, find_base, emit, cache_bytes, upload_limit)
        self._emit = emit
        self._download_context = DownloadContext(
            self.links,
            itertools.count(),
            find_base,
            WorkerThread(),
            self.upload.is_awaited,
            self.upload.forward,
            self.upload.review,
            emit,
        )
        self._downloads: list[Download] = []
        self._to_probe: list[str] = []
        self._probe_by = 0.0
        self._has_work = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for job in (self.links.run(), self.upload.run(), self._tick_forever()):
                tasks.create_task(job)

    @contextmanager
    def download(self, file: ChunkFile, target: Target, root: Callable[[], Addresses]) -> Iterator[Download]:
        download = Download(self._download_context, file, target, root)
        self._downloads.append(download)
        self._has_work.set()
        try:
            yield download
        finally:
            self._downloads.remove(download)
            download.close()

    def link_children(self, children: Iterable[Peer]) -> None:
        """Makes sure that these children have a link to subscribe on."""
        self.links.ensure(children)
        self._has_work.set()

    def review(self) -> None:
        """Applies a change of round, key or revocations to every link."""
        self.links.close_revoked()
        self.upload.review()
        self._has_work.set()

    def probe(self, peers: Iterable[str]) -> None:
        """Probes our uplink towards these peers, once all of them are linked."""
        self._to_probe = list(peers)
        self._probe_by = now() + PROBE_START_SECONDS
        self._start_probe()

    def _start_probe(self) -> None:
        links = [link for peer in self._to_probe if (link := self.links.get(peer))]
        if links and len(links) == len(self._to_probe) and now() < self._probe_by:
            self._to_probe = []
            self.upload.probe(links)

    def take_flows(self) -> list[Flow]:
        """What each sender has delivered since the last call."""
        overdue = {link: seconds for download in self._downloads for link, seconds in download.overdue_after().items()}
        flows = [link.meter.take(link.peer, now(), overdue.get(link, math.inf)) for link in self.links.all()]
        flows += [flow for download in self._downloads for flow in download.unlinked_flows()]
        return [flow for flow in flows if flow]

    # What the links tell us

    def on_open(self, link: Link) -> None:
        for download in self._downloads:
            download.on_open(link)
        self._start_probe()
        self._emit(LinkOpened(link))

    def on_dial_failed(self, peer: str, why: str) -> None:
        for download in self._downloads:
            download.on_dial_failed(peer, why)

    def on_frame(self, link: Link, frame: frames.Frame) -> None:
        self._meter(link, frame)
        match frame:
            case frames.Chunk() | frames.Hashes() | frames.Decline():
                for download in self._downloads:
                    download.on_frame(link, frame)
            case frames.Subscribe() | frames.Credit() | frames.Unsubscribe():
                self.upload.on_frame(link, frame)
                self._has_work.set()
            case frames.Checkup():
                self._emit(CheckupAsked(link))

    def _meter(self, link: Link, frame: frames.Frame) -> None:
        match frame:
            case frames.Chunk():
                link.meter.arrived(len(frame.data), frame.sent_ms / 1000, frame.backlog, now())
            case frames.Padding() if frame.data:
                link.meter.padding_arrived(len(frame.data), frame.sent_ms / 1000, frame.backlog, now())
            case frames.Padding() if flow := link.meter.end_probe(link.peer):
                self._emit(ProbeMeasured(flow))
            case frames.Heartbeat() | frames.Hashes():
                link.meter.expect(now())

    def on_drained(self, link: Link) -> None:
        self.upload.on_drained(link)

    def on_close(self, link: Link, offence: str) -> None:
        self.upload.on_close(link)
        for download in self._downloads:
            download.on_close(link, offence)

    async def _tick_forever(self) -> None:
        """Ticks often while there is work, and seldom otherwise."""
        while True:
            due = now() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._has_work.clear()
            is_dialling = self.links.tick()
            for download in self._downloads:
                download.tick(we_were_late=now() - due > LATE_SECONDS)
            is_sending = self.upload.tick()
            if not (is_dialling or is_sending or self._downloads):
                self.upload.clear_cache()
                return_free_memory()
                await wait_for(self._has_work, IDLE_TICK_SECONDS)
