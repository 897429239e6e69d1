"""Starts, cancels and retires rounds."""

import asyncio
import logging
import math
import time
from collections import Counter
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import msgpack

from coordinator.control import Publish, Started
from coordinator.fleet.device import Device
from coordinator.fleet.picture import picture
from coordinator.fleet.views import mbit
from coordinator.planning import planner
from coordinator.planning.forecast import bound_seconds, forecast
from coordinator.planning.model import Network, Plan, Topology
from coordinator.records import Outcome, RoundRecord
from coordinator.rounds.round import Round, make_job
from coordinator.rounds.snapshots import Appraisal, Snapshot
from coordinator.rounds.steering import Steering
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.messages import RoundConfig, encode
from treecast_core.protocol.trust import Label
from treecast_core.relay.content.chunks import Digests
from treecast_core.system.daemon import now

if TYPE_CHECKING:
    from coordinator.service.service import Service

log = logging.getLogger(__name__)

MAX_BASES = 8
REMEMBERED_MODELS = 4
RETIRED_ROUNDS = 16


class Rounds:
    def __init__(self, service: "Service") -> None:
        self.live: dict[int, Round] = {}  # Each is some device's target.
        self.retired: dict[int, Round] = {}  # The last few, for those who still wait on them.
        self._service, self._fleet, self._ledger = service, service.fleet, service.ledger
        self.steering = Steering(service, self.live)
        for device in self._fleet.devices.values():
            if device.enrolment.revoked and device.facts.target:  # It was revoked while we were not running.
                device.facts.target = 0
                self._fleet.touch(device)
            if number := device.facts.target:
                if number not in self.live:
                    live = self.live[number] = Round(*self._ledger.registry.round(number))
                    live.is_saved = True
                self.live[number].members[device.id] = device

    def find(self, number: int) -> Round | None:
        return self.live.get(number) or self.retired.get(number)

    def _bases(self, recipients: list[Device]) -> list[bytes]:
        held = Counter(base for device in recipients for base in device.bases)
        return [base for base, _ in held.most_common() if base in self._service.snapshots.present][:MAX_BASES]

    def _first_plan(
        self, recipients: list[Device], appraisal: Appraisal, sha: bytes, topology: Topology
    ) -> tuple[Network, Plan, Started]:
        network = picture(self._fleet, recipients, self._fleet.totals.last_round + 1, sha, now())
        job = make_job(appraisal.size, appraisal.chunk_size, appraisal.options, topology)
        if 2 * sum(device.facts.up.checked_round is None for device in recipients) > len(recipients):
            job = replace(job, max_stripes=2)  # Finer cuts would fit guesses, and few flows give clearer probes.
        plan = planner.plan(network, job)
        expected = forecast(network, job, plan)
        limit = expected.limit + (f" ({mbit(expected.limit_rate):.3g} Mbit/s)" if expected.limit_rate else "")
        started = Started(0, sha.hex(), appraisal.size, len(recipients), plan.notes, expected.seconds, limit, [])
        return network, plan, started

    async def publish(self, request: Publish, fd: int) -> Started:
        recipients, snapshots = self._fleet.select(request), self._service.snapshots
        if request.at_least > len(recipients):
            raise UsageError(f"A quorum of {request.at_least} is more than the {len(recipients)} recipients. Lower it.")
        bases = self._bases(recipients)
        if request.dry_run:
            appraisal = await asyncio.to_thread(snapshots.appraise, fd, bases)
            _, plan, preview = self._first_plan(recipients, appraisal, b"", request.topology)
            preview.trees = plan.trees
            return preview
        snapshot = await asyncio.to_thread(snapshots.take, fd, bases)
        async with self.steering.lock:
            await self._ledger.on_disk(lambda: snapshots.keep(snapshot))
            started = await self._start([device.id for device in recipients], snapshot, request.name, request.topology)
            await self._retire()
        return started

    async def _start(self, names: list[str], snapshot: Snapshot, name: str, topology: Topology) -> Started:
        fleet, appraisal, sha = self._fleet, snapshot.appraisal, snapshot.digests.file
        recipients = [fleet.devices[name] for name in names if not fleet.devices[name].enrolment.revoked]
        network, plan, started = self._first_plan(recipients, appraisal, sha, topology)
        started.round = fleet.totals.last_round = fleet.totals.last_round + 1
        config = RoundConfig(
            self._service.settings.fleet,
            started.round,
            time.time_ns() // 1_000_000,
            name,
            appraisal.size,
            sha,
            appraisal.chunk_size,
            sha256(snapshot.digests.chunks).digest(),
            sha256(msgpack.encode(plan.trees)).digest(),
        )
        options = [option for option in appraisal.options if option.coding.base != sha]
        signed = self._service.signer.sign(Label.CONFIG, encode(config))
        record = RoundRecord(signed, topology, options, plan, bound_seconds=bound_seconds(network, config.size))
        live = self.live[config.round] = Round(
            record, snapshot.digests.chunks, {each.id: Outcome() for each in recipients}
        )
        live.unsaved = set(live.outcomes)
        for device in recipients:
            self._move(device, live)
        log.info("Round %d: %s, %d bytes, to %d devices", live.number, name, config.size, len(recipients))
        self._service.survey.stand_back()
        await self.steering.send(live, network, plan, "start")
        return started

    def _move(self, device: Device, live: Round) -> None:
        facts = device.facts
        if before := self.live.get(facts.target):
            facts.missed += not before.record.cancelled and before.outcomes[device.id].finished is None
            self.release(device, "relays moved on to a newer round")
        device.report_due = math.inf
        facts.target, device.failure, live.members[device.id] = live.number, "", device
        facts.published = list(dict.fromkeys([live.config.sha256, *device.bases, *facts.published]))[:REMEMBERED_MODELS]
        self._fleet.touch(device)

    def release(self, device: Device, why: str) -> None:
        """The device takes no more part in its present target."""
        if (live := self.live.get(device.facts.target)) and live.members.pop(device.id, None):
            live.places.pop(device.id, None)
            self.steering.unsettle(live, why)

    async def _retire(self) -> None:
        for number in [number for number, live in self.live.items() if not live.members]:
            retired = self.retired[number] = self.live.pop(number)
            retired.share, retired.audiences = None, {}
        while len(self.retired) > max(1, min(RETIRED_ROUNDS, 20_000 // len(self._fleet.devices))):
            del self.retired[min(self.retired)]
        self._service.root.review()
        bases = {option.coding.base for live in self.live.values() for option in live.record.options if live.is_active}
        behind = [device for live in self.live.values() for device in live.members.values() if not live.is_done(device)]
        wanted = bases | {live.config.sha256 for live in self.live.values()}
        wanted |= {device.facts.held[0].sha256 for device in behind if device.facts.held}
        numbers = set(self.live)

        def tidy() -> None:
            self._service.snapshots.prune(wanted)
            self._ledger.registry.forget_old_rounds(numbers)

        await self._ledger.on_disk(tidy)

    async def reissue(self, live: Round) -> None:
        """Its number turned out to be used, by rounds that a restored backup did not know of."""
        async with self.steering.lock:
            if live.members and not live.record.cancelled:
                config, record = live.config, live.record
                appraisal = Appraisal(config.size, config.chunk_size, record.options)
                snapshot = Snapshot(appraisal, Digests(config.sha256, live.hashes), None)
                record.successor, live.is_saved = self._fleet.totals.last_round + 1, False
                self._ledger.save_soon([live])
                await self._start(list(live.members), snapshot, config.name, record.topology)
                await self._retire()

    async def cancel(self, number: int | None) -> int:
        async with self.steering.lock:
            number = self._fleet.totals.last_round if number is None else number
            if not (live := self.live.get(number)):
                raise TreecastError(f"Round {number} is not any device's target, so there is nothing to cancel.")
            live.record.cancelled = True
            await self.steering.revise(live, "cancelled", force=True)
            self._service.root.review()
            return number
