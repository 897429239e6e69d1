"""A request from an operator's machine, over mutual TLS. It uses nothing that only Linux has."""

import shutil
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from coordinator import control
from coordinator.client.streams import REPLY_SECONDS, Body, Listener, pass_on_updates
from treecast_core.errors import TreecastError, reason
from treecast_core.protocol.messages import Port
from treecast_core.protocol.names import ROOT
from treecast_core.system import settings
from treecast_core.system.framing import framed, read_block
from treecast_core.system.sockets import show
from treecast_core.system.tls import OPERATOR_PROTOCOL, Credentials, peer_name

BLOCK_BYTES = 256 << 10
CONNECT_SECONDS = 10
WORK_SECONDS = 900  # For `serve` to copy or finish the largest model.
GO_ON = b"+"  # From `serve`, since in TLS 1.3 a refusal shows only at the first read.


class OperatorSettings(settings.Settings, frozen=True, kw_only=True):
    format: Literal["1"] = "1"
    coordinator: str
    coordinator_port: Port

    def __post_init__(self) -> None:
        settings.check_host(self.coordinator, "coordinator")


def credentials(folder: Path) -> Credentials:
    return Credentials(folder, folder / "keys", "operator")


class _Connection(ExitStack):
    def __init__(self, chosen: OperatorSettings, context: ssl.SSLContext) -> None:
        super().__init__()
        self._unsent = bytearray()
        self._address = chosen.coordinator, chosen.coordinator_port
        with self._explained(), ExitStack() as undo:
            plain = undo.enter_context(socket.create_connection(self._address, CONNECT_SECONDS))
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self.socket = undo.enter_context(context.wrap_socket(plain, server_hostname=chosen.coordinator))
                self._stream = undo.enter_context(self.socket.makefile("rb"))
                if peer_name(self.socket) != ROOT:
                    raise ssl.SSLCertVerificationError
                if self._stream.read(1) != GO_ON:
                    raise ConnectionResetError
            except ssl.SSLCertVerificationError:
                raise TreecastError(
                    f"{show(self._address)} is not this operator's coordinator. Check the address."
                ) from None
            except ssl.SSLError as error:
                if "ALERT" in (error.reason or ""):
                    raise TreecastError(
                        "The coordinator refuses this operator. If it was revoked, run `treecast operator` there again."
                    ) from None
                raise
            self.push(undo.pop_all())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, msgspec.DecodeError) as error:
            raise control.NotServing(
                f"Cannot reach `treecast serve` at {show(self._address)}: {reason(error)}. "
                "Check that it runs, and that its firewall opens this port."
            ) from None

    def write(self, data: bytes) -> int:
        self._unsent += data
        while len(self._unsent) >= BLOCK_BYTES:
            self.send_block(bytes(self._unsent[:BLOCK_BYTES]))
            del self._unsent[:BLOCK_BYTES]
        return len(data)

    def end_body(self) -> None:
        if self._unsent:
            self.send_block(bytes(self._unsent))
        self.send_block(b"")

    def send_block(self, data: bytes) -> None:
        with self._explained():
            self.socket.sendall(framed(data))

    def read(self, size: int) -> bytes:
        with self._explained():
            return self._stream.read(size)

    def read_reply(self) -> control.Reply:
        with self._explained():
            return msgspec.msgpack.decode(read_block(self.read), type=control.Reply)


def exchange(path: Path, request: control.Request, body: Body | None, listen: Listener | None) -> control.Reply:
    context = credentials(path.parent).relay_context(server=False)
    context.set_alpn_protocols([OPERATOR_PROTOCOL])
    with _Connection(settings.load(path, OperatorSettings, "Run `treecast operator` again."), context) as connection:
        connection.socket.settimeout(REPLY_SECONDS if body is None and not listen else WORK_SECONDS)
        connection.send_block(msgspec.msgpack.encode(request))
        if callable(body):
            body(connection)
        elif body is not None:
            with open(body, "rb", closefd=False) as file:
                file.seek(0)
                shutil.copyfileobj(file, connection, BLOCK_BYTES)
        if body is not None:
            connection.end_body()
        pass_on_updates(connection.read, listen or (lambda _: None))
        return connection.read_reply()
