"""Finds out which devices can be dialled, and how much the root can send."""

import asyncio
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from coordinator.fleet.device import Device
from coordinator.fleet.links import GROWTH
from coordinator.planning.rates import Total
from coordinator.rounds.round import Round
from treecast_core.protocol.messages import Flow
from treecast_core.protocol.names import ROOT
from treecast_core.relay.sending.outlet import PROBE_SECONDS
from treecast_core.relay.wire.link import Link, Transport
from treecast_core.relay.wire.meter import MAX_PROBE_SECONDS
from treecast_core.system.daemon import Tasks, now, wait_for

if TYPE_CHECKING:
    from coordinator.service.service import Service

DIAL_SECONDS = 5
PARALLEL_DIALS = 128
MIN_RECHECK_SECONDS = 2
HIDDEN_RECHECK_SECONDS = 600
QUIET_SECONDS = 0.5
PROBE_STEPS = (2, 8, 32)
SLOWEST_LIKELY_DOWNLINK = 200_000


class Survey:
    def __init__(self, service: "Service", transport: Transport, tasks: Tasks) -> None:
        self._rates: dict[str, int] | None = None  # What each device saw of the probe that is under way.
        self._service, self._transport, self._tasks = service, transport, tasks
        self._queue: asyncio.Queue[Device] = asyncio.Queue()
        self._pending: dict[str, float] = {}
        self._checked_at: dict[str, float] = {}
        self._has_looked = False
        self._stirred, self._answered = asyncio.Event(), asyncio.Event()
        for _ in range(PARALLEL_DIALS):
            tasks.spawn(self._check_forever())
        tasks.spawn(self._probe_forever())

    def check(self, device: Device) -> None:
        """Addresses are a device's claim, so it can make us dial only so often."""
        if device.id not in self._pending:
            wait = max(0, self._checked_at.get(device.id, -math.inf) + MIN_RECHECK_SECONDS - now())
            self._pending[device.id] = now() + wait
            asyncio.get_running_loop().call_later(wait, self._queue.put_nowait, device)

    def check_if_stale(self, device: Device) -> None:
        is_stale = now() - self._checked_at.get(device.id, -math.inf) > HIDDEN_RECHECK_SECONDS
        if is_stale and not device.facts.reachable and not device.enrolment.metered:
            self.check(device)

    def has_fresh_checks(self, within: float) -> bool:
        return any(now() - began < within for began in self._pending.values())

    async def _check_forever(self) -> None:
        while True:
            device = await self._queue.get()
            facts, addresses = device.facts, device.facts.addresses
            before = facts.reachable, facts.reached_at
            try:
                async with asyncio.timeout(DIAL_SECONDS):
                    link = await self._transport.dial(self._service.root, device.id, addresses)
                found = not link.closed, link.remote
            except OSError:
                found = False, ("", 0)
            self._checked_at[device.id] = now()
            del self._pending[device.id]
            if facts.addresses != addresses:
                self.check(device)
                continue
            facts.reachable, facts.reached_at = found[0], found[1] if found[0] else None
            if before != (facts.reachable, facts.reached_at):
                self._service.on_device_changed(device, f"the way to {device.id} changed")

    def on_link(self, link: Link) -> None:
        device = self._service.fleet.devices.get(link.peer)
        if device and device.certificate == link.certificate:
            facts = device.facts
            facts.round_trip = min(link.round_trip, 2 * facts.round_trip or math.inf)
            if not link.dialled and facts.public_host != link.remote[0]:
                facts.public_host = link.remote[0]
                self._service.on_device_changed(device, f"{device.id} has a new public address")
            self.consider_probing()

    def consider_probing(self) -> None:
        self._stirred.set()

    def look_for_more(self, live: Round) -> None:
        """A round came before the root's probe, and is slower than even its first few children showed the root to be.
        Then there is room for padding, and the root's own count shows whether a star would do better."""
        totals, plan = self._service.fleet.totals, live.record.plan
        has_room = (totals.root_up.rate or 0) > GROWTH * plan.unit * len(plan.trees)
        if has_room and not totals.surveyed_devices and not self._has_looked:
            self._has_looked = True
            self._service.root.probe(self._willing(live.members.values())[: PROBE_STEPS[-1]])

    def _willing(self, devices: Iterable[Device]) -> list[str]:
        """Not those in a site, whose WAN link the others need."""
        free = (each for each in devices if each.online and not each.enrolment.metered and not each.site)
        return [device.id for device in free if self._service.root.link_to(device.id)]

    def stand_back(self) -> None:
        """A round is starting, and needs the uplink."""
        self._rates = None
        self._service.root.upload.end_probe()

    def hear(self, receiver: str, flows: Sequence[Flow]) -> bool:
        """Returns whether these flows were an answer to our probe."""
        if self._rates is None or receiver not in self._rates:
            return False
        self._rates.update((receiver, flow.rate) for flow in flows if flow.sender == ROOT and flow.probe)
        if all(self._rates.values()):
            self._answered.set()
        return True

    async def _probe_forever(self) -> None:
        """The root's probe is tried again each time the fleet doubles, until it has had enough devices to fill it."""
        service, totals = self._service, self._service.fleet.totals
        while totals.surveyed_devices * 2 <= PROBE_STEPS[-1]:
            await wait_for(self._stirred, None)
            while await wait_for(self._stirred, QUIET_SECONDS):
                pass
            linked = self._willing(service.fleet.enrolled())
            is_busy = any(live.is_active for live in service.rounds.live.values())
            if not is_busy and len(linked) >= max(PROBE_STEPS[0] + 1, 2 * totals.surveyed_devices):
                await self._probe_in_steps(linked)

    async def _probe_in_steps(self, devices: list[str]) -> None:
        """Tries more devices while they together get more."""
        totals, before = self._service.fleet.totals, list[int]()
        for count in sorted({min(step, len(devices)) for step in PROBE_STEPS}):
            if (rates := await self._probe(devices[:count])) is None:
                return
            if sum(rates) < GROWTH * sum(before) or not rates:
                break
            size, intake = int(sum(rates) * PROBE_SECONDS), statistics.median_high(rates)
            self._service.rates.note_root(Total(sum(rates), size, True, True, intake, len(rates)))
            if max(before := rates) < SLOWEST_LIKELY_DOWNLINK:
                break
        totals.surveyed_devices = len(devices)
        self._service.ledger.save_soon()

    async def _probe(self, devices: list[str]) -> list[int] | None:
        """What each saw, or None if a round got in the way."""
        self._rates = dict.fromkeys(devices, 0)
        self._answered.clear()
        self._service.root.probe(devices)
        await wait_for(self._answered, MAX_PROBE_SECONDS)
        rates, self._rates = self._rates, None
        return None if rates is None else [rate for rate in rates.values() if rate]
