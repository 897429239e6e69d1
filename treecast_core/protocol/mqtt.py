"""The broker, as both ends see it: a connection that is made again whenever it ends."""

import asyncio
import functools
import itertools
import logging
import random
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from treecast_core.protocol.mqtt_connection import HANDSHAKE_SECONDS, Connection, Listener, Session
from treecast_core.protocol.mqtt_queue import Publish
from treecast_core.protocol.mqtt_reasons import explain_error
from treecast_core.system import routes, sockets
from treecast_core.system.daemon import now
from treecast_core.system.settings import BrokerSettings
from treecast_core.system.tls import shake_hands

__all__ = ["MAX_RETRY_SECONDS", "Broker", "Listener", "MqttBroker", "Session"]

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 30
CONNECT_SECONDS = 5
SETTLED_SECONDS = 3  # Clones throw each other out sooner than this, and so keep backing off.


class Broker(Protocol):
    problem: str
    local_host: str

    @property
    def connected(self) -> bool: ...

    @property
    def backlog(self) -> int:
        """How many publishes are still queued."""

    def publish(self, topic: str, payload: bytes, *, retain: bool, qos: int = 1) -> None: ...

    async def run(self, session: Session, listener: Listener) -> None: ...


class MqttBroker:
    """Keeps one connection up. Nothing is queued across connections: listeners say it all again in `on_connect`."""

    def __init__(
        self,
        fleet: str,
        settings: BrokerSettings,
        hosts: Callable[[], Sequence[str]],
        tls: ssl.SSLContext,
        connect: sockets.Connect = sockets.connect_for_control,
    ) -> None:
        self._connect = connect
        self._fleet, self._settings, self._hosts, self._tls = fleet, settings, hosts, tls
        self._connection: Connection | None = None
        self._last_route: routes.Route | None = None
        self.problem = "not connected to the broker yet"
        self.local_host = ""

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.is_up

    @property
    def backlog(self) -> int:
        return self._connection.backlog if self._connection else 0

    def publish(self, topic: str, payload: bytes, *, retain: bool, qos: int = 1) -> None:
        if self._connection and self.connected:
            self._connection.publish(Publish(topic, payload, qos, retain))

    async def run(self, session: Session, listener: Listener) -> None:
        down_since, network = now(), None
        # A random first host spreads a fleet over the nodes of a cluster.
        for attempt in itertools.count(random.randrange(1000) if self._settings.host else 0):
            hosts, began = self._hosts(), now()
            accepted = await self._connect_once(hosts[attempt % len(hosts)], session, listener)
            if accepted and now() - began > SETTLED_SECONDS:
                down_since = now()
            network = network or self._network()
            retry_at = now() + random.uniform(0.5, 1) * min(MAX_RETRY_SECONDS, 0.1 + (now() - down_since) / 4)
            while now() < retry_at:
                await asyncio.sleep(min(routes.WATCH_SECONDS, retry_at - now()))
                if (present := self._network()) != network:  # Failures on the old network say nothing of this one.
                    down_since, network = now(), present
                    break

    def _network(self) -> tuple[frozenset[str], str | None]:
        return _local_hosts(int(now())), self._last_route.source() if self._last_route else None

    async def _connect_once(self, host: str, session: Session, listener: Listener) -> bool:
        """Runs one connection to its end, and leaves the cause in `problem`. Returns whether it was accepted."""
        address = host, self._settings.port
        try:
            sock, self._last_route = await self.dial(host)
            with sock:
                self.local_host = sock.getsockname()[0]
                self._connection = Connection(sock, self._fleet, self._settings, session, listener, self._report)
                why = await self._connection.run(host, self._last_route)
        except OSError as error:
            why = explain_error(error)
        finally:
            accepted, self._connection = bool(self._connection and self._connection.accepted), None
        self._report(f"{'lost' if accepted else 'cannot connect to'} the broker at {sockets.show(address)}: {why}")
        return accepted

    async def dial(self, host: str) -> tuple[ssl.SSLSocket, routes.Route]:
        with await self._connect((host, self._settings.port), CONNECT_SECONDS) as plain:
            remote = plain.getpeername()  # Later it would fail if the broker had refused us, and hide the reason.
            async with sockets.answer_within(HANDSHAKE_SECONDS):
                with plain.dup() as same:  # TLS takes `plain` over. A route that is lost must end the long wait.
                    route = routes.Route(same, remote)
                    route.watch(lambda _fault: _stop_reading(same))
                    try:
                        sock = await shake_hands(self._tls, plain, server_hostname=host)
                    finally:
                        route.unwatch()
        return sock, routes.Route(sock, remote)

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.warning("%s", problem[0].upper() + problem[1:])
        self.problem = problem


def _stop_reading(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RD)


@functools.lru_cache(maxsize=1)
def _local_hosts(_second: int) -> frozenset[str]:
    """They are listed once a second at most, however many connections a process has."""
    return frozenset(routes.local_hosts())
