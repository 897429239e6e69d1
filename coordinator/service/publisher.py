"""Starts and cancels rounds, and removes channels."""

import asyncio
import logging
import os
import time
from collections import Counter
from hashlib import sha256

from msgspec import msgpack

from coordinator.control import Cancelled, Publish, Started
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.network import build_network
from coordinator.fleet.views import mbit
from coordinator.planning import planner
from coordinator.planning.forecast import bound_seconds, forecast
from coordinator.planning.model import Network, Plan
from coordinator.records import RoundRecord, Standing
from coordinator.rounds.retention import MAX_BASES
from coordinator.rounds.round import Round, make_job
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import FileProfile, NoRoom, Snapshot, Snapshots
from coordinator.service.housekeeping import Housekeeping
from coordinator.service.keyring import Keyring
from coordinator.service.steering import Steering
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.messages import RoundConfig, encode
from treecast_core.protocol.names import DEFAULT_CHANNEL
from treecast_core.protocol.trust import Label
from treecast_core.relay.content.chunks import Digests
from treecast_core.relay.content.manifest import Manifest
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
        held = Counter(base for device in recipients for base in device.channels.bases(request.channel))
        bases = [base for base, _ in held.most_common() if base in self._snapshots][:MAX_BASES]
        manifest = await asyncio.to_thread(Manifest, request.manifest) if request.manifest else None
        if request.dry_run:
            profile = await asyncio.to_thread(self._snapshots.profile, fd, manifest, bases)
            _, plan, preview = await self._plan(request, recipients, profile, b"")
            preview.trees = plan.trees
            return preview
        snapshot = await self._take_snapshot(fd, manifest, bases)
        async with self._steering.lock:
            await asyncio.to_thread(self._snapshots.keep, snapshot)
            if request.standing:  # It is also for those that have come while the model was copied.
                recipients = [device for device in self._fleet.enrolled() if device.matches(request.selection)]
            self._fleet.set_expiry(request.channel, time.time() + request.expires if request.expires else None)
            started = await self._start(
                request, [device.id for device in recipients], snapshot, manifest.sha256 if manifest else None
            )
        started.notes = [*self._notes_on_standing(request, recipients), *started.notes]
        return started

    def _notes_on_standing(self, request: Publish, recipients: list[Device]) -> list[str]:
        if request.standing:
            return [] if recipients else ["no device matches yet. Those that come to match will get it."]
        return [
            f"devices that come later still get round {each.round}, the standing one. --standing would replace it."
            for each in self._fleet.record.standing
            if each.channel == request.channel and request.selection.covers(each.selection) and not request.sample
        ]

    async def _take_snapshot(self, fd: int, manifest: Manifest | None, bases: list[bytes]) -> Snapshot:
        while True:
            try:
                return await asyncio.to_thread(self._snapshots.take, fd, manifest, bases)
            except NoRoom as error:
                if not await self.make_room(manifest.size if manifest else os.fstat(fd).st_size):
                    raise TreecastError(f"{error} {self._housekeeping.advice_on_space()}") from None

    async def make_room(self, size: int) -> bool:
        """Returns whether a snapshot gave way."""
        async with self._steering.lock:
            return await self._housekeeping.prune_snapshots(room_for=size)

    async def _plan(
        self, request: Publish, recipients: list[Device], profile: FileProfile, file_sha256: bytes
    ) -> tuple[Network, Plan, Started]:
        number = self._fleet.record.last_round + 1
        network = build_network(self._fleet, recipients, request.channel, number, file_sha256, now())
        job = make_job(profile.size, profile.chunk_size, profile.options, request.topology)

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
        self,
        request: Publish,
        names: list[str],
        snapshot: Snapshot,
        manifest_sha256: bytes | None,
        replaces: Round | None = None,
    ) -> Started:
        profile, digests = snapshot.profile, snapshot.digests
        still_known = (self._fleet.devices.get(name) for name in names)
        recipients = [device for device in still_known if device and not device.enrolment.revoked]
        network, plan, started = await self._plan(request, recipients, profile, digests.file)
        started.round = self._fleet.record.last_round + 1
        config = RoundConfig(
            self._keyring.trust.fleet,
            started.round,
            time.time_ns() // 1_000_000,
            request.name,
            profile.size,
            digests.file,
            profile.chunk_size,
            sha256(digests.chunks).digest(),
            sha256(msgpack.encode(plan.trees)).digest(),
            request.channel,
            request.metadata,
            manifest_sha256,
        )
        options = [option for option in profile.options if option.coding.base != digests.file]
        signed = self._keyring.signer.sign(Label.CONFIG, encode(config))
        record = RoundRecord(signed, request.topology, options, plan, bound_seconds=bound_seconds(network, config.size))
        live = self._rounds.start(record, digests.chunks, recipients)
        if replaces:
            replaces.record.successor = live.number
            self._fleet.renumber_standing(replaces.number, live.number)
        if request.standing:
            self._fleet.add_standing(Standing(live.channel, live.number, config.sha256, request.selection, live.number))
        log.info(
            "Round %d: %s, %d bytes, to %d devices in %s",
            live.number,
            config.name,
            config.size,
            len(recipients),
            live.channel,
        )
        await self._steering.start(live, network, plan)
        await self._housekeeping.prune_snapshots()  # Quick rounds would otherwise pile them up between chores.
        await self._housekeeping.prune_history()
        return started

    async def reissue(self, live: Round) -> None:
        """Its number turned out to be used, by rounds that a restored backup did not know of."""
        async with self._steering.lock:
            if names := [name for name, device in live.members.items() if not live.is_called_off(device)]:
                config, record = live.config, live.record
                profile = FileProfile(config.size, config.chunk_size, record.options)
                snapshot = Snapshot(profile, Digests(config.sha256, live.hashes), None)
                request = Publish(config.name, topology=record.topology, channel=live.channel, metadata=config.metadata)
                await self._start(request, names, snapshot, config.manifest_sha256, replaces=live)

    async def cancel(self, number: int | None, channel: str | None) -> Cancelled:
        async with self._steering.lock:
            if number is None:
                usual = self._fleet.latest_rounds().get(DEFAULT_CHANNEL, self._fleet.record.last_round)
                number = usual if channel is None else self._fleet.latest_round_of(channel)
            if number not in self._fleet.targets():
                raise TreecastError(f"Round {number} is not any device's target, so there is nothing to cancel.")
            live = self._rounds.load(number)
            live.check_channel(channel)
            live.cancel()
            was_standing = any(each.round == number for each in self._fleet.record.standing)
            self._fleet.end_standing(lambda each: each.round == number)
            await self._carry_out({live: "cancelled"})
            return Cancelled(number, live.channel, was_standing)

    async def remove_channel(self, channel: str) -> int:
        """Returns how many devices had it."""
        async with self._steering.lock:
            self._fleet.latest_round_of(channel)  # Refuses one that is not there.
            return await self._remove(channel)

    async def remove_expired_channels(self) -> None:
        async with self._steering.lock:
            for channel in [name for name, at in self._fleet.record.expiries.items() if at <= time.time()]:
                await self._remove(channel)

    async def _remove(self, channel: str) -> int:
        ending = self._rounds.remove_channel(channel)
        self._fleet.end_standing(lambda each: each.channel == channel)
        self._fleet.set_expiry(channel, None)
        log.info("The channel %s was removed", channel)
        count = sum(len(live.members) for live in ending)
        await self._carry_out(dict.fromkeys(ending, "the channel was removed"))
        return count

    async def _carry_out(self, causes: dict[Round, str]) -> None:
        await self._housekeeping.prune_snapshots()  # First, since a full disk cannot record the change.
        await self._steering.replan(causes)
