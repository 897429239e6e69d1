"""A relay: one host's links, and the upload and download that use them. The root is one with no download."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass

from treecast_core.errors import reason
from treecast_core.protocol.messages import Addresses, Flow, Peer
from treecast_core.relay.host import Host
from treecast_core.relay.receiving.download import Download
from treecast_core.relay.sending.upload import Upload
from treecast_core.relay.wire.frames import Chunk, Decline, Frame, Hashes, Heartbeat, Padding, Subscribe, Unsubscribe
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.system.daemon import Tasks, now, return_free_memory, wait_for

TICK_SECONDS = 0.25
LATE_SECONDS = 1.0
IDLE_TICK_SECONDS = 15
IDLE_LINK_SECONDS = 120  # Less than a NAT remembers a quiet connection, so links need no keep-alives.
LINKS_PER_PEER = 4
MIN_REDIAL_SECONDS = 1.0
MAX_REDIAL_SECONDS = 20.0
CALL_SECONDS = 5.0
PROBE_START_SECONDS = 3.0


@dataclass
class _Dialling:
    busy: bool = False
    next_at: float = 0
    pause: float = MIN_REDIAL_SECONDS


class Relay:
    def __init__(self, host: Host, transport: Transport, tasks: Tasks, cache_bytes: int, upload_limit: int) -> None:
        self.upload = Upload(host, cache_bytes, upload_limit)
        self.download: Download | None = None
        self._host, self._transport, self._tasks = host, transport, tasks
        self._links: dict[str, list[Link]] = {}
        self._dialling: dict[str, _Dialling] = {}
        self._calls: dict[str, tuple[Addresses, float]] = {}
        self._to_probe: list[str] = []
        self._probe_by = 0.0
        self._idle = False
        self._stirred = asyncio.Event()
        tasks.spawn(transport.serve(self))
        tasks.spawn(self.upload.run())
        tasks.spawn(self._tick_forever())

    def receive(self, download: Download | None) -> None:
        if self.download:
            self.download.close()
        self.download = download
        self.stir()

    def link_to(self, peer: str) -> Link | None:
        links = self._links.get(peer)
        return links[-1] if links else None

    def call(self, children: Iterable[Peer]) -> None:
        """Makes sure that these children have a link to subscribe on."""
        for child in children:
            if child.addresses:
                self._calls[child.id] = (child.addresses, now() + CALL_SECONDS)
                if link := self.link_to(child.id):
                    link.send(Heartbeat())  # If the child has rebooted, this resets the link and we dial again.
                else:
                    self.dial(child.id, child.addresses)
        self.stir()

    def dial(self, peer: str, addresses: Addresses) -> None:
        state = self._dialling.setdefault(peer, _Dialling())
        if addresses and not state.busy and now() >= state.next_at:
            state.busy = True
            self._tasks.spawn(self._dial(peer, addresses, state))

    async def _dial(self, peer: str, addresses: Addresses, state: _Dialling) -> None:
        try:
            await self._transport.dial(self, peer, addresses)
            state.pause = MIN_REDIAL_SECONDS
        except OSError as error:
            state.pause = min(MAX_REDIAL_SECONDS, 1.5 * state.pause)
            if self.download:
                self.download.on_dial_failed(peer, reason(error))
        finally:
            state.busy, state.next_at = False, now() + state.pause

    def probe(self, peers: Iterable[str]) -> None:
        """Probes our uplink towards these peers, once all of them are linked."""
        self._to_probe, self._probe_by = list(peers), now() + PROBE_START_SECONDS
        self._start_probe()

    def _start_probe(self) -> None:
        links = [link for peer in self._to_probe if (link := self.link_to(peer))]
        if links and len(links) == len(self._to_probe) and now() < self._probe_by:
            self._to_probe = []
            self.upload.probe(links)

    def take_flows(self) -> list[Flow]:
        overdue = self.download.overdue_after() if self.download else {}
        flows = (link.meter.take(link.peer, now(), overdue.get(link, math.inf)) for link in self._all_links())
        return [flow for flow in flows if flow] + (self.download.unlinked() if self.download else [])

    def review(self) -> None:
        """Applies a change of round, key or revocations to every link."""
        for link in self._all_links():
            if link.certificate in self._host.trust.revoked:
                link.close()
        self.upload.review()
        self.stir()

    def on_open(self, link: Link) -> None:
        links = self._links.setdefault(link.peer, [])
        links.append(link)
        if link.certificate in self._host.trust.revoked:
            link.close()
            return
        if len(links) > LINKS_PER_PEER:
            links[0].close()
        if self.download:
            self.download.on_open(link)
        if self._to_probe:
            self._start_probe()

    def on_frame(self, link: Link, frame: Frame) -> None:
        match frame:
            case Chunk():
                link.meter.arrived(len(frame.data), frame.sent_ms / 1000, frame.backlog, now())
                if self.download:
                    self.download.on_chunk(link, frame)
            case Padding() if frame.data:
                link.meter.padding_arrived(len(frame.data), frame.sent_ms / 1000, frame.backlog, now())
            case Padding() if flow := link.meter.end_probe(link.peer):
                self._host.on_probed(flow)
            case Heartbeat() | Hashes():
                link.meter.expect(now())
                if self.download and isinstance(frame, Hashes):
                    self.download.on_hashes(link, frame)
            case Subscribe():
                self.upload.subscribe(link, frame)
                self.stir()
            case Unsubscribe():
                self.upload.drop(link)
            case Decline() if self.download:
                self.download.on_decline(link, frame.round)

    def on_drained(self, link: Link) -> None:
        self.upload.on_drained(link)

    def on_close(self, link: Link, offence: str) -> None:
        self._links[link.peer].remove(link)
        if not self._links[link.peer]:
            del self._links[link.peer]
        self.upload.drop(link)
        if self.download:
            self.download.on_close(link, offence)

    def _all_links(self) -> list[Link]:
        return [link for links in self._links.values() for link in links]

    def stir(self) -> None:
        """There is work again: tick often."""
        if self._idle:
            self._stirred.set()

    async def _tick_forever(self) -> None:
        try:
            while True:
                due = now() + TICK_SECONDS
                await asyncio.sleep(TICK_SECONDS)
                if not self._tick(late=now() - due > LATE_SECONDS):
                    self._idle = True
                    self.upload.forget_pieces()
                    return_free_memory()
                    await wait_for(self._stirred, IDLE_TICK_SECONDS)
                    self._idle = False
        finally:
            self.receive(None)
            for link in self._all_links():
                link.close()

    def _tick(self, *, late: bool) -> bool:
        self._calls = {child: call for child, call in self._calls.items() if now() < call[1]}
        for child, (addresses, _) in self._calls.items():
            if child not in self._links:
                self.dial(child, addresses)
        self._dialling = {
            peer: state
            for peer, state in self._dialling.items()
            if state.busy or now() < state.next_at + MAX_REDIAL_SECONDS
        }
        for link in self._all_links():
            if now() - max(link.last_heard, link.last_sent) > IDLE_LINK_SECONDS:
                link.close()
        receiving = self.download is not None and self.download.tick(we_were_late=late)
        sending = self.upload.tick()
        return receiving or sending or bool(self._calls)
