"""Speaks to the broker or a relay with someone's credentials, as a device or an intruder would."""

import socket
import threading
from contextlib import suppress

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from tests.harness.waiting import until
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.opening import ECHO_BYTES
from treecast_core.system.tls import RELAY_PROTOCOL


class MqttPeer:
    def __init__(self, fleet, credentials):
        self.messages, self.verdicts, self.connected, self.ended = {}, {}, False, threading.Event()
        client = self._client = Client(
            CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5, reconnect_on_failure=False
        )
        client.tls_set_context(credentials.broker_context(fleet.settings.broker))
        client.on_connect = lambda *event: setattr(self, "connected", not event[3].is_failure)
        client.on_disconnect = lambda *_: self.ended.set()
        client.on_message = lambda *event: self.messages.update({event[2].topic: bytes(event[2].payload)})
        client.on_publish = lambda *event: self.verdicts.update({event[2]: not event[3].is_failure})
        with suppress(OSError):
            client.connect("127.0.0.1", fleet.settings.broker.port)
            client.loop_start()
            until(lambda: self.connected or self.ended.is_set())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def publish(self, topic, payload, retain=True):
        """Whether the broker allowed it."""
        number = self._client.publish(topic, payload, 1, retain).mid
        until(lambda: number in self.verdicts)
        return self.verdicts[number]

    def retained(self):
        """All that this identity may read. The broker answers in order, so an acknowledgement marks the end."""
        self._client.subscribe("#")
        self.publish("nowhere", b"", retain=False)
        return dict(self.messages)


def ask_for_chunks(credentials, address, ticket, trusting=None):
    """The chunks that a relay gives before it has declined, hung up or sent two heartbeats."""
    context, reader, chunks = credentials.relay_context(server=False), frames.FrameReader(), []
    context.set_alpn_protocols([RELAY_PROTOCOL])
    if trusting:
        context.load_verify_locations(trusting)
    reader.limit, heartbeats = frames.MAX_DATA_FRAME, 0
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, port), 10) as plain, context.wrap_socket(plain) as sock:
        sock.sendall(bytes(ECHO_BYTES))
        sock.recv(ECHO_BYTES)
        sock.sendall(frames.pack(frames.Subscribe(0, ticket, b"\x01", credit=1)))
        while not chunks and heartbeats < 2 and (data := sock.recv(1 << 16)):
            for frame in reader.feed(data):
                chunks += [frame] * isinstance(frame, frames.Chunk)
                heartbeats += isinstance(frame, frames.Heartbeat) + 2 * isinstance(frame, frames.Decline)
    return chunks
