"""The coordinator: its parts, and what the operator can ask of them."""

import asyncio
import logging
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from coordinator.admin.signer import Signer
from coordinator.control import FleetView, Publish, Standing, Started, Watch
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.links import LinkRates
from coordinator.fleet.views import fleet_view, problem_of
from coordinator.registry import Registry
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from coordinator.service.announcer import ROLL_CALL_SECONDS, Announcer
from coordinator.service.inbox import Inbox
from coordinator.service.ledger import Ledger
from coordinator.service.root import Root
from coordinator.service.survey import Survey
from coordinator.settings import CoordinatorSettings
from treecast_core.protocol.mqtt import Broker, Session
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.relay.content.chunks import is_damaged
from treecast_core.relay.wire.link import Transport
from treecast_core.system.daemon import Tasks, now
from treecast_core.system.settings import payload_rate
from treecast_core.system.tls import fingerprint

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.8


class Service:
    def __init__(
        self,
        folder: Path,
        settings: CoordinatorSettings,
        registry: Registry,
        broker: Broker,
        transport: Transport,
        disks: tuple[Executor, Executor],
        coder_speed: int,
    ) -> None:
        """The two `disks` threads keep a slow commit from holding up the chunks."""
        self.settings, self.broker, self.coder_speed = settings, broker, coder_speed
        self.topics = Topics(settings.fleet)
        self.signer, self.snapshots = Signer.load(folder), Snapshots(folder)
        self.fleet = Fleet(registry.devices(), registry.totals(), payload_rate(settings.upload_limit_mbit))
        self.ledger = Ledger(registry, disks[0], self.fleet)
        self.rates, self.tasks = LinkRates(self.fleet), Tasks()
        self.rounds = Rounds(self)
        self.root = Root(self, transport, self.tasks, disks[1])
        self.survey = Survey(self, transport, self.tasks)
        self.announcer, self.inbox = Announcer(self), Inbox(self)
        self.revocations = registry.revocations()
        self.root.trust.revoked = dict.fromkeys(map(fingerprint, self.revocations))
        self._folder = folder
        self._doubted: set[bytes] = set()

    async def run(self) -> None:
        async def connect() -> None:
            await self.rounds.steering.send_all_again("the coordinator started")
            await self.broker.run(
                Session(ROOT, [self.topics.key, self.topics.status("+"), self.topics.errors("+")]), self.inbox
            )

        for job in (connect(), self.rounds.steering.run(), self.ledger.save_forever()):
            self.tasks.spawn(job)
        await self.tasks.supervise()

    def went_offline(self, device: Device) -> None:
        if device.facts.online:
            device.facts.online = False
            self.on_device_changed(device, f"{device.id} went offline")

    def on_device_changed(self, device: Device, why: str) -> None:
        self.fleet.touch(device)
        self.ledger.save_soon()
        self.rounds.steering.unsettle(self.rounds.live.get(device.facts.target), why)

    def doubt_snapshot(self, sha256: bytes) -> None:
        async def check() -> None:
            if not await asyncio.to_thread(is_damaged, self.snapshots.path(sha256), sha256):
                return
            log.warning("%s is damaged, and is no longer used as a base", self.snapshots.path(sha256))
            with suppress(OSError):
                await self.ledger.on_disk(lambda: self.snapshots.prune(self.snapshots.present - {sha256}))

        if sha256 in self.snapshots.present - self._doubted:
            self._doubted = (self._doubted & self.snapshots.present) | {sha256}
            self.tasks.spawn(check())

    # What the operator asks

    async def publish(self, request: Publish, fd: int) -> Started:
        def is_unclear() -> bool:
            unheard = any(device.facts.online and not device.answered for device in self.fleet.enrolled())
            return (unheard and request.sample is not None) or self.survey.has_fresh_checks(SETTLE_SECONDS)

        deadline = now() + (ROLL_CALL_SECONDS if request.sample else SETTLE_SECONDS)
        while is_unclear() and now() < deadline:  # Devices that have only just come are worth a moment.
            await asyncio.sleep(0.01)
        started = await self.rounds.publish(request, fd)
        if live := self.rounds.live.get(started.round):
            for device in live.members.values():
                if device.online:
                    self.survey.check_if_stale(device)
        return started

    async def watch(self, request: Watch) -> Standing:
        live = await self._latest_of(request.round)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.seconds):
                await live.reach(request.until)
        live = await self._latest_of(live.number)
        return live.standing(self.fleet.devices, now(), self.broker.problem, names=request.names)

    async def _latest_of(self, number: int) -> Round:
        if not (live := self.rounds.find(number)):
            await self.ledger.save()
            live = Round(*await self.ledger.on_disk(lambda: self.ledger.registry.round(number)))
        return await self._latest_of(live.record.successor) if live.record.successor else live

    def describe(self) -> FleetView:
        problem = self.broker.problem
        return fleet_view(self.fleet, now(), [f"The coordinator has a problem: {problem}."] if problem else [])

    def diagnose(self, name: str) -> tuple[bool, str]:
        if not (device := self.fleet.devices.get(name)):
            return False, "it does not know this device. Enrol it again"
        if problem := problem_of(device, now()):
            return False, f"it sees this device as: {problem}"
        way = (
            "can dial this device" if device.facts.reachable else "cannot dial this device, which will dial out instead"
        )
        target = device.facts.target
        return True, f"it {way}; " + (
            f"the device's target is round {target}" if target else "no round has named it yet"
        )

    async def welcome(self, name: str) -> None:
        if enrolment := await self.ledger.on_disk(lambda: self.ledger.registry.enrolment(name)):
            self.fleet.merge({name: enrolment})

    async def reload(self) -> bool:
        """Takes in the operator's changes. Returns whether a certificate was revoked."""
        registry = self.ledger.registry
        enrolments, revocations, signer = await self.ledger.on_disk(
            lambda: (registry.enrolments(), registry.revocations(), Signer.load(self._folder))
        )
        rotated, revoked = signer.public_key != self.signer.public_key, len(revocations) > len(self.revocations)
        self.signer, self.revocations = signer, revocations
        self.root.trust.key, self.root.trust.revoked = signer.public_key, dict.fromkeys(map(fingerprint, revocations))
        for device in self.fleet.merge(enrolments):
            if device.enrolment.revoked:
                self.rounds.release(device, f"{device.id} was revoked")
                device.facts.target = 0
                self.announcer.send_assignment(device)
            elif live := self.rounds.live.get(device.facts.target):
                live.members[device.id] = device
                live.places.pop(device.id, None)
            self.on_device_changed(device, f"the enrolment of {device.id} changed")
        if rotated or revoked:
            self.announcer.announce()
            self.root.review()
        if rotated:
            await self.rounds.steering.send_all_again("the key was rotated")
        return revoked
