"""One connection to the broker: paho driven by the asyncio loop.

paho's own thread uses select(), which fails once a process has 1024 open files, and it reconnects in lockstep.
"""

import asyncio
import logging
import math
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from paho.mqtt.client import Client, DisconnectFlags, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from treecast_core.errors import reason
from treecast_core.protocol.mqtt_client import DialledClient
from treecast_core.protocol.mqtt_queue import Publish, PublishQueue
from treecast_core.protocol.mqtt_reasons import HUNG_UP, TEMPORARY, explain_code, explain_error
from treecast_core.system.daemon import now
from treecast_core.system.routes import Route
from treecast_core.system.settings import BrokerSettings

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 60  # Costs under 1 MB a day.
# After a restart a whole fleet waits for its turn at the broker. Giving up early would waste the work done for it.
HANDSHAKE_SECONDS = 60
CHECK_SECONDS = 10
MAX_WINDOW = 2000
NO_KEY = "the broker sends no key: its ACL denies it (see docs/own-broker.md), or the coordinator is away"
QUEUE_FULL = "too many publishes wait for the broker, so some are dropped; raise broker.publish_rate"


class Listener(Protocol):
    def on_connect(self) -> None: ...

    def on_message(self, topic: str, payload: bytes) -> None: ...


@dataclass(frozen=True)
class Session:
    client_id: str  # Unique within the fleet.
    subscriptions: Sequence[str]  # The first is the key topic, which is never empty for long.
    will: tuple[str, bytes] | None = None


class Connection:
    """`report` is told each problem that does not end the connection, and "" when there is none any more."""

    def __init__(
        self,
        sock: ssl.SSLSocket,
        fleet: str,
        settings: BrokerSettings,
        session: Session,
        listener: Listener,
        report: Callable[[str], None],
    ) -> None:
        self.accepted = False
        self._socket, self._settings, self._session = sock, settings, session
        self._listener, self._report = listener, report
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._queue = self._new_queue(MAX_WINDOW)
        self._sent: dict[int, Publish] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._has_key = False
        self._problem = self._temporary_problem = ""
        # No name has a colon, so no two pairs give one id, and the longest fits the usual limit of 128 bytes.
        client = self._client = DialledClient(sock, f"{fleet}:{session.client_id}", settings)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_subscribe, client.on_publish = self._on_subscribe, self._on_publish
        client.on_message = self._on_message
        client.on_socket_register_write = self._want_write
        client.on_socket_unregister_write = self._stop_writing
        if session.will:
            client.will_set(*session.will, qos=1, retain=True)

    @property
    def is_up(self) -> bool:
        return self.accepted and not self._ended.done()

    @property
    def backlog(self) -> int:
        return len(self._queue)

    async def run(self, host: str, route: Route) -> str:
        """Returns why it ended."""
        deadline = now() + HANDSHAKE_SECONDS
        try:
            self._client.connect(host, self._settings.port, KEEP_ALIVE_SECONDS)
            self._loop.add_reader(self._socket.fileno(), self._read)
            route.watch(self._end)
            while not (await asyncio.wait([self._ended], timeout=CHECK_SECONDS))[0]:
                self._client.loop_misc()
                if not self.is_up:
                    if now() > deadline:
                        self._end("it does not answer")
                elif self._queue.is_stuck(now()):
                    self._end("it does not acknowledge our publishes; lower broker.publish_rate")
                elif not self._has_key and not self._problem:  # MQTT 3.1.1 denies in silence, as Mosquitto does reads.
                    self._set_problem(NO_KEY)
            return self._ended.result()
        finally:
            route.unwatch()
            self._end("stopped")  # With no DISCONNECT packet the broker sends our will, which others need to hear.

    def publish(self, publish: Publish) -> None:
        if not self._queue.add(publish):
            self._set_temporary_problem(QUEUE_FULL)
        self._send()

    def _new_queue(self, window: int) -> PublishQueue:
        return PublishQueue(window, self._settings.publishes_per_second, self._session.subscriptions[0])

    def _send(self) -> None:
        while self.is_up and (publish := self._queue.take(now())):
            self._sent[self._client.publish(publish.topic, publish.payload, publish.qos, publish.retain).mid] = publish
        if self.is_up and not self._timer and (due := self._queue.due_at()) < math.inf:
            self._timer = self._loop.call_at(due, self._on_due)

    def _on_due(self) -> None:
        self._timer = None
        self._send()

    def _end(self, why: str) -> None:
        if not self._ended.done():
            self._loop.remove_reader(self._socket.fileno())
            self._stop_writing()
            self._ended.set_result(why)

    def _set_problem(self, problem: str) -> None:
        self._problem = problem
        self._report(problem)

    def _set_temporary_problem(self, problem: str) -> None:
        self._temporary_problem = problem
        self._set_problem(problem)

    def _read(self) -> None:
        try:
            self._client.loop_read()
            while not self._ended.done() and self._socket.pending():
                self._client.loop_read()
        except Exception as error:  # paho lets all sorts of errors out of a malformed packet.
            self._end(f"it sent a malformed packet ({reason(error)})")

    # What paho tells us

    def _want_write(self, *_: object) -> None:
        if not self._ended.done():
            self._loop.add_writer(self._socket.fileno(), self._client.loop_write)

    def _stop_writing(self, *_: object) -> None:
        if not self._ended.done():
            self._loop.remove_writer(self._socket.fileno())

    def _on_connect(self, client: Client, _data: object, _flags: object, code: ReasonCode, extra: object) -> None:
        if code.is_failure:
            self._end(f"it refused us {explain_code(code, extra, connecting=True)}")
        elif not self.accepted:
            self._queue = self._new_queue(min(MAX_WINDOW, getattr(extra, "ReceiveMaximum", MAX_WINDOW)))
            client.subscribe([(topic, 0) for topic in self._session.subscriptions])

    def _on_disconnect(
        self, _client: Client, _data: object, flags: DisconnectFlags, code: ReasonCode, extra: object
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._end(f"it disconnected us {explain_code(code, extra)}")
        elif error := self._client.dialled.error:
            self._end(explain_error(error))
        else:
            self._end("it does not answer" if code == "Keep alive timeout" else HUNG_UP)

    def _on_subscribe(self, _client: Client, _data: object, _id: int, codes: list[ReasonCode], extra: object) -> None:
        for topic, code in zip(self._session.subscriptions, codes, strict=False):
            if code.is_failure:
                self._end(f"it refused to let us read {topic} {explain_code(code, extra)}")
                return
        log.info("Connected to the broker")
        self.accepted = True
        self._set_problem("")
        self._listener.on_connect()

    def _on_publish(self, _client: Client, _data: object, number: int, code: ReasonCode, extra: object) -> None:
        publish = self._sent.pop(number)
        if code.value in TEMPORARY:
            self._queue.retry(publish, now())
            self._set_temporary_problem(f"the broker puts our publishes off {explain_code(code, extra)}")
        else:
            self._queue.settle(publish)
            if code.is_failure:
                self._set_problem(f"the broker refused a publish {explain_code(code, extra)}")
            elif self._problem == self._temporary_problem and publish.qos and not self._queue and not self._sent:
                self._set_problem("")
        self._send()

    def _on_message(self, _client: Client, _data: object, message: MQTTMessage) -> None:
        if message.topic == self._session.subscriptions[0]:
            self._has_key = True
            if self._problem == NO_KEY:
                self._set_problem("")
        self._loop.call_soon(self._listener.on_message, message.topic, bytes(message.payload))
