"""The root of every tree: the same relay as a device's, holding every chunk of every live round."""

import asyncio
import logging
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.planning.rates import SURGE, Total
from treecast_core.errors import reason
from treecast_core.protocol.messages import Flow
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Trust
from treecast_core.relay.content import chunks
from treecast_core.relay.content.share import Share
from treecast_core.relay.host import Absent
from treecast_core.relay.node import Relay
from treecast_core.relay.wire.frames import Checkup, Diagnosis, Frame
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.system.daemon import Tasks, now

if TYPE_CHECKING:
    from coordinator.service.service import Service

log = logging.getLogger(__name__)

CACHE_BYTES = 32 << 20
SPARE_LINKS = 64
GREETING_SECONDS = 3
COUNT_SECONDS = 0.5
BUFFERED_BYTES = 64 << 10  # Of what a link was given, about this much may not have left yet.


class Root(Relay):
    def __init__(self, service: "Service", transport: Transport, tasks: Tasks, disk: Executor) -> None:
        self.trust = Trust(service.settings.fleet, b"", service.signer.public_key)
        self._service, self._disk = service, disk
        self._counted_at, self._counted = now(), 0
        super().__init__(self, transport, tasks, CACHE_BYTES, service.fleet.root_limit)

    def share_for(self, round_number: int) -> Share | Absent:
        live = self._service.rounds.live.get(round_number)
        if not live or live.record.cancelled or live.failure:
            return Absent.GONE
        if not live.share:
            path = self._service.snapshots.path(live.config.sha256)
            live.share = Share(live.config, live.config_sha256, path, self._disk)
            live.share.hashes, live.share.have = live.hashes, chunks.everything(live.config.chunks)
        return live.share

    def base_path(self, sha256: bytes) -> Path | None:
        snapshots = self._service.snapshots
        return snapshots.path(sha256) if sha256 in snapshots.present else None

    def doubt_base(self, sha256: bytes) -> None:
        self._service.doubt_snapshot(sha256)

    def on_rot(self, share: Share, index: int, error: OSError | None) -> None:
        if (live := self._service.rounds.live.get(share.config.round)) and not live.failure:
            cause = reason(error) if error else f"chunk {index} has changed"
            live.failure = f"the coordinator's copy of the file is damaged ({cause}); publish it again"
            log.error("Round %d: %s", live.number, live.failure)

    def on_probed(self, flow: Flow) -> None:
        self._service.inbox.learn(ROOT, [flow])

    def on_open(self, link: Link) -> None:
        super().on_open(link)
        if not link.closed:
            self._service.survey.on_link(link)
            asyncio.get_running_loop().call_later(GREETING_SECONDS, self._close_if_spare, link)

    def _close_if_spare(self, link: Link) -> None:
        """Most links to a large fleet were only a check or a greeting."""
        if len(self._links) > SPARE_LINKS and not self.upload.serves(link):
            link.close()

    def _tick(self, *, late: bool) -> bool:
        if (seconds := now() - self._counted_at) >= COUNT_SECONDS:
            self._count(self.upload.sent_bytes - self._counted - BUFFERED_BYTES * len(self._links), seconds)
            self._counted_at, self._counted = now(), self.upload.sent_bytes
        return super()._tick(late=late)

    def _count(self, surely_sent: int, seconds: float) -> None:
        """Children of an ample root finish their stripes too soon to report on it, and its own count is trustworthy."""
        fleet, rounds = self._service.fleet, self._service.rounds
        if (known := fleet.totals.root_up.rate) and surely_sent / seconds > SURGE * known:
            self._service.rates.note_root(
                Total(int(surely_sent / seconds), surely_sent, full=False, receivers=self.upload.receivers)
            )
            for live in rounds.live.values():
                rounds.steering.unsettle(live, "the coordinator's uplink has more to give")

    def on_frame(self, link: Link, frame: Frame) -> None:
        if isinstance(frame, Checkup):
            link.send(Diagnosis(*self._service.diagnose(link.peer)))
        else:
            super().on_frame(link, frame)
