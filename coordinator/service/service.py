"""The coordinator: hears devices, answers the operator, and keeps the broker's retained messages true."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence, Set
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from coordinator.admin.signer import Signer
from coordinator.control import FleetView, Publish, Standing, Started, Watch
from coordinator.records import ErrorRecord
from coordinator.registry import Registry
from coordinator.service.device import Accusation, Device
from coordinator.service.fleet import Fleet
from coordinator.service.ledger import Ledger
from coordinator.service.root import Root
from coordinator.service.round import Round
from coordinator.service.rounds import RATES_MOVED, Rounds
from coordinator.service.snapshots import Snapshots
from coordinator.service.survey import Survey
from coordinator.service.views import fleet_view, problem_of
from coordinator.settings import CoordinatorSettings
from treecast_core.errors import TreecastError, Untrusted, printable
from treecast_core.protocol.messages import MAX_REVOKED, Assignment, Bulletin, ErrorReport, Flow, Kind, Status, decode
from treecast_core.protocol.mqtt import MAX_RETRY_SECONDS, Broker, Session
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.protocol.trust import open_assignment
from treecast_core.relay.chunks import file_sha256
from treecast_core.relay.link import Network
from treecast_core.system.daemon import Tasks, now
from treecast_core.system.settings import payload_rate
from treecast_core.system.tls import fingerprint

log = logging.getLogger(__name__)

ROLL_CALL_SECONDS = 5
REPEAT_SECONDS = 1
ANSWERS_PER_SECOND = 200
SETTLE_SECONDS = 0.8
MIN_SILENCE_SECONDS = 1.5
BLAMING = (Kind.BAD_CHUNK, Kind.BAD_FRAME, Kind.PARENT_UNREACHABLE, Kind.PARENT_LOST, Kind.PARENT_STALLED)


class Service:
    def __init__(
        self,
        folder: Path,
        settings: CoordinatorSettings,
        registry: Registry,
        broker: Broker,
        network: Network,
        disks: tuple[Executor, Executor],
        coder_speed: int,
    ) -> None:
        """The two `disks` threads keep a slow commit from holding up the chunks."""
        self.settings, self.broker, self.coder_speed = settings, broker, coder_speed
        self.signer, self.snapshots = Signer.load(folder), Snapshots(folder)
        self.fleet = Fleet(registry.devices(), registry.totals(), payload_rate(settings.upload_limit_mbit))
        self.ledger = Ledger(registry, disks[0], self.fleet)
        self.tasks = Tasks()
        self.rounds = Rounds(self)
        self.root = Root(self, network, self.tasks, disks[1])
        self.survey = Survey(self, network, self.tasks)
        self.error_counts: Counter[str] = Counter()
        self._folder, self._topics = folder, Topics(settings.fleet)
        self._revocations = registry.revocations()
        self.root.trust.revoked = dict.fromkeys(map(fingerprint, self._revocations))
        self._epoch = b""
        self._roll_call: asyncio.TimerHandle | None = None
        self._repeat: asyncio.TimerHandle | None = None
        self._out_of_step: set[str] = set()
        self._doubted: set[bytes] = set()
        self._last_heard = now() - max(0, time.time() - self.fleet.totals.last_active)

    async def run(self) -> None:
        async def connect() -> None:
            await self.rounds.send_all_again("the coordinator started")
            await self.broker.run(
                Session(ROOT, [self._topics.key, self._topics.status("+"), self._topics.errors("+")]), self
            )

        for job in (connect(), self.rounds.steer_forever(), self.ledger.save_forever()):
            self.tasks.spawn(job)
        await self.tasks.supervise()

    # The broker

    def on_connect(self) -> None:
        """It may have lost everything, and what it retained may be stale: say it all again, and call the roll."""
        self._epoch = os.urandom(8)
        self._announce()
        for device in self.fleet.devices.values():
            device.answered = False
            if device.assignment or device.enrolment.revoked:
                self.send_assignment(device)
        if self._roll_call:
            self._roll_call.cancel()
        # Devices try again more slowly the longer an outage lasts.
        patience = ROLL_CALL_SECONDS + min(MAX_RETRY_SECONDS, (now() - self._last_heard) / 3)
        patience += len(self.fleet.devices) / ANSWERS_PER_SECOND
        self._roll_call = asyncio.get_running_loop().call_later(patience, self._end_roll_call)

    def _end_roll_call(self) -> None:
        for device in self.fleet.devices.values():
            if self.broker.connected and not device.answered:
                self._went_offline(device)

    def _repeat_roll_call_for(self, device: Device) -> None:
        """Its status is an old retained one, or it never got the retained key: a cluster that has lost a node
        passes on live messages, but may hand out stale retained ones or none."""

        def repeat() -> None:
            if self._out_of_step:
                self._announce()
            self._out_of_step, self._repeat = set(), None

        self._out_of_step.add(device.id)
        pause = REPEAT_SECONDS + len(self.fleet.devices) / ANSWERS_PER_SECOND
        self._repeat = self._repeat or asyncio.get_running_loop().call_later(pause, repeat)

    def _announce(self) -> None:
        oldest = min(self.rounds.live, default=self.fleet.totals.last_round + 1)
        revoked = [fingerprint(der) for der, last_round in self._revocations.items() if last_round >= oldest]
        bulletin = Bulletin(self.settings.fleet, self._epoch, (self.settings.host,), tuple(revoked[-MAX_REVOKED:]))
        self.broker.publish(self._topics.key, self.signer.key_message(bulletin), retain=True)

    def send_assignment(self, device: Device) -> None:
        if device.enrolment.revoked:
            device.assignment = b""
            self.broker.publish(self._topics.status(device.id), b"", retain=True)
        self.broker.publish(self._topics.config(device.id), device.assignment, retain=True)

    def on_message(self, topic: str, payload: bytes) -> None:
        device, self._last_heard = self.fleet.devices.get(Topics.device_of(topic)), now()
        if device and payload and topic != self._topics.key and not device.enrolment.revoked:
            try:
                if topic.endswith("/status"):
                    self._on_status(device, decode(payload, Status))
                else:
                    self._on_error(device, decode(payload, ErrorReport))
            except Untrusted as error:
                log.debug("Ignored a message from %s: %s", device.id, error)

    # What devices say

    def _on_status(self, device: Device, status: Status) -> None:
        facts = device.facts
        if status.proof:
            self._consider_proof(device, status.proof)
        if not status.online and status.instance == facts.instance:
            self._went_offline(device)
        if not status.online:
            return
        if status.epoch != self._epoch:
            self._repeat_roll_call_for(device)
            return
        self._out_of_step.discard(device.id)
        if status.answers and device.assignment and (status.round < facts.target or not status.proof):
            self.send_assignment(device)
        was_cloned, is_new = (
            device.is_cloned(now()),
            (status.instance, status.addresses) != (facts.instance, facts.addresses),
        )
        if self.fleet.hear(device, status, now()):
            self.on_device_changed(device, f"{device.id} {'failed' if device.failure else 'is back or has changed'}")
        if device.is_cloned(now()) and not was_cloned:
            self._record(device, ErrorReport(0, facts.target, Kind.CLONED, detail=problem_of(device, now()) or ""))
        if is_new or facts.reachable is None:
            self.survey.check(device)
        for number in {facts.target, *(held.round for held in status.held)}:
            if live := self.rounds.find(number):
                delivered = live.delivered
                live.hear(device, status)
                if live.delivered < delivered:
                    self.rounds.unsettle(live, f"{device.id} lost the file")
                elif live.delivered > delivered:
                    self.survey.consider_probing()
                self.ledger.save_soon([live] if live.unsaved else [])
        if status.flows:
            self.learn(device.id, status.flows)
        self.ledger.save_soon()

    def _went_offline(self, device: Device) -> None:
        if device.facts.online:
            device.facts.online = False
            self.on_device_changed(device, f"{device.id} went offline")

    def on_device_changed(self, device: Device, why: str) -> None:
        self.fleet.touch(device)
        self.ledger.save_soon()
        self.rounds.unsettle(self.rounds.live.get(device.facts.target), why)

    def _consider_proof(self, device: Device, proof: Assignment) -> None:
        """A config with our own signature is the only way that a device can move our counters."""
        if proof.place.payload in device.assignment:
            return
        with suppress(Untrusted):
            theirs = open_assignment(self.signer.public_key, proof)
            totals, live = self.fleet.totals, self.rounds.live.get(device.facts.target)
            if theirs.config.round > totals.last_round:
                log.warning("%s holds round %d, which we had lost track of", device.id, theirs.config.round)
                totals.last_round = theirs.config.round
                self.ledger.save_soon()
            if not live or theirs.config.round < live.number:
                return
            if theirs.config != live.config and theirs.config.created_ms < live.config.created_ms:
                self.tasks.spawn(self._reissue(live))
            elif theirs.config == live.config and theirs.place.revision >= self._revision_of(live, device):
                live.record.revision = max(live.record.revision, theirs.place.revision)
                live.places.pop(device.id, None)
                self.rounds.unsettle(live, f"{device.id} had a later place")

    @staticmethod
    def _revision_of(live: Round, device: Device) -> int:
        return live.places[device.id].revision if device.id in live.places else 0

    async def _reissue(self, live: Round) -> None:
        try:
            await self.rounds.reissue(live)
        except TreecastError as error:
            log.error("%s", error)

    def _on_error(self, device: Device, report: ErrorReport) -> None:
        self._record(device, report)
        live, accused = self.rounds.live.get(device.facts.target), self.fleet.devices.get(report.sender or "")
        if not live or report.round != live.number or live.is_done(device) or report.kind not in BLAMING:
            return
        if accused and accused is not device and accused.id in live.members:
            accused.accusers[device.id] = Accusation(report.kind, live.number, now())
            is_overdue = now() - accused.heard_at > max(MIN_SILENCE_SECONDS, 2.5 * live.report_seconds)
            if is_overdue and accused.answered and not live.is_done(accused):
                accused.silent = True
            self.rounds.unsettle(live, f"{device.id} reported {report.kind} of {accused.id}")

    def _record(self, device: Device, report: ErrorReport) -> None:
        self.error_counts[report.kind] += 1
        details = report.chunk, report.sender, printable(report.detail), time.time(), report.sequence
        self.ledger.add_error(ErrorRecord(report.round, device.id, report.kind.value, *details))

    def learn(self, receiver: str, flows: Sequence[Flow]) -> None:
        if self.survey.hear(receiver, flows):
            return
        speaker = self.fleet.devices.get(flows[0].sender if receiver == ROOT else receiver)
        live = self.rounds.live.get(speaker.facts.target) if speaker else None

        def audience(sender: str, lan: bool) -> Set[str]:
            return live.audience(sender, lan, now()) if live else set()

        if self.fleet.learn(receiver, flows, audience):
            self.rounds.unsettle(live, RATES_MOVED)

    def doubt_snapshot(self, sha256: bytes) -> None:
        async def check() -> None:
            with suppress(OSError):
                if await asyncio.to_thread(file_sha256, self.snapshots.path(sha256)) == sha256:
                    return
            log.warning("%s is damaged, and is no longer used as a base", self.snapshots.path(sha256))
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
        rotated, revoked = signer.public_key != self.signer.public_key, len(revocations) > len(self._revocations)
        self.signer, self._revocations = signer, revocations
        self.root.trust.key, self.root.trust.revoked = signer.public_key, dict.fromkeys(map(fingerprint, revocations))
        for device in self.fleet.merge(enrolments):
            if device.enrolment.revoked:
                self.rounds.release(device, f"{device.id} was revoked")
                device.facts.target = 0
                self.send_assignment(device)
            elif live := self.rounds.live.get(device.facts.target):
                live.members[device.id] = device
                live.places.pop(device.id, None)
            self.on_device_changed(device, f"the enrolment of {device.id} changed")
        if rotated or revoked:
            self._announce()
            self.root.review()
        if rotated:
            await self.rounds.send_all_again("the key was rotated")
        return revoked
