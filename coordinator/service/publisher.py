"""Starts and cancels rounds."""

import asyncio
import logging
import os
import time
from collections import Counter
from hashlib import sha256

from msgspec import msgpack

from coordinator.control import Publish, Started
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.network import build_network
from coordinator.fleet.views import mbit
from coordinator.planning import planner
from coordinator.planning.forecast import bound_seconds, forecast
from coordinator.planning.model import Network, Plan, Topology
from coordinator.records import RoundRecord
from coordinator.rounds.retention import MAX_BASES
from coordinator.rounds.round import Round, make_job
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import FileProfile, NoRoom, Snapshot, Snapshots
from coordinator.service.housekeeping import Housekeeping
from coordinator.service.keyring import Keyring
from coordinator.service.steering import Steering
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.messages import RoundConfig, encode
from treecast_core.protocol.trust import Label
from treecast_core.relay.content.chunks import Digests
from treecast_core.system.daemon import now

log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self,
        fleet: Fleet,
        rounds: Rounds,
        snapshots: Snapshots,
        keyring: Keyring,
        steering: Steering,
        housekeeping: Housekeeping,
    ) -> None:
        self._fleet, self._rounds, self._snapshots, self._keyring = fleet, rounds, snapshots, keyring
        self._steering, self._housekeeping = steering, housekeeping

    async def publish(self, request: Publish, fd: int) -> Started:
        recipients = self._fleet.select(request)
        if request.at_least > len(recipients):
            raise UsageError(f"A quorum of {request.at_least} is more than the {len(recipients)} recipients. Lower it.")
        held = Counter(base for device in recipients for base in device.bases)
        bases = [base for base, _ in held.most_common() if base in self._snapshots][:MAX_BASES]
        if request.dry_run:
            profile = await asyncio.to_thread(self._snapshots.profile, fd, bases)
            _, plan, preview = await self._plan(recipients, profile, b"", request.topology)
            preview.trees = plan.trees
            return preview
        snapshot = await self._take_snapshot(fd, bases)
        async with self._steering.lock:
            await asyncio.to_thread(self._snapshots.keep, snapshot)
            return await self._start([device.id for device in recipients], snapshot, request.name, request.topology)

    async def _take_snapshot(self, fd: int, bases: list[bytes]) -> Snapshot:
        while True:
            try:
                return await asyncio.to_thread(self._snapshots.take, fd, bases)
            except NoRoom as error:
                async with self._steering.lock:
                    if not await self._housekeeping.prune_snapshots(room_for=os.fstat(fd).st_size):
                        raise TreecastError(f"{error} {self._housekeeping.advice_on_space()}") from None

    async def _plan(
        self, recipients: list[Device], profile: FileProfile, file_sha256: bytes, topology: Topology
    ) -> tuple[Network, Plan, Started]:
        network = build_network(self._fleet, recipients, self._fleet.record.last_round + 1, file_sha256, now())
        job = make_job(profile.size, profile.chunk_size, profile.options, topology)

        def plan_and_forecast() -> tuple[Network, Plan, Started]:
            plan = planner.plan(network, job)
            expected = forecast(network, job, plan)
            limit = expected.limit + (f" ({mbit(expected.limit_rate):.3g} Mbit/s)" if expected.limit_rate else "")
            started = Started(
                0, file_sha256.hex(), profile.size, len(recipients), plan.notes, expected.seconds, limit, []
            )
            return network, plan, started

        return await asyncio.to_thread(plan_and_forecast)

    async def _start(
        self, names: list[str], snapshot: Snapshot, file_name: str, topology: Topology, replaces: Round | None = None
    ) -> Started:
        profile, digests = snapshot.profile, snapshot.digests
        still_known = (self._fleet.devices.get(name) for name in names)
        recipients = [device for device in still_known if device and not device.enrolment.revoked]
        network, plan, started = await self._plan(recipients, profile, digests.file, topology)
        started.round = self._fleet.record.last_round + 1
        config = RoundConfig(
            self._keyring.trust.fleet,
            started.round,
            time.time_ns() // 1_000_000,
            file_name,
            profile.size,
            digests.file,
            profile.chunk_size,
            sha256(digests.chunks).digest(),
            sha256(msgpack.encode(plan.trees)).digest(),
        )
        options = [option for option in profile.options if option.coding.base != digests.file]
        signed = self._keyring.signer.sign(Label.CONFIG, encode(config))
        record = RoundRecord(signed, topology, options, plan, bound_seconds=bound_seconds(network, config.size))
        live = self._rounds.start(record, digests.chunks, recipients)
        if replaces:
            replaces.record.successor = live.number
        log.info("Round %d: %s, %d bytes, to %d devices", live.number, file_name, config.size, len(recipients))
        await self._steering.start(live, network, plan)
        await self._housekeeping.prune_snapshots()  # Quick rounds would otherwise pile them up between chores.
        await self._housekeeping.prune_history()
        return started

    async def reissue(self, live: Round) -> None:
        """Its number turned out to be used, by rounds that a restored backup did not know of."""
        async with self._steering.lock:
            if live.members and not live.record.cancelled:
                config, record = live.config, live.record
                profile = FileProfile(config.size, config.chunk_size, record.options)
                snapshot = Snapshot(profile, Digests(config.sha256, live.hashes), None)
                await self._start(list(live.members), snapshot, config.name, record.topology, replaces=live)

    async def cancel(self, number: int | None) -> int:
        async with self._steering.lock:
            number = self._fleet.record.last_round if number is None else number
            if number not in self._fleet.targets():
                raise TreecastError(f"Round {number} is not any device's target, so there is nothing to cancel.")
            live = self._rounds.load(number)
            live.cancel()
            await self._housekeeping.prune_snapshots()  # First, since a full disk cannot record the change.
            await self._steering.replan({live: "cancelled"})
            return number
