"""The broker connection: paho driven by the asyncio loop.

paho's own thread uses select(), which fails once a process has 1024 open files, and it reconnects in lockstep.
"""

import asyncio
import itertools
import logging
import random
import socket
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from treecast_core.errors import reason
from treecast_core.protocol.messages import MAX_MESSAGE_BYTES
from treecast_core.system.settings import BrokerSettings

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 60  # Costs under 1 MB a day.
MAX_RETRY_SECONDS = 30
HANDSHAKE_SECONDS = 10
MAX_WINDOW = 2000
HUNG_UP = "it closed the connection; it may have restarted or refused our certificate"
NO_KEY = "the broker sends no key: its ACL denies it (see docs/own-broker.md), or the coordinator is away"
SETTLED_SECONDS = 3  # Clones throw each other out sooner than this, and so keep backing off.


class Listener(Protocol):
    def on_connect(self) -> None: ...

    def on_message(self, topic: str, payload: bytes) -> None: ...


@dataclass(frozen=True)
class Session:
    client_id: str
    subscriptions: Sequence[str]  # The first is the key topic, which is never empty for long.
    will: tuple[str, bytes] | None = None


class Broker(Protocol):
    connected: bool
    problem: str
    local_host: str

    def publish(self, topic: str, payload: bytes, *, retain: bool, qos: int = 1) -> None: ...

    async def run(self, session: Session, listener: Listener) -> None: ...


class _Window:
    """MQTT 5 lets a broker limit unacknowledged messages and hang up on more. paho does not keep to that limit."""

    def __init__(self, client: Client, size: int) -> None:
        self._client, self._size = client, size
        self._waiting: deque[tuple[str, bytes, int, bool]] = deque()
        self._unacknowledged: set[int] = set()

    def publish(self, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        self._waiting.append((topic, payload, qos, retain))
        self._send()

    def acknowledge(self, number: int) -> None:
        self._unacknowledged.discard(number)
        self._send()

    def _send(self) -> None:
        while self._waiting and len(self._unacknowledged) < self._size:
            self._unacknowledged.add(self._client.publish(*self._waiting.popleft()).mid)


class MqttBroker:
    """Keeps one connection up. Nothing is queued across connections: listeners say it all again in `on_connect`."""

    def __init__(self, settings: BrokerSettings, hosts: Callable[[], Sequence[str]], tls: ssl.SSLContext) -> None:
        self._settings, self._hosts, self._tls = settings, hosts, tls
        self._window: _Window | None = None
        self.connected = self._accepted = False
        self.problem = "not connected to the broker yet"
        self.local_host = ""

    def publish(self, topic: str, payload: bytes, *, retain: bool, qos: int = 1) -> None:
        if self._window and self.connected:
            self._window.publish(topic, payload, qos, retain)

    async def run(self, session: Session, listener: Listener) -> None:
        clock = asyncio.get_running_loop().time
        down_since = clock()
        # A random first host spreads a fleet over the nodes of a cluster.
        for attempt in itertools.count(random.randrange(1000) if self._settings.host else 0):
            hosts, began = self._hosts(), clock()
            await self.connect_once(hosts[attempt % len(hosts)], session, listener)
            if self._accepted and clock() - began > SETTLED_SECONDS:
                down_since = clock()
            await asyncio.sleep(random.uniform(0.5, 1) * min(MAX_RETRY_SECONDS, 0.1 + (clock() - down_since) / 4))

    async def connect_once(self, host: str, session: Session, listener: Listener) -> None:
        """Runs one connection to its end, and leaves the cause in `problem`."""
        where = f"the broker at {host}:{self._settings.port}"
        client = self._new_client(session)
        self._accepted = False
        try:
            await asyncio.to_thread(client.connect, host, self._settings.port, KEEP_ALIVE_SECONDS)
            raise ConnectionError(await self._converse(client, session, listener))
        except (OSError, ValueError) as error:
            self._complain(f"{'lost' if self._accepted else 'cannot connect to'} {where}: {reason(error)}")

    def _new_client(self, session: Session) -> Client:
        version = MQTTProtocolVersion.MQTTv5 if self._settings.protocol == "5" else MQTTProtocolVersion.MQTTv311
        client = Client(CallbackAPIVersion.VERSION2, session.client_id, protocol=version, reconnect_on_failure=False)
        client.tls_set_context(self._tls)
        client.max_inflight_messages_set(0)  # The window does that.
        if self._settings.username:
            client.username_pw_set(self._settings.username, self._settings.password or None)
        if session.will:
            client.will_set(*session.will, qos=1, retain=True)
        return client

    async def _converse(self, client: Client, session: Session, listener: Listener) -> str:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[str] = loop.create_future()
        if not isinstance(sock := client.socket(), ssl.SSLSocket):  # Our first packet could not be sent.
            return HUNG_UP
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_host, fd = sock.getsockname()[0], sock.fileno()

        has_key = False

        def end(why: str) -> None:
            if not ended.done():
                self.connected = False
                loop.remove_reader(fd)
                loop.remove_writer(fd)
                ended.set_result(why)

        def read() -> None:
            try:
                client.loop_read()
                while not ended.done() and sock.pending():
                    client.loop_read()
            except Exception as error:  # paho lets all sorts of errors out of a malformed packet.
                end(f"it sent a malformed packet ({reason(error)})")
            if client._in_packet["remaining_length"] > 2 * MAX_MESSAGE_BYTES:  # paho has no limit of its own.
                end("it sent an oversized packet")

        def on_connect(_client: Client, _data: object, _flags: object, code: ReasonCode, extra: object) -> None:
            if code.is_failure:
                end(f"it refused us ({code}); check the credentials")
            else:
                self._window = _Window(client, min(MAX_WINDOW, getattr(extra, "ReceiveMaximum", MAX_WINDOW)))
                client.subscribe([(topic, 0) for topic in session.subscriptions])

        def on_subscribe(_client: Client, _data: object, _id: int, codes: list[ReasonCode], _extra: object) -> None:
            denied = [topic for topic, code in zip(session.subscriptions, codes, strict=False) if code.is_failure]
            if denied:
                end(f"its ACL denies reading {', '.join(denied)}; see docs/own-broker.md")
                return
            log.info("Connected to the broker")
            self.connected, self._accepted, self.problem = True, True, ""
            listener.on_connect()

        def on_publish(_client: Client, _data: object, number: int, code: ReasonCode, _extra: object) -> None:
            if self._window and not ended.done():
                self._window.acknowledge(number)
            if code.is_failure:
                self._complain(f"the broker's ACL denied a publish ({code}); see docs/own-broker.md")

        def on_message(_client: Client, _data: object, message: MQTTMessage) -> None:
            nonlocal has_key
            if message.topic == session.subscriptions[0]:
                has_key, self.problem = True, self.problem if self.problem != NO_KEY else ""
            loop.call_soon(listener.on_message, message.topic, bytes(message.payload))

        def on_write_wanted(*_: Any) -> None:
            if not ended.done():
                loop.add_writer(fd, client.loop_write)

        client.on_connect, client.on_subscribe = on_connect, on_subscribe
        client.on_publish, client.on_message = on_publish, on_message
        client.on_socket_register_write = on_write_wanted
        client.on_socket_unregister_write = lambda *_: None if ended.done() else loop.remove_writer(fd)  # type: ignore[assignment]
        client.on_socket_close = lambda *_: end(HUNG_UP)
        loop.add_reader(fd, read)
        try:
            while not (await asyncio.wait([ended], timeout=HANDSHAKE_SECONDS))[0]:
                client.loop_misc()
                if not self.connected:
                    end("it does not answer")
                elif not has_key and not self.problem:  # MQTT 3.1.1 denies in silence, as Mosquitto does for reads.
                    self._complain(NO_KEY)
            return ended.result()
        finally:
            # With no DISCONNECT packet the broker sends our will, which is what others need to hear.
            end("stopped")
            self._window = None
            sock.close()

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem[0].upper() + problem[1:])
        self.problem = problem
