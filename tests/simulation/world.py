"""A clock, disks, a network and a broker that exist only in memory, for the production code to run on."""

import asyncio
import errno
import random
import selectors
from collections import deque

from paho.mqtt.client import topic_matches_sub

from edge_agent.replies.encoder import Jobs
from treecast_core.protocol.messages import Status, decode, encode
from treecast_core.protocol.names import ROOT
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now

WINDOW_BYTES = 24 << 10
LAN_SPEED = 20  # Times the host's uplink.


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer, and work for other threads is done in line."""

    def __init__(self):
        self._now, selector = 0.0, selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        self._now += timeout
        return []

    def time(self):
        return self._now

    def run_in_executor(self, _executor, function, *arguments):
        future = self.create_future()
        try:
            result = function(*arguments)
        except Exception as error:
            self.call_later(0.001, lambda error=error: future.done() or future.set_exception(error))
        else:
            self.call_later(0.001, lambda: future.done() or future.set_result(result))
        return future


class FakeDisk:
    """Jobs take their turn, and their time. Those of a process that has been killed never run."""

    def __init__(self, host):
        self.is_alive, self._host, self._free_at = True, host, 0.0

    def run(self, job, *arguments):
        future = asyncio.get_running_loop().create_future()
        size = sum(
            len(data)
            for batch in arguments
            if isinstance(batch, dict)
            for data in batch.values()
            if isinstance(data, bytes)
        )
        self._free_at = max(now(), self._free_at) + self._host.disk_latency + size / self._host.disk_rate

        def finish():
            try:
                result = job(*arguments) if self.is_alive else future.cancel()
            except Exception as error:
                if not future.done():
                    future.set_exception(error)
            else:
                if not future.done():
                    future.set_result(result)

        later(self._free_at - now(), finish)
        return future


class FakeWorker:
    def __init__(self):
        self._free_at = 0.0

    def submit(self, job, on_done):
        self._free_at = max(now(), self._free_at) + 0.001
        later(self._free_at - now(), lambda: on_done(job()))


class FakeEncoder:
    def __init__(self):
        self._jobs = Jobs()

    def warm_up(self):
        pass

    def on_new_round(self):
        pass

    def ask(self, request):
        return asyncio.get_running_loop().run_in_executor(None, self._jobs.answer, request)


def later(seconds, function, *arguments):
    asyncio.get_running_loop().call_later(seconds, function, *arguments)


class Host:
    """A machine, which is also its relay's Transport."""

    port = 7400

    def __init__(self, hosts, name, certificate, rate, latency, hidden=False, site=""):
        self.hosts, self.name, self.certificate = hosts, name, certificate
        self.rate, self.latency, self.hidden, self.site = rate, latency, hidden, site
        self.lan = b""
        self.plugged, self.fault, self.events, self.links = True, None, None, []
        self.free_at = {True: 0.0, False: 0.0}  # On its LAN, and on its uplink.
        self.disk_latency, self.disk_rate = 0.001, 1e9
        # If it is hidden: a "home" router lets punches through, and a "strict" one changes ports.
        self.router, self.punching, self.unpunchable = "firewall", {}, set()
        self.forge = None  # Rewrites each status that it publishes.
        hosts[name] = self

    async def serve(self, events):
        self.events = events
        try:
            await asyncio.Event().wait()
        finally:
            self.events = None

    async def dial(self, events, peer, ip_version=0):
        other = self.hosts[peer.id]
        round_trip = 2 * (self.latency + other.latency)
        is_shut = other.hidden and not "" != self.site == other.site
        if peer.punch and peer.id != ROOT:
            if link := await self._punch(other):
                return link
            is_shut = False
        if peer.punch and any(
            link.is_from_own_port and link.peer == peer.id and not link.closed for link in self.links
        ):
            raise OSError(errno.EADDRNOTAVAIL, "both ports are those of an open connection")
        await asyncio.sleep(2 * round_trip)
        if not (peer.addresses and self.plugged and other.plugged) or is_shut:
            await asyncio.sleep(10)
            raise TimeoutError
        if other.events is None:
            raise ConnectionRefusedError
        near = FakeLink(events, self, other, round_trip, dialled=True)
        far = FakeLink(other.events, other, self, round_trip, dialled=False)
        near.twin, far.twin, near.is_from_own_port = far, near, peer.punch
        if self.hidden and not (peer.punch and self.router != "strict"):
            far.remote = self.name, 50_000
        for link in (far, near):
            link.events.on_open(link)
        return near

    async def _punch(self, other):
        """Waits until the other dials too. Returns the link if the other has made it."""
        known, self.punching[other] = len(self.links), now()
        try:
            while now() - self.punching[other] < 4:
                if made := [link for link in self.links[known:] if link.peer == other.name]:
                    return made[0]
                is_mutual = self in other.punching and self.name < other.name and other.name not in self.unpunchable
                is_let_in = "firewall" not in (self.router, other.router) or "" != self.site == other.site
                if not other.hidden or (is_mutual and is_let_in):
                    return None
                await asyncio.sleep(0.02)
        finally:
            del self.punching[other]
        raise TimeoutError

    def plug(self):
        """What was lost meanwhile breaks the connections that it belonged to."""
        self.plugged = True
        for link in self.links:
            link.close()
            link.twin.close()
        self.links = []


class FakeLink(Link):
    is_from_own_port = False

    def __init__(self, events, host, other, round_trip, dialled):
        super().__init__(events, other.name, other.certificate, round_trip, dialled=dialled)
        self.remote, self._host, self._other = (other.name, other.port), host, other
        self._under_way, self._in_flight = deque(), 0
        self._is_local = "" != host.site == other.site
        host.links.append(self)

    @property
    def blocked(self):
        return self._in_flight > WINDOW_BYTES

    def unacknowledged(self):
        return self._in_flight

    def recent_round_trip(self):
        return self.round_trip

    def wake_after(self, size):
        pass  # Waking costs nothing here.

    def write(self, data):
        host, self.last_sent = self._host, now()
        if host.fault and data[5] == frames.Chunk.__struct_config__.tag:
            data = data[:-1] + bytes([data[-1] ^ 1]) if host.fault == "lies" else frames.pack(frames.Heartbeat())
        if host.fault and data[5] == frames.Addend.__struct_config__.tag:
            at = (
                random.randrange(len(data) - 8, len(data))
                if random.random() < 0.2
                else max(len(data) // 2, len(data) - 99)
            )
            data = (
                data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
                if host.fault == "lies"
                else frames.pack(frames.Heartbeat())
            )
        self._in_flight += len(data)
        self._queue(data)

    def _queue(self, data):
        host, is_local = self._host, self._is_local
        host.free_at[is_local] = max(now(), host.free_at[is_local]) + len(data) / host.rate / LAN_SPEED**is_local
        self._under_way.append(data)
        later(host.free_at[is_local] - now() + host.latency + self._other.latency, self._arrive)

    def _arrive(self):
        data = self._under_way.popleft()
        if not (self._host.plugged and self._other.plugged):
            return
        if not data or self.twin.closed:
            (self if data else self.twin).close()
            return
        was_blocked, self._in_flight = self.blocked, self._in_flight - len(data)
        self.twin.last_heard = now()
        self.twin.received(data)
        if was_blocked and not self.blocked and not self.closed:
            self.events.on_drained(self)

    def _release(self):
        self._queue(b"")


class FakeBroker:
    def __init__(self, retains=True):
        self.retains = retains
        self.drops = lambda _topic, _payload: False  # Asked when a message comes in, and again as it goes out.
        self.up, self.retained, self.clients, self.history = True, {}, {}, []

    def crash(self):
        self.up, self.retained, self.clients = False, {}, {}

    def route(self, topic, payload, retain):
        self.history.append((topic, payload))
        if self.drops(topic, payload):
            return
        if retain:
            self.retained[topic] = payload
        for client in self.clients.values():
            if not self.drops(topic, payload):
                client.offer(topic, payload)


class FakeConnection:
    """What MqttBroker is to the production code."""

    local_host = problem = ""
    backlog = 0

    def __init__(self, broker, host):
        self._broker, self._host, self._session, self._listener, self._inbox = broker, host, None, None, deque()

    @property
    def connected(self):
        return self._session is not None and self._broker.clients.get(self._session.client_id) is self

    def publish(self, topic, payload, *, retain, qos=1):
        if self._host.forge and topic.endswith("/status"):
            payload = encode(self._host.forge(decode(payload, Status)))
        if self.connected and self._host.plugged:
            self._broker.route(topic, payload, retain)

    def offer(self, topic, payload):
        if any(topic_matches_sub(pattern, topic) for pattern in self._session.subscriptions):
            self._inbox.append((topic, payload))
            later(self._host.latency, self._deliver)

    def _deliver(self):
        message = self._inbox.popleft()
        if self.connected and self._host.plugged:
            self._listener.on_message(*message)

    async def run(self, session, listener):
        self._session, self._listener, was_plugged = session, listener, True
        try:
            while True:
                if self._broker.up and self._host.plugged and not (self.connected and was_plugged):
                    self._broker.clients[session.client_id] = self
                    listener.on_connect()
                    for message in list(self._broker.retained.items()) * self._broker.retains:
                        self.offer(*message)
                was_plugged = self._host.plugged
                await asyncio.sleep(0.5)
        finally:
            if self.connected:
                del self._broker.clients[session.client_id]
                if session.will and self._host.plugged:
                    self._broker.route(*session.will, True)
