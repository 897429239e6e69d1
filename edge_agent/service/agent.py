"""The agent: turns control messages into its channels' targets, and passes on what its parts tell each other."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from edge_agent.service import transfer
from edge_agent.service.accept_model import AcceptModel
from edge_agent.service.channel import Channel
from edge_agent.service.reporter import Reporter
from edge_agent.service.transfer import Changed, ModelDamaged, TransferContext
from edge_agent.storage.layout import stored_channels
from edge_agent.storage.scrubber import Scrubber
from edge_agent.storage.state import StateFile
from treecast_core import __version__
from treecast_core.errors import Untrusted, printable
from treecast_core.protocol.messages import (
    MAX_LISTED_CHANNELS,
    MAX_TEXT,
    PROTOCOL,
    Addresses,
    Assignment,
    Assignments,
    Kind,
    Peer,
    Place,
    Position,
    Status,
    decode,
    encode,
    fitting,
)
from treecast_core.protocol.mqtt import Broker
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.protocol.trust import Mark, Stale, Target
from treecast_core.relay import node
from treecast_core.relay.content.chunk_file import Unavailable
from treecast_core.relay.content.coding import KNOWN_CODINGS
from treecast_core.relay.content.sources import OnDisk, Source
from treecast_core.relay.events import BaseSuspected, ChunkDamaged, Fault, ParentFellSilent
from treecast_core.relay.node import Relay
from treecast_core.relay.sending.upload import Offer
from treecast_core.relay.wire.link import Transport
from treecast_core.system.disk import Disk
from treecast_core.system.settings import payload_rate

log = logging.getLogger(__name__)

CACHE_BYTES = 4 << 20
MAX_KNOWN_HOSTS = 4
HASHING_TURNS = 2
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
        self._download_limit = payload_rate(self._settings.download_limit_mbit)
        self._channels: dict[str, Channel] = {}
        self._reporter = Reporter(broker, state_file)
        self._scrubber = Scrubber(
            lambda: [channel.store for channel in self._channels.values()],
            disk,
            lambda folder: self._on_event(ModelDamaged(folder)),
            self._reporter.report_soon,
        )
        self._relay = Relay(
            transport,
            self._trust,
            self._find_offer,
            self._find_base,
            self._on_event,
            cache_bytes=CACHE_BYTES,
            upload_limit=self._upload_limit,
            download_limit=self._download_limit,
        )
        accept_command = self._settings.command("accept_model")
        self._context = TransferContext(
            disk,
            lambda: state_file.save(disk),
            lambda file, target: self._relay.download(file, target, self._root_addresses),
            AcceptModel(accept_command, self._settings.accept_timeout) if accept_command else None,
            asyncio.Semaphore(HASHING_TURNS),
            self._on_event,
        )
        self._tasks = asyncio.TaskGroup()
        self._channel_tasks: dict[str, asyncio.Task[None]] = {}
        self._just_removed: dict[str, Position] = {}  # Reported until the next config, so that the coordinator hears.
        self._location: Location = ((), b"")
        self._greeted_from: Location | None = None
        self._unverified_config = b""

    async def run(self) -> None:
        async with self._tasks as tasks:
            targeted = (
                name for name, state in self._state_file.channels.items() if state.assignment and not state.is_removed
            )
            for name in sorted({*targeted, *stored_channels(self._state_file.folder)}):
                await self._resume(name)
            tasks.create_task(self._relay.run())
            tasks.create_task(self._broker.run(self._reporter.session, self))
            tasks.create_task(self._reporter.run(self._describe, self._report_interval))
            tasks.create_task(self._state_file.save_forever(self._disk))
            tasks.create_task(self._scrubber.run())

    # Channels

    async def _resume(self, name: str) -> None:
        channel = self._channels[name] = Channel(name, self._state_file, self._context, self._on_removed)
        if channel.is_removed:
            channel.replace_transfer()
        else:
            await self._scrubber.scan(channel.store)
        if (models := channel.store.models) and models[0].round > channel.round:  # The state folder was lost.
            self._trust.marks[name] = Mark(models[0].round)
        if target := self._state_file.stored_target(name):
            self._adopt(target)
        self._channel_tasks[name] = self._tasks.create_task(channel.run())

    def _adopt(self, target: Target) -> Channel:
        name = target.config.channel
        if not (channel := self._channels.get(name)):
            channel = self._channels[name] = Channel(name, self._state_file, self._context, self._on_removed)
            self._channel_tasks[name] = self._tasks.create_task(channel.run())
        self._reporter.confirm_errors(target.place.errors_seen, {each.round for each in self._channels.values()})
        before, was_reporting = channel.transfer, self._report_interval()
        channel.adopt(target)
        if channel.transfer is not before:
            self._scrubber.start_round()
        if not channel.report_interval:  # Otherwise the next report of progress confirms the place.
            self._reporter.report_soon()
        elif not was_reporting:
            self._reporter.restart_timer()
        return channel

    def _on_removed(self, channel: Channel) -> None:
        del self._channels[channel.name]
        self._channel_tasks.pop(channel.name).cancel()
        self._state_file.end_channel(channel.name, self._channels)
        self._report_removed(channel.name)

    def _report_removed(self, name: str) -> None:
        if target := self._state_file.stored_target(name):
            self._just_removed[name] = Position(
                name, target.config.round, target.place.revision, proof=target.assignment
            )
            self._reporter.report_soon()

    def _find_offer(self, place: Place) -> Offer | Unavailable:
        if channel := self._channels.get(place.channel):
            return channel.offer(place.round)
        return Unavailable.NOT_YET if place.round > self._trust.mark(place.channel).round else Unavailable.GONE

    def _find_base(self, sha256: bytes) -> Source | None:
        found = (channel.store.find(sha256) for channel in self._channels.values())
        return OnDisk(model.path) if (model := next(filter(None, found), None)) else None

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
            for channel in self._channels.values():
                channel.replace_transfer()
            self._reporter.restart_timer()
        self._reporter.answer_roll_call(bulletin.epoch)
        if self._greeted_from != self._location:  # A link from us shows the coordinator our public address.
            self._greeted_from = self._location
            self._relay.links.dial(Peer(ROOT, self._root_addresses()))
        if self._unverified_config:
            self._on_config(self._unverified_config)

    def _on_config(self, payload: bytes) -> None:
        self._unverified_config = b""
        self._just_removed.clear()
        try:
            for assignment in decode(payload, Assignments).items:
                self._on_assignment(assignment)
        except Untrusted as error:
            self._unverified_config = payload  # After a rotation, the key that signed it may be just behind.
            asyncio.get_running_loop().call_later(KEY_WAIT_SECONDS, self._refuse_config, payload, str(error))

    def _on_assignment(self, assignment: Assignment) -> None:
        try:
            target = self._trust.accept_assignment(assignment)
        except Stale as error:
            self._report(Kind.OLD_ROUND, str(error))
            if error.channel not in self._channels:  # A restored coordinator may not know how far that one came.
                self._report_removed(error.channel)
            self._reporter.report_soon(with_proof=True)
            return
        if (known := self._channels.get(target.config.channel)) and known.target == target:
            self._reporter.report_soon()  # The coordinator repeats itself when it has not heard from us.
            return
        self._state_file.update_channel(
            target.config.channel, assignment=encode(assignment), is_removed=target.place.ends_channel
        )
        if self._adopt(target).transfer:
            self._relay.link_children(child for route in target.place.routes for child in route.children)

    def _refuse_config(self, payload: bytes, why: str) -> None:
        if self._unverified_config is payload and not self._state_file.state.upgrade_advice:
            self._report(Kind.BAD_CONFIG, why)
            self._reporter.report_soon()  # If we have missed a key, our status shows that.

    def _root_addresses(self) -> Addresses:
        return tuple((host, self._settings.coordinator_port) for host in self._state_file.coordinator_hosts())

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
            case ChunkDamaged():
                for each in self._channels.values():
                    if each.transfer and each.round == event.round:
                        each.transfer.on_chunk_damaged(event)
            case ModelDamaged(folder) if channel := self._channels.get(folder.channel):
                self._relay.upload.clear_cache()  # It may hold differences from the damaged bytes.
                channel.on_model_damaged(folder)

    def _report(self, kind: Kind, detail: str) -> None:
        newest = max((channel.round for channel in self._channels.values()), default=0)
        self._reporter.report_error(Fault(newest, kind, detail))

    # Status

    def _report_interval(self) -> float | None:
        return min(filter(None, (channel.report_interval for channel in self._channels.values())), default=None)

    def _describe(self, is_partial: bool) -> Status:
        channels = sorted(self._channels.values(), key=lambda channel: -channel.round)
        troubles = (self._state_file.channel(channel.name).command_trouble for channel in channels)
        warning = next(filter(None, troubles), "") if self._settings.command("on_model") else ""
        if is_partial:
            channels = [channel for channel in channels if channel.report_interval]
        return Status(
            self._reporter.instance,
            online=True,
            epoch=self._reporter.epoch,
            addresses=self._location[0],
            lan=self._location[1],
            upload_limit=self._upload_limit,
            download_limit=self._download_limit,
            coder_speed=self._coder_speed,
            held=() if is_partial else tuple(held for each in channels[:MAX_LISTED_CHANNELS] for held in each.held()),
            positions=self._positions(channels),
            is_partial=is_partial,
            answers=self._reporter.owes_proof,
            protocol=PROTOCOL,
            version=__version__,
            codings=KNOWN_CODINGS,
            key_digest=self._trust.key_digest,
            warning=printable(warning)[:MAX_TEXT],
            traffic=self._relay.take_traffic() if self._report_interval() else None,
        )

    def _positions(self, channels: list[Channel]) -> tuple[Position, ...]:
        pairs = [(channel.position(), channel.target) for channel in channels]
        every = [replace(position, proof=target.assignment if target else None) for position, target in pairs]
        every = [*self._just_removed.values(), *every][:MAX_LISTED_CHANNELS]
        proofs = fitting(position.proof for position in every if position.proof and self._reporter.owes_proof)
        return tuple(position if position.proof in proofs else replace(position, proof=None) for position in every)
