"""Finds out which devices can be dialled, and from which public address each one comes."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from coordinator.fleet.device import Device
from coordinator.service.presence import OnDeviceChanged
from treecast_core.protocol.messages import Address, Addresses, Peer
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now

DIAL_SECONDS = 5
PARALLEL_DIALS = 128
MIN_RECHECK_SECONDS = 2
HIDDEN_RECHECK_SECONDS = 600


class Reachability:
    def __init__(self, connect: Callable[[Peer], Awaitable[Link]], on_changed: OnDeviceChanged) -> None:
        self._connect, self._on_changed = connect, on_changed
        self._queue: asyncio.Queue[Device] = asyncio.Queue()
        self._pending: dict[str, float] = {}
        self._checked_at: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(PARALLEL_DIALS):
                tasks.create_task(self._check_forever())

    def check(self, device: Device) -> None:
        """Addresses are a device's claim, so it can make us dial only so often."""
        if device.id not in self._pending and not device.upgrade_advice:
            wait = max(0, self._checked_at.get(device.id, -math.inf) + MIN_RECHECK_SECONDS - now())
            self._pending[device.id] = now() + wait
            asyncio.get_running_loop().call_later(wait, self._queue.put_nowait, device)

    def check_if_stale(self, device: Device) -> None:
        is_stale = now() - self._checked_at.get(device.id, -math.inf) > HIDDEN_RECHECK_SECONDS
        if is_stale and device.online and not device.facts.reachable and not device.enrolment.metered:
            self.check(device)

    def has_fresh_checks(self, within: float) -> bool:
        return any(now() - began < within for began in self._pending.values())

    async def _check_forever(self) -> None:
        while True:
            device = await self._queue.get()
            facts, addresses = device.facts, device.facts.addresses
            reached_at = await self._dial(device.id, addresses)
            self._checked_at[device.id] = now()
            del self._pending[device.id]
            if facts.addresses != addresses:
                self.check(device)
            elif device.note_dial(reached_at):
                self._on_changed(device, f"the way to {device.id} changed")

    async def _dial(self, name: str, addresses: Addresses) -> Address | None:
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                link = await self._connect(Peer(name, addresses))
        except OSError:
            return None
        return None if link.closed else link.remote

    def on_link(self, device: Device, link: Link) -> None:
        had_one = bool(device.facts.public_host)
        if device.note_link(link.round_trip, None if link.dialled else link.remote[0]):
            self._on_changed(device, f"{device.id} has a new public address")
            if device.facts.reachable and had_one:  # The address at which we dialled it may be another's now.
                self.check(device)
