"""paho, on a socket that we have dialled ourselves."""

import ssl
from contextlib import suppress

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from treecast_core.protocol.messages import MAX_MESSAGE_BYTES
from treecast_core.system.settings import BrokerSettings
from treecast_core.system.tls import NOT_READY


class BrokerSocket:
    """Keeps the error that paho would swallow, and limits the size of a packet, which paho does not."""

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self.error: OSError | None = None
        self._socket = sock

    def recv(self, buffer_size: int) -> bytes:
        try:
            if buffer_size > 2 * MAX_MESSAGE_BYTES:  # paho asks for the whole rest of a packet at once.
                raise ConnectionError("it sent an oversized packet")
            return self._socket.recv(buffer_size)
        except NOT_READY:
            raise
        except OSError as error:
            self.error = self.error or error
            raise

    def send(self, buffer: bytes | bytearray) -> int:
        try:
            return self._socket.send(buffer)
        except NOT_READY:
            raise
        except OSError as error:
            with suppress(OSError):
                self.recv(1)  # A TLS alert that says why may be waiting.
            self.error = self.error or error
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def setblocking(self, flag: bool) -> None:
        self._socket.setblocking(flag)

    def close(self) -> None:
        """The socket's owner closes it, once the event loop has let go of it."""


class DialledClient(Client):
    def __init__(self, sock: ssl.SSLSocket, client_id: str, settings: BrokerSettings) -> None:
        version = MQTTProtocolVersion.MQTTv5 if settings.protocol == "5" else MQTTProtocolVersion.MQTTv311
        super().__init__(CallbackAPIVersion.VERSION2, client_id, protocol=version, reconnect_on_failure=False)
        self.dialled = BrokerSocket(sock)
        self.tls_set_context(sock.context)  # A paho that ignored our socket must still not speak in the clear.
        self.max_inflight_messages_set(0)  # The publish queue does that.
        if settings.username:
            self.username_pw_set(settings.username, settings.password or None)

    def _create_socket(self) -> BrokerSocket:
        """paho has no public way to take a socket, or to set an option on its own before it connects."""
        return self.dialled
