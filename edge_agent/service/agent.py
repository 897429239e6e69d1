"""The agent: turns control messages into a transfer, and owns the device's state."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from edge_agent.service.command import run_for_each_model
from edge_agent.service.reporter import Reporter
from edge_agent.service.transfer import Transfer
from edge_agent.storage.state import Memory
from edge_agent.storage.store import Store
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import MAX_FLOWS, MAX_TEXT, Addresses, Flow, Held, Kind, Status
from treecast_core.protocol.mqtt import Broker
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.protocol.trust import Stale, Target
from treecast_core.relay.content.chunks import is_damaged
from treecast_core.relay.content.share import Share
from treecast_core.relay.host import Absent
from treecast_core.relay.node import Relay
from treecast_core.relay.wire.link import Transport
from treecast_core.system.daemon import Tasks
from treecast_core.system.settings import payload_rate

log = logging.getLogger(__name__)

CACHE_BYTES = 4 << 20
MAX_KNOWN_HOSTS = 4
KEY_WAIT_SECONDS = 1.0

Whereabouts = tuple[Addresses, bytes]


class Agent:
    def __init__(
        self,
        memory: Memory,
        broker: Broker,
        transport: Transport,
        disk: Executor,
        locate: Callable[[], Whereabouts],
        coder_speed: int,
    ) -> None:
        self.trust, self.disk = memory.trust, disk
        self.store = Store(memory.folder)
        self.memory, self._settings, self._state = memory, memory.settings, memory.state
        self._broker, self._locate, self._coder_speed = broker, locate, coder_speed
        self._topics = Topics(self._settings.fleet)
        self._upload_limit = payload_rate(self._settings.upload_limit_mbit)
        self._tasks = Tasks()
        self.relay = Relay(self, transport, self._tasks, CACHE_BYTES, self._upload_limit)
        self._reporter = Reporter(broker, self._topics, self._settings.id, self._state)
        self._whereabouts: Whereabouts = ((), b"")
        self._greeted_from: Whereabouts | None = None
        self._target: Target | None = None
        self._transfer: Transfer | None = None
        self._transferring: asyncio.Task[None] | None = None
        self._unverified = b""
        self._probes: list[Flow] = []
        self._doubted: set[bytes] = set()
        self._new_model = asyncio.Event()

    async def run(self) -> None:
        if self.store.held and self.store.held[0].round > self.trust.round:  # The state folder was lost.
            self.trust.round, self.trust.revision = self.store.held[0].round, 0
        with suppress(Untrusted):
            self._adopt(self.trust.accept_assignment(self._state.assignment), restored=True)
        self._tasks.spawn(self._broker.run(self._reporter.session, self))
        self._tasks.spawn(self._reporter.run(self._describe, self._report_interval))
        self._tasks.spawn(self.memory.save_forever(self.disk))
        if words := self._settings.command():
            self._tasks.spawn(run_for_each_model(words, self, self._new_model))
        await self._tasks.supervise()

    # Control messages

    def on_connect(self) -> None:
        self._whereabouts = self._locate()
        self._reporter.on_connect()

    def on_message(self, topic: str, payload: bytes) -> None:
        if payload:  # An empty one only clears the retained message.
            (self._on_keys if topic == self._topics.key else self._on_assignment)(payload)

    def _on_keys(self, payload: bytes) -> None:
        try:
            bulletin = self.trust.accept_keys(payload)
        except Untrusted as error:
            self.report(Kind.BAD_KEY, detail=str(error))
            self._reporter.resend_errors()  # There is no roll call to do it, and this one may not be new.
            return
        self._state.hosts = list(dict.fromkeys([*bulletin.hosts, *self._state.hosts]))[:MAX_KNOWN_HOSTS]
        self.memory.save_soon()
        self.relay.review()
        if bulletin.epoch != self._reporter.epoch:
            self._reporter.roll_call(bulletin.epoch)
        if self._greeted_from != self._whereabouts:  # It shows the coordinator our public address.
            self._greeted_from = self._whereabouts
            self.relay.dial(ROOT, self.root_addresses())
        if self._unverified:
            self._on_assignment(self._unverified)

    def _on_assignment(self, payload: bytes) -> None:
        self._unverified = b""
        try:
            target = self.trust.accept_assignment(payload)
        except Stale as error:
            self.report(Kind.OLD_ROUND, detail=str(error))
            if self._target:
                self._reporter.owes_proof = True
                self._reporter.soon()
        except Untrusted as error:
            self._unverified = payload  # After a rotation, the key that signed it may be just behind.
            asyncio.get_running_loop().call_later(KEY_WAIT_SECONDS, self._give_up_on, payload, str(error))
        else:
            if payload != self._state.assignment or not self._target:
                self._state.assignment = payload
                self._adopt(target)

    def _give_up_on(self, payload: bytes, why: str) -> None:
        if self._unverified is payload:
            self.report(Kind.BAD_CONFIG, detail=why)

    def _adopt(self, target: Target, *, restored: bool = False) -> None:
        config, place, self._target = target.config, target.place, target
        self._reporter.confirm(place.errors_seen, config.round)
        self.memory.save_soon()
        if self._transfer and self._transfer.target.config == config and not place.cancelled:
            self._transfer.follow(target)
        else:
            self._begin(target)
        if not place.cancelled and not restored:
            children = [child for route in place.routes for child in route.children]
            self.relay.call(children)
            if place.probe:
                self.relay.probe(dict.fromkeys(peer.id for peer in children or place.routes[0].parents[:1]))

    def _begin(self, target: Target) -> None:
        if self._transfer and self._transferring:
            self._transferring.cancel()
            self._transfer.stop()
        self._transfer = None if target.place.cancelled else Transfer(self, target)
        self._doubted.clear()
        self.relay.review()
        if self._transfer:
            log.info("Round %d: %s, %d bytes", target.config.round, target.config.name, target.config.size)
            self._transferring = self._tasks.spawn(self._transfer.run())
            self._reporter.start_timer()
        else:
            log.info("Round %d was cancelled", target.config.round)
            self._tasks.spawn(self._quietly_on_disk(self.store.clear_incoming))

    # What the relay, the transfer and the command ask of us

    def share_for(self, round_number: int) -> Share | Absent:
        transfer = self._transfer
        if round_number > self.trust.round or not self._target:
            return Absent.NOT_YET
        if not transfer or transfer.failure or round_number != transfer.target.config.round:
            return Absent.GONE
        return transfer.share or Absent.NOT_YET

    def base_path(self, sha256: bytes) -> Path | None:
        model = self.store.find(sha256)
        return model.path if model else None

    def doubt_base(self, sha256: bytes) -> None:
        if sha256 not in self._doubted and (path := self.base_path(sha256)):
            self._doubted.add(sha256)
            self._tasks.spawn(self._check_base(sha256, path))

    async def _check_base(self, sha256: bytes, path: Path) -> None:
        if not await asyncio.to_thread(is_damaged, path, sha256):
            return
        self.report(Kind.BAD_BASE, detail=f"{path} is damaged and was removed")
        await self._quietly_on_disk(lambda: self.store.withdraw(sha256, to_mend=False))
        self.relay.upload.forget_pieces()
        self.on_change()

    async def _quietly_on_disk(self, job: Callable[[], object]) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().run_in_executor(self.disk, job)

    def on_rot(self, share: Share, index: int, error: OSError | None) -> None:
        if self._transfer and self._transfer.share is share:
            self._transfer.on_rot(index, error)

    def root_addresses(self) -> Addresses:
        return tuple((host, self._settings.coordinator_port) for host in self.memory.coordinator_hosts())

    def on_probed(self, flow: Flow) -> None:
        self._probes = [*self._probes, flow][-MAX_FLOWS:]
        self._reporter.soon()

    def report(self, kind: Kind, chunk: int | None = None, sender: str | None = None, detail: str = "") -> None:
        self.report_in(self.trust.round, kind, chunk, sender, detail)

    def report_in(self, round_number: int, kind: Kind, chunk: int | None, sender: str | None, detail: str) -> None:
        if self._reporter.error(round_number, kind, chunk, sender, detail):
            self.memory.save_soon()

    def on_change(self) -> None:
        self._reporter.soon()

    def on_delivered(self) -> None:
        self._reporter.soon()
        self._new_model.set()

    # Status

    def _report_interval(self) -> float | None:
        transfer = self._transfer
        busy = transfer and not transfer.delivered and not transfer.failure
        return transfer.target.place.report_ms / 1000 if transfer and busy else None

    def _describe(self) -> Status:
        transfer, owes_proof = self._transfer, self._reporter.owes_proof
        flows, self._probes = [*self._probes, *self.relay.take_flows()], []
        return Status(
            self._reporter.instance,
            online=True,
            epoch=self._reporter.epoch,
            addresses=self._whereabouts[0],
            lan=self._whereabouts[1],
            upload_limit=self._upload_limit,
            coder_speed=self._coder_speed,
            held=tuple(Held(model.round, bytes.fromhex(model.sha256)) for model in self.store.held[:4]),
            round=self.trust.round,
            verified_bytes=transfer.share.verified_bytes if transfer and transfer.share else 0,
            wire_bytes=transfer.wire_bytes if transfer else 0,
            failure=transfer.failure[:MAX_TEXT] if transfer else "",
            flows=tuple(flows[:MAX_FLOWS]),
            answers=owes_proof,
            proof=self._target.assignment if self._target and owes_proof else None,
        )
