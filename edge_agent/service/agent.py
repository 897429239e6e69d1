"""The agent: turns control messages into its channels' targets, and passes on what its parts tell each other."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from edge_agent.replies.jobs import Encoder
from edge_agent.replies.keeper import Keeper
from edge_agent.replies.replier import Replier
from edge_agent.service import transfer
from edge_agent.service.accept_model import AcceptModel
from edge_agent.service.channel import Channel
from edge_agent.service.channels import Channels
from edge_agent.service.greeter import Greeter
from edge_agent.service.location import Location
from edge_agent.service.reporter import Reporter
from edge_agent.service.transfer import Changed, ModelDamaged, TransferContext
from edge_agent.storage.scrubber import Scrubber
from edge_agent.storage.state import StateFile
from treecast_core import __version__
from treecast_core.errors import Untrusted, printable
from treecast_core.protocol.messages import (
    MAX_TEXT,
    PROTOCOL,
    Addresses,
    Assignment,
    Assignments,
    Kind,
    Status,
    decode,
    encode,
)
from treecast_core.protocol.mqtt import Broker
from treecast_core.protocol.names import Topics
from treecast_core.protocol.trust import Stale, Target
from treecast_core.relay import node
from treecast_core.relay.content.coding import KNOWN_CODINGS
from treecast_core.relay.events import BaseSuspected, ChunkDamaged, Fault, Knocking, ParentFellSilent, Punched
from treecast_core.relay.node import Relay
from treecast_core.relay.wire.link import Transport
from treecast_core.system.disk import Disk
from treecast_core.system.settings import payload_rate

log = logging.getLogger(__name__)

CACHE_BYTES = 4 << 20
MAX_KNOWN_HOSTS = 4
HASHING_TURNS = 2
KEY_WAIT_SECONDS = 1.0


class Agent:
    def __init__(
        self,
        state_file: StateFile,
        broker: Broker,
        transport: Transport,
        disk: Disk,
        locate: Callable[[], Location],
        coder_speed: int,
        encoder: Encoder,
    ) -> None:
        self._state_file, self._settings, self._trust = state_file, state_file.settings, state_file.trust
        self._broker, self._disk, self._locate, self._coder_speed = broker, disk, locate, coder_speed
        self._upload_limit = payload_rate(self._settings.upload_limit_mbit)
        self._download_limit = payload_rate(self._settings.download_limit_mbit)
        accept_command = self._settings.command("accept_model")
        context = TransferContext(
            disk,
            lambda: state_file.save(disk),
            lambda file, target: self._relay.download(file, target, self._root_addresses),
            AcceptModel(accept_command, self._settings.accept_timeout) if accept_command else None,
            asyncio.Semaphore(HASHING_TURNS),
            self._on_event,
        )
        self._tasks = asyncio.TaskGroup()
        self._channels = Channels(state_file, context, self._tasks)
        self._reporter = Reporter(broker, state_file)
        self._scrubber = Scrubber(
            lambda: [channel.store for channel in self._channels],
            disk,
            lambda folder: self._on_event(ModelDamaged(folder)),
            self._reporter.report_soon,
        )
        self._relay = Relay(
            transport,
            self._trust,
            self._channels.find_offer,
            self._channels.find_base,
            self._on_event,
            cache_bytes=CACHE_BYTES,
            upload_limit=self._upload_limit,
            download_limit=self._download_limit,
        )
        self._encoder = encoder
        self._keeper = Keeper(
            state_file.folder, disk, self._channels, self._relay.links, self._root_addresses, encoder.warm_up
        )
        self._relay.serve(Replier(self._keeper, self._relay, encoder, self._tasks))
        self._greeter = Greeter(self._relay.links, transport.port, self._root_addresses)
        self._location = Location()
        self._unverified_config = b""

    async def run(self) -> None:
        async with self._tasks as tasks:
            for target in await self._channels.resume(self._scrubber.scan):
                self._adopt(target)
            tasks.create_task(self._relay.run())
            tasks.create_task(self._broker.run(self._reporter.session, self))
            tasks.create_task(self._reporter.run(self._describe, self._channels.report_interval))
            tasks.create_task(self._state_file.save_forever(self._disk))
            tasks.create_task(self._scrubber.run())
            tasks.create_task(self._keeper.run())
            tasks.create_task(self._greeter.run())

    def look_for_replies(self) -> None:
        self._keeper.look()

    # Control messages

    def on_connect(self) -> None:
        self._location = self._locate()
        self._greeter.on_connect(self._location)
        self._reporter.on_connect()

    def on_message(self, topic: str, payload: bytes) -> None:
        if not payload:  # An empty one only clears the retained message.
            return
        if topic == Topics(self._settings.fleet).key:
            self._on_keys(payload)
        else:
            self._on_config(payload)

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
            self._unverified_config = b""  # It was another release's.
            for channel in self._channels:
                channel.replace_transfer()
            self._reporter.restart_timer()
        if bulletin.epoch != self._reporter.epoch:
            self._keeper.on_root_back()
        self._reporter.answer_roll_call(bulletin.epoch)
        if not self._state_file.state.upgrade_advice:
            self._greeter.on_root_heard()
        if self._unverified_config:
            self._on_config(self._unverified_config)

    def _on_config(self, payload: bytes) -> None:
        try:
            if (message := decode(payload, Assignments)).introduction:
                with suppress(Untrusted):  # The knock is repeated.
                    self._relay.links.answer(self._trust.accept_introduction(message.introduction))
                return
            self._unverified_config = b""
            self._channels.forget_ended()
            for assignment in message.items:
                self._on_assignment(assignment)
        except Untrusted as error:
            self._unverified_config = payload  # After a rotation, the key that signed it may be just behind.
            asyncio.get_running_loop().call_later(KEY_WAIT_SECONDS, self._refuse_config, payload, str(error))

    def _on_assignment(self, assignment: Assignment) -> None:
        try:
            target = self._trust.accept_assignment(assignment)
        except Stale as error:
            self._report(Kind.OLD_ROUND, str(error))
            self._channels.report_if_ended(error.channel)  # A restored coordinator may not know how far it came.
            self._reporter.report_soon(with_proof=True)
            return
        if (known := self._channels.get(target.config.channel)) and known.target == target:
            self._reporter.report_soon()  # The coordinator repeats itself when it has not heard from us.
            return
        self._state_file.update_channel(
            target.config.channel, assignment=encode(assignment), is_removed=target.place.ends_channel
        )
        if self._adopt(target).transfer:
            self._encoder.on_new_round()
            self._relay.ensure_links(child for route in target.place.routes for child in route.children)

    def _refuse_config(self, payload: bytes, why: str) -> None:
        if self._unverified_config is payload and not self._state_file.state.upgrade_advice:
            self._report(Kind.BAD_CONFIG, why)
            self._reporter.report_soon()  # If we have missed a key, our status shows that.

    def _adopt(self, target: Target) -> Channel:
        channel = self._channels.open(target.config.channel)
        self._reporter.confirm_errors(target.place.errors_seen, {each.round for each in self._channels})
        before, was_reporting = channel.transfer, self._channels.report_interval()
        channel.adopt(target)
        if channel.transfer is not before:
            self._scrubber.start_round()
        if not channel.report_interval:  # Otherwise the next report of progress confirms the place.
            self._reporter.report_soon()
        elif not was_reporting:
            self._reporter.restart_timer()
        return channel

    def _root_addresses(self) -> Addresses:
        return tuple((host, self._settings.coordinator_port) for host in self._state_file.coordinator_hosts())

    # What the parts tell us

    def _on_event(self, event: node.Event | transfer.Event) -> None:
        match event:
            case Fault():
                self._reporter.report_error(event)
            case Changed.OFFER:
                self._relay.review()
                self._keeper.review()
            case Changed.STATUS | ParentFellSilent():
                self._reporter.report_soon()
            case Knocking() | Punched():
                self._reporter.report_punching(event)
            case BaseSuspected(sha256):
                self._scrubber.suspect(sha256)
            case ChunkDamaged():
                for each in self._channels:
                    if each.transfer and each.round == event.round:
                        each.transfer.on_chunk_damaged(event)
            case ModelDamaged(folder) if channel := self._channels.get(folder.channel):
                self._relay.upload.clear_cache()  # It may hold differences from the damaged bytes.
                channel.on_model_damaged(folder)

    def _report(self, kind: Kind, detail: str) -> None:
        newest = max((channel.round for channel in self._channels), default=0)
        self._reporter.report_error(Fault(newest, kind, detail))

    # Status

    def _describe(self, is_partial: bool) -> Status:
        channels, owes_proof = self._channels, self._reporter.owes_proof
        warning = channels.command_trouble() if self._settings.command("on_model") else ""
        return Status(
            self._reporter.instance,
            online=True,
            epoch=self._reporter.epoch,
            addresses=self._location.addresses,
            lan=self._location.lan,
            is_proxied=self._location.is_proxied,
            upload_limit=self._upload_limit,
            download_limit=self._download_limit,
            coder_speed=self._coder_speed,
            held=() if is_partial else channels.held(),
            positions=channels.positions(only_under_way=is_partial, with_proof=owes_proof),
            is_partial=is_partial,
            answers=owes_proof,
            protocol=PROTOCOL,
            version=__version__,
            codings=KNOWN_CODINGS,
            key_digest=self._trust.key_digest,
            warning=printable(warning)[:MAX_TEXT],
            traffic=self._relay.take_traffic() if self._channels.report_interval() else None,
        )
