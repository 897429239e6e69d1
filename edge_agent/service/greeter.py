"""Dials the root from our listening port, which shows it our public address and whether our router keeps ports."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from edge_agent.service.location import Location
from treecast_core.protocol.messages import Addresses, Peer
from treecast_core.protocol.names import ROOT
from treecast_core.relay.links import LinkPool
from treecast_core.relay.wire.frames import Hello
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import wait_for
from treecast_core.system.sockets import ip_version

SPREAD_SECONDS = 30  # A whole fleet reconnects when the broker restarts.
CONFIRM_SECONDS = 20  # By then a link whose Hello goes unacknowledged has been closed.
MAX_RETRY_SECONDS = 900


class Greeter:
    def __init__(self, links: LinkPool, port: int, root: Callable[[], Addresses]) -> None:
        self._links, self._port, self._root = links, port, root
        self._location = self._greeted_from = Location()
        self._own_links: dict[int, Link] = {}  # By version of IP.
        self._is_due = False
        self._woken = asyncio.Event()

    def on_connect(self, location: Location) -> None:
        """Even where nothing has changed here, the router may have a new address."""
        self._location, self._is_due = location, True

    def on_root_heard(self) -> None:
        if self._is_due:
            self._is_due = False
            self._woken.set()

    async def run(self) -> None:
        pause: float | None = None
        while True:
            await wait_for(self._woken, pause)
            # From a new location we greet at once. Otherwise we wait a random time, which starts again if we are woken.
            if self._location == self._greeted_from and await wait_for(self._woken, random.uniform(0, SPREAD_SECONDS)):
                self._woken.set()
                continue
            location = self._location
            versions = (4,) if location.is_proxied else tuple({ip_version(host) for host, _ in location.addresses})
            if any(await asyncio.gather(*(self._greet(version, versions) for version in versions))):
                self._greeted_from, pause = location, None
            else:
                self._is_due, pause = True, min(MAX_RETRY_SECONDS, 2 * (pause or 1))

    async def _greet(self, version: int, versions: tuple[int, ...]) -> bool:
        """Only one link can lead from our port to the root's. If it still works, our public address is as it was."""
        if (link := self._own_links.get(version)) and not link.closed:
            link.send(Hello(self._port, versions))
            await asyncio.sleep(CONFIRM_SECONDS)
            if not link.closed:
                return True
        with suppress(OSError):
            link = self._own_links[version] = await self._links.connect(Peer(ROOT, self._root(), punch=True), version)
            link.send(Hello(self._port, versions))
            return True
        with suppress(OSError):  # Not every kernel lets a listening port dial, and the root must still see our address.
            await self._links.connect(Peer(ROOT, self._root()), version)
        return False
