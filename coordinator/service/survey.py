"""Finds out which devices can be dialled, and how much the root can send. Both happen between rounds."""

import asyncio
import math
from typing import TYPE_CHECKING

from coordinator.service.device import Device
from treecast_core.relay.link import Link, Network
from treecast_core.relay.upload import PROBE_SECONDS
from treecast_core.system.daemon import Tasks, now, wait_for

if TYPE_CHECKING:
    from coordinator.service.service import Service

DIAL_SECONDS = 5
PARALLEL_DIALS = 128
MIN_RECHECK_SECONDS = 2
HIDDEN_RECHECK_SECONDS = 600
QUIET_SECONDS = 0.5
PROBED_DEVICES = 32


class Survey:
    def __init__(self, service: "Service", network: Network, tasks: Tasks) -> None:
        self.probed: set[str] = set()  # Who is reporting on the root's probe.
        self._service, self._network, self._tasks = service, network, tasks
        self._queue: asyncio.Queue[Device] = asyncio.Queue()
        self._pending: dict[str, float] = {}
        self._checked_at: dict[str, float] = {}
        self._linked = asyncio.Event()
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
                    link = await self._network.dial(self._service.root, device.id, addresses)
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
            self._linked.set()

    def stand_back(self) -> None:
        """A round is starting, and will measure the root better."""
        self.probed = set()
        self._service.root.upload.end_probe()

    async def _probe_forever(self) -> None:
        """A few children cannot show that an uplink is ample, so it is tried again each time the fleet doubles."""
        service = self._service
        while True:
            await wait_for(self._linked, None)
            while await wait_for(self._linked, QUIET_SECONDS):
                pass
            totals = service.fleet.totals
            if totals.surveyed_devices * 2 > PROBED_DEVICES or any(
                live.is_active for live in service.rounds.live.values()
            ):
                continue
            willing = [
                device.id for device in service.fleet.enrolled() if device.online and not device.enrolment.metered
            ]
            linked = [name for name in willing if service.root.link_to(name)][:PROBED_DEVICES]
            if len(linked) >= max(2, 2 * totals.surveyed_devices):
                self.probed = set(linked)
                service.root.probe(linked)
                await asyncio.sleep(4 * PROBE_SECONDS)
                totals.surveyed_devices, self.probed = len(self.probed) or totals.surveyed_devices, set()
