"""The agent: turns control messages into a transfer, and passes on what its parts have to tell each other."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from edge_agent.service import transfer
from edge_agent.service.on_model import OnModel
from edge_agent.service.reporter import Reporter
from edge_agent.service.transfer import Changed, ModelDamaged, Transfer
from edge_agent.storage.layout import ModelFolder
from edge_agent.storage.scrubber import Scrubber
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import Store
from treecast_core import __version__
from treecast_core.errors import Untrusted, printable
from treecast_core.protocol.messages import (
    MAX_TEXT,
    PROTOCOL,
    Addresses,
    Held,
    Kind,
    Peer,
    Status,
)
from treecast_core.protocol.mqtt import Broker
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.protocol.trust import Stale, Target
from treecast_core.relay import node
from treecast_core.relay.content.chunk_file import Unavailable
from treecast_core.relay.content.coding import KNOWN_CODINGS
from treecast_core.relay.events import BaseSuspected, ChunkDamaged, Fault, ParentFellSilent
from treecast_core.relay.node import Relay
from treecast_core.relay.sending.upload import Offer
from treecast_core.relay.wire.link import Transport
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.settings import payload_rate

log = logging.getLogger(__name__)

CACHE_BYTES = 4 << 20
MAX_KNOWN_HOSTS = 4
REPORTED_MODELS = 4
KEY_WAIT_SECONDS = 1.0

Location = tuple[Addresses, bytes]  # The ways to dial this device, and its LAN's fingerprint.


class Agent:
    def __init__(
        self,
        state_file: StateFile,
        broker: Broker,
        transport: Transport,
        disk: Disk,
        locate: Callable[[], Location],
        coder_speed: int,
    ) -> None:
        self._state_file, self._settings, self._trust = state_file, state_file.settings, state_file.trust
        self._broker, self._disk, self._locate, self._coder_speed = broker, disk, locate, coder_speed
        self._upload_limit = payload_rate(self._settings.upload_limit_mbit)
        self._store = store = Store(state_file.folder)
        self._reporter = Reporter(broker, state_file)
        self._scrubber = Scrubber(store, disk, self._on_model_damaged, self._reporter.report_soon)
        self._on_model = OnModel(self._settings.command(), store, state_file, disk, self._on_command_trouble)
        self._relay = Relay(
            transport,
            self._trust,
            self._find_offer,
            store.path_of,
            self._on_event,
            cache_bytes=CACHE_BYTES,
            upload_limit=self._upload_limit,
        )
        self._location: Location = ((), b"")
        self._greeted_from: Location | None = None
        self._target: Target | None = None
        self._transfer: Transfer | None = None
        self._transfer_replaced = asyncio.Event()
        self._unverified_assignment = b""

    async def run(self) -> None:
        await self._scrubber.scan()
        if self._store.models and self._store.models[0].round > self._trust.round:  # The state folder was lost.
            self._trust.round, self._trust.revision = self._store.models[0].round, 0
        with suppress(Untrusted):
            self._adopt(self._trust.accept_assignment(self._state_file.state.assignment))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._relay.run())
            tasks.create_task(self._run_transfers())
            tasks.create_task(self._broker.run(self._reporter.session, self))
            tasks.create_task(self._reporter.run(self._describe, self._report_interval))
            tasks.create_task(self._state_file.save_forever(self._disk))
            tasks.create_task(self._scrubber.run())
            if self._settings.command():
                tasks.create_task(self._on_model.run())

    # Control messages

    def on_connect(self) -> None:
        self._location = self._locate()
        self._reporter.on_connect()

    def on_message(self, topic: str, payload: bytes) -> None:
        if not payload:  # An empty one only clears the retained message.
            return
        if topic == Topics(self._settings.fleet).key:
            self._on_keys(payload)
        else:
            self._on_assignment(payload)

    def _on_keys(self, payload: bytes) -> None:
        try:
            bulletin = self._trust.accept_keys(payload)
        except Untrusted as error:
            self._report(Kind.BAD_KEY, str(error))
            self._reporter.resend_errors()  # There is no roll call to do it, and this error may not be new.
            return
        hosts = dict.fromkeys([*bulletin.hosts, *self._state_file.state.hosts])
        self._state_file.update(hosts=tuple(hosts)[:MAX_KNOWN_HOSTS])
        self._relay.review()
        if bulletin.protocol != self._state_file.state.coordinator_protocol:
            self._state_file.update(coordinator_protocol=bulletin.protocol)
            if advice := self._state_file.state.upgrade_advice:
                log.warning("No new models can come: %s", advice)
            self._replace_transfer()
        self._reporter.answer_roll_call(bulletin.epoch)
        if self._greeted_from != self._location:  # A link from us shows the coordinator our public address.
            self._greeted_from = self._location
            self._relay.links.dial(Peer(ROOT, self._root_addresses()))
        if self._unverified_assignment:
            self._on_assignment(self._unverified_assignment)

    def _on_assignment(self, payload: bytes) -> None:
        self._unverified_assignment = b""
        try:
            target = self._trust.accept_assignment(payload)
        except Stale as error:
            self._report(Kind.OLD_ROUND, str(error))
            if self._target:
                self._reporter.report_soon(with_proof=True)
            return
        except Untrusted as error:
            self._unverified_assignment = payload  # After a rotation, the key that signed it may be just behind.
            asyncio.get_running_loop().call_later(KEY_WAIT_SECONDS, self._refuse_assignment, payload, str(error))
            return
        if self._target and payload == self._state_file.state.assignment:
            self._reporter.report_soon()  # The coordinator repeats itself when it has not heard from us.
            return
        self._state_file.update(assignment=payload)
        self._adopt(target)
        if self._transfer:
            self._relay.link_children(child for route in target.place.routes for child in route.children)

    def _refuse_assignment(self, payload: bytes, why: str) -> None:
        if self._unverified_assignment is payload:
            self._report(Kind.BAD_CONFIG, why)
            self._reporter.report_soon()  # If we have missed a key, our status shows that.

    def _adopt(self, target: Target) -> None:
        self._target = target
        self._reporter.confirm_errors(target.place.errors_seen, target.config.round)
        if self._transfer and self._transfer.target.config == target.config and not target.place.cancelled:
            self._transfer.follow(target)
        else:
            self._scrubber.start_round()
            self._replace_transfer()
        if not self._report_interval():  # Otherwise the next report of progress confirms the place.
            self._reporter.report_soon()

    def _root_addresses(self) -> Addresses:
        return tuple((host, self._settings.coordinator_port) for host in self._state_file.coordinator_hosts())

    # The transfer

    def _replace_transfer(self) -> None:
        """Starts on the target afresh, or on nothing if that cannot be had."""
        target, self._transfer = self._target, None
        if target and target.place.cancelled:
            log.info("Round %d was cancelled", target.config.round)
        elif target and not self._state_file.state.upgrade_advice:
            log.info("Round %d: %s, %d bytes", target.config.round, target.config.name, target.config.size)
            self._transfer = Transfer(
                target,
                self._store,
                self._disk,
                lambda: self._state_file.save(self._disk),
                lambda file, latest: self._relay.download(file, latest, self._root_addresses),
                self._on_event,
            )
            self._reporter.restart_timer()
        self._transfer_replaced.set()
        self._relay.review()

    async def _run_transfers(self) -> None:
        await wait_for(self._transfer_replaced, None)
        while True:
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(self._run_transfer())
                await wait_for(self._transfer_replaced, None)
                running.cancel()
            # A commit that was under way goes on, and may bring a model by the time that the disk is free.
            self._disk.run(lambda: None).add_done_callback(lambda _: self._on_model.on_new_model())

    async def _run_transfer(self) -> None:
        with suppress(OSError):  # What could not be tidied away now is tidied later.
            if self._transfer:
                await self._transfer.run()
                self._on_model.on_new_model()
                await self._disk.run(self._store.prune)
            elif self._target and self._target.place.cancelled:
                await self._disk.run(self._store.clear_incoming)

    def _find_offer(self, round_number: int) -> Offer | Unavailable:
        if round_number > self._trust.round or not self._target:
            return Unavailable.NOT_YET
        if self._transfer and round_number == self._transfer.target.config.round:
            return self._transfer.offer()
        return Unavailable.GONE

    # What the parts tell us

    def _on_event(self, event: node.Event | transfer.Event) -> None:
        match event:
            case Fault():
                self._reporter.report_error(event)
            case Changed.OFFER:
                self._relay.review()
            case Changed.STATUS | ParentFellSilent():
                self._reporter.report_soon()
            case BaseSuspected(sha256):
                self._scrubber.suspect(sha256)
            case ChunkDamaged() if self._transfer and self._transfer.target.config.round == event.round:
                self._transfer.on_chunk_damaged(event)
            case ModelDamaged(folder):
                self._on_model_damaged(folder)

    def _on_model_damaged(self, folder: ModelFolder) -> None:
        is_target = folder.round == self._trust.round
        detail = f"the stored model of round {folder.round} was damaged or deleted"
        self._report(Kind.STORED_CHUNK if is_target else Kind.BAD_BASE, detail)
        withdrawing = self._disk.run(self._store.withdraw, folder, is_target)
        withdrawing.add_done_callback(lambda _: self._reporter.report_soon())
        self._relay.upload.clear_cache()  # It may hold differences from the damaged bytes.
        if is_target:
            self._replace_transfer()

    def _on_command_trouble(self, fault: Fault | None) -> None:
        if fault:
            self._reporter.report_error(fault)
        self._reporter.report_soon()

    def _report(self, kind: Kind, detail: str) -> None:
        self._reporter.report_error(Fault(self._trust.round, kind, detail))

    # Status

    def _report_interval(self) -> float | None:
        current = self._transfer
        return current.target.place.report_ms / 1000 if current and current.is_receiving else None

    def _describe(self) -> Status:
        current, owes_proof = self._transfer, self._reporter.owes_proof
        failure = current.failure if current else self._state_file.state.upgrade_advice
        warning = self._state_file.state.command_trouble if self._settings.command() else ""
        return Status(
            self._reporter.instance,
            online=True,
            epoch=self._reporter.epoch,
            addresses=self._location[0],
            lan=self._location[1],
            upload_limit=self._upload_limit,
            coder_speed=self._coder_speed,
            held=tuple(Held(model.round, model.sha256) for model in self._store.models[:REPORTED_MODELS]),
            round=self._trust.round,
            verified_bytes=current.verified_bytes if current else 0,
            wire_bytes=current.wire_bytes if current else 0,
            failure=printable(failure)[:MAX_TEXT],
            answers=owes_proof,
            proof=self._target.assignment if self._target and owes_proof else None,
            protocol=PROTOCOL,
            version=__version__,
            codings=KNOWN_CODINGS,
            revision=self._target.place.revision if self._target else 0,
            key_digest=self._trust.key_digest,
            warning=printable(warning)[:MAX_TEXT],
            traffic=self._relay.take_traffic() if self._report_interval() else None,
        )
