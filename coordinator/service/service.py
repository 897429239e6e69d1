"""The coordinator: builds its parts, runs them, and answers the operator. No part knows this class."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coordinator.admin.signer import Signer
from coordinator.control import (
    Cancelled,
    ChannelView,
    FleetView,
    Gather,
    Gathered,
    Publish,
    RoundProgress,
    Started,
    Watch,
)
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.views import channel_views, diagnose, fleet_view
from coordinator.gathering.gatherer import Gatherer
from coordinator.gathering.method import Send
from coordinator.gathering.reception import Reception
from coordinator.registry import Registry
from coordinator.rounds.progress import progress_of, why_stuck
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from coordinator.service.announcer import Announcer
from coordinator.service.checkpointer import Checkpointer
from coordinator.service.housekeeping import Housekeeping
from coordinator.service.inbox import Inbox
from coordinator.service.keyring import Keyring
from coordinator.service.matchmaker import Matchmaker
from coordinator.service.membership import Membership
from coordinator.service.presence import ROLL_CALL_SECONDS, Presence
from coordinator.service.publisher import Publisher
from coordinator.service.reachability import Reachability
from coordinator.service.recovery import Recovery
from coordinator.service.root import Root
from coordinator.service.steering import Steering
from coordinator.settings import CoordinatorSettings
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import ErrorReport
from treecast_core.protocol.mqtt import Broker, Session
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.relay import node
from treecast_core.relay.events import RelayStalled
from treecast_core.relay.wire.frames import Diagnosis
from treecast_core.relay.wire.link import Transport
from treecast_core.system.daemon import now
from treecast_core.system.disk import Disk
from treecast_core.system.settings import payload_rate

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25
DIAL_ROUND_TRIPS = 3
SAMPLE_SECONDS = 0.1  # The relay gives no sample until it has enough to tell.
CHORE_SECONDS = 1.0
CHORE_DEVICES_PER_SECOND = 2000  # The chores look at every device, so a large fleet has them less often.


@dataclass(frozen=True)
class Storage:
    """Two threads keep a slow commit from holding up the chunks. The loop reads through a connection of its own."""

    folder: Path
    registry: Registry
    registry_disk: Disk
    history: Registry
    model_disk: Disk


@dataclass(frozen=True)
class Statistics:
    fleet: Fleet
    latest: Round | None
    channels: dict[str, ChannelView]
    error_counts: dict[str, int]
    sent_bytes: int
    is_connected: bool
    received_bytes: int
    reply_counts: dict[str, int]


class Service:
    def __init__(
        self, settings: CoordinatorSettings, storage: Storage, broker: Broker, transport: Transport, coder_speed: int
    ) -> None:
        registry, disk = storage.registry, storage.registry_disk
        self._broker, self._topics = broker, Topics(settings.fleet)
        self._replan_wanted, self._delivered = asyncio.Event(), asyncio.Event()

        self._fleet = fleet = Fleet(
            registry.devices(), registry.fleet_record(), payload_rate(settings.upload_limit_mbit)
        )
        self._rounds = rounds = Rounds(fleet, storage.history.round, now, self._replan_wanted.set)
        self._snapshots = snapshots = Snapshots(storage.folder)
        self._keyring = keyring = Keyring(settings.fleet, Signer.load(storage.folder), registry.revocations())

        self._checkpointer = checkpointer = Checkpointer(registry, disk, fleet, rounds)
        self._announcer = announcer = Announcer(settings, broker, keyring, fleet, rounds)
        self._reception = reception = Reception(fleet, rounds)
        self._gatherer = Gatherer(fleet, reception, snapshots)
        self._root = Root(
            transport,
            keyring.trust,
            rounds,
            snapshots,
            storage.model_disk,
            fleet.root_limit,
            reception,
            self._on_root_event,
        )
        relay = self._root.relay
        self._steering = steering = Steering(
            fleet, rounds, snapshots, keyring, checkpointer, announcer, relay, coder_speed
        )
        self._housekeeping = Housekeeping(fleet, rounds, snapshots, registry, disk)
        self._presence = Presence(fleet, announcer, lambda: broker.connected, rounds.replan_for)
        self._reachability = Reachability(relay.links.connect, rounds.replan_for)
        self._matchmaker = Matchmaker(fleet, announcer, rounds.replan_for)
        self._recovery = Recovery(fleet, rounds, keyring)
        self._publisher = Publisher(fleet, rounds, snapshots, keyring, steering, self._housekeeping)
        self.membership = Membership(storage.folder, registry, disk, fleet, rounds, keyring, announcer, steering, relay)
        self._inbox = Inbox(
            fleet,
            rounds,
            self._presence,
            self._recovery,
            self._reachability,
            self._matchmaker,
            checkpointer.add_error,
            self._on_delivery,
        )

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._root.run())
                tasks.create_task(self._reachability.run())
                tasks.create_task(self._matchmaker.run())
                tasks.create_task(self._measure_uplink())
                tasks.create_task(self._recovery.run(self._publisher.reissue))
                tasks.create_task(self._steering.run(self._replan_wanted))
                tasks.create_task(self._do_chores())
                tasks.create_task(self._gatherer.warm_up())
                await self.membership.reload()
                for live in self._rounds.loaded():
                    live.request_replan("the coordinator started")
                topics = [self._topics.key, self._topics.status("+"), self._topics.errors("+")]
                await self._broker.run(Session(ROOT, topics), self._inbox)
        except asyncio.CancelledError:
            await self.save()
            raise

    async def _do_chores(self) -> None:
        while True:
            await asyncio.sleep(CHORE_SECONDS + len(self._fleet.devices) / CHORE_DEVICES_PER_SECOND)
            self._announcer.resend_overdue()
            for live in self._rounds.loaded():
                if live.config.sha256 not in self._snapshots and live.is_active and not self._why_stuck(live):
                    live.request_replan("the coordinator has no copy of the file")
            try:
                await self._publisher.remove_expired_channels()
                async with self._steering.lock:
                    self._rounds.release_leavers()
                    self._rounds.unload_retired()
                    await self._housekeeping.prune_snapshots()
                await self.save()
            except (TreecastError, OSError) as error:
                log.error("%s", error)

    async def _measure_uplink(self) -> None:
        while True:
            await self._root.relay.until_busy()
            await asyncio.sleep(SAMPLE_SECONDS)
            fleet_rate = sum(live.receive_rates.total for live in self._rounds.loaded() if live.is_active)
            if self._fleet.note_root_traffic(self._root.relay.take_traffic(), fleet_rate):
                for live in self._rounds.loaded():
                    live.request_replan("the coordinator's uplink was measured")

    def _on_delivery(self) -> None:
        self._delivered.set()
        self._delivered.clear()

    def _on_root_event(self, event: node.Event | ErrorReport) -> None:
        match event:
            case node.LinkOpened(link) if device := self._fleet.holder_of(link.peer, link.certificate):
                self._reachability.on_link(device, link)
            case node.Greeted(link, hello) if (
                device := self._fleet.holder_of(link.peer, link.certificate)
            ) and not link.dialled:
                self._matchmaker.on_hello(device, link, hello)
            case node.CheckupAsked(link):
                link.send(Diagnosis(*diagnose(self._fleet.devices.get(link.peer), now())))
            case RelayStalled() if (live := self._rounds.get(event.round)) and event.peer in live.members:
                live.relieve(live.members[event.peer], f"{event.peer} passes nothing on")
            case ErrorReport():
                self._checkpointer.add_error(ROOT, event)

    # What the operator asks

    @property
    def revocation_count(self) -> int:
        return self._keyring.revocation_count

    async def save(self) -> None:
        await self._checkpointer.save()

    async def publish(self, request: Publish, fd: int) -> Started:
        settle_seconds = SETTLE_SECONDS + DIAL_ROUND_TRIPS * self._root.relay.links.usual_round_trip

        def is_unclear() -> bool:
            lacks_answers = request.sample is not None and bool(self._presence.unanswered())
            return lacks_answers or self._matchmaker.is_busy or self._reachability.has_fresh_checks(settle_seconds)

        deadline = now() + (ROLL_CALL_SECONDS if request.sample else settle_seconds)
        while is_unclear() and now() < deadline:  # Devices that have only just come are worth a moment.
            await asyncio.sleep(0.01)
        await self.membership.reload_if_changed()
        started = await self._publisher.publish(request, fd)
        if live := self._rounds.get(started.round):
            for device in live.members.values():
                self._reachability.check_if_stale(device)
        return started

    async def cancel(self, number: int | None, channel: str | None = None) -> Cancelled:
        cancelled = await self._publisher.cancel(number, channel)
        await self.save()  # A standing round may have had no device to tell.
        return cancelled

    async def remove_channel(self, channel: str) -> int:
        count = await self._publisher.remove_channel(channel)
        await self.save()
        return count

    async def watch(self, request: Watch) -> RoundProgress:
        live = self._latest_of(request.round)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.seconds):
                while live.delivered < request.until:
                    await self._delivered.wait()
        live = self._latest_of(live.number)
        stuck, outage = self._why_stuck(live), self._broker.problem
        return progress_of(live, self._fleet.devices, stuck, outage, now(), names=request.names)

    def recall(self, number: int | None, channel: str | None) -> Started:
        if number is None:
            number = self._fleet.record.last_round if channel is None else self._fleet.latest_round_of(channel)
        live = self._latest_of(number)
        live.check_channel(channel)
        return Started(live.number, live.config.sha256.hex(), live.config.size, len(live.outcomes), [], 0, "", [])

    async def gather(self, request: Gather, send: Send) -> Gathered:
        with self._rounds.kept(self._latest_of(request.round)) as live:
            return await self._gatherer.gather(request, live, send, partial(self._why_stuck, live))

    def acknowledge(self, number: int, devices: Iterable[str]) -> None:
        self._reception.acknowledge(self._latest_of(number), devices)

    async def make_room(self, size: int) -> bool:
        return await self._publisher.make_room(size)

    def _latest_of(self, number: int) -> Round:
        live = self._rounds.load(number)
        return self._latest_of(live.record.successor) if live.record.successor else live

    def _why_stuck(self, live: Round) -> str:
        return why_stuck(live, self._snapshots.problem(live.config.sha256), now())

    def describe(self, channel: str | None = None) -> FleetView:
        problem, loaded = self._broker.problem, self._rounds.loaded()
        notes = [f"The coordinator has a problem: {problem}."] if problem else []
        stuck = {live.number: why for live in loaded if (why := self._why_stuck(live))}
        notes += [*self.membership.notes(), *self._gatherer.notes()]
        return fleet_view(self._fleet, now(), notes, self._cancelled(), stuck, channel)

    def _cancelled(self) -> set[int]:
        return {live.number for live in self._rounds.loaded() if live.record.cancelled}

    def statistics(self) -> Statistics:
        latest = None
        with suppress(TreecastError):  # There may be no round yet, or it was lost with a restored backup.
            latest = self._rounds.load(self._fleet.record.last_round)
        errors, sent = dict(self._checkpointer.error_counts), self._root.relay.upload.sent_bytes
        return Statistics(
            self._fleet,
            latest,
            channel_views(self._fleet, self._cancelled()),
            errors,
            sent,
            self._broker.connected,
            self._reception.received_bytes,
            dict(self._gatherer.totals),
        )
