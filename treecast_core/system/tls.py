"""Credentials on disk, the TLS contexts made from them, and handshakes on the event loop."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from treecast_core.errors import UsageError, reason
from treecast_core.protocol.messages import PROTOCOL
from treecast_core.protocol.names import BROKER_TLS_NAME
from treecast_core.system.settings import BrokerSettings
from treecast_core.system.sockets import tune

RELAY_PROTOCOL = f"treecast/{PROTOCOL}"
# On a shared port, these tell the coordinator which service a connection is for.
BROKER_PROTOCOL, JOIN_PROTOCOL, OPERATOR_PROTOCOL = "treecast/mqtt", "treecast/join", "treecast/operator"
NOT_READY = (ssl.SSLWantReadError, ssl.SSLWantWriteError)

T = TypeVar("T")


def fingerprint(der: bytes) -> bytes:
    return sha256(der).digest()


def peer_name(sock: ssl.SSLSocket) -> str:
    details: Any = sock.getpeercert()
    return str(dict(pair for part in details["subject"] for pair in part)["commonName"])


async def shake_hands(context: ssl.SSLContext, plain: socket.socket, **options: Any) -> ssl.SSLSocket:
    """Takes over a non-blocking socket, and closes it on failure. The options are those of `wrap_socket`."""
    with plain:
        tune(plain, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock = context.wrap_socket(plain, do_handshake_on_connect=False, **options)
    try:
        await when_ready(sock, sock.do_handshake)
    except BaseException:
        sock.close()
        raise
    return sock


async def when_ready(sock: ssl.SSLSocket, operation: Callable[..., T], *arguments: object) -> T:
    """Repeats an operation on a non-blocking socket until it no longer has to wait."""
    loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    while True:
        try:
            return operation(*arguments)
        except ssl.SSLWantReadError:
            loop.add_reader(fd, ready.set)
        except ssl.SSLWantWriteError:
            loop.add_writer(fd, ready.set)
        try:
            await ready.wait()
        finally:
            ready.clear()
            loop.remove_reader(fd)
            loop.remove_writer(fd)


class _FleetBrokerContext(ssl.SSLContext):
    """Checks the broker by its fixed name, and not by the address that was dialled."""

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*args, **{**options, "server_hostname": BROKER_TLS_NAME})


@dataclass(frozen=True)
class Credentials:
    home: Path  # The folder with the settings, whose paths start there.
    folder: Path
    name: str

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def certificate(self) -> Path:
        return self.folder / f"{self.name}.crt"

    @property
    def key(self) -> Path:
        return self.folder / f"{self.name}.key"

    def fingerprint(self) -> bytes:
        return fingerprint(ssl.PEM_cert_to_DER_cert(self.certificate.read_text().strip()))

    def relay_context(self, *, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # Links compare the certificate's id instead.
        context.verify_mode = ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0
        return self._loaded(context, self.authority)

    def join_context(self) -> ssl.SSLContext:
        """For devices that have no certificate yet."""
        return self._loaded(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.authority)

    def operator_context(self, operators: Iterable[bytes]) -> ssl.SSLContext:
        """It trusts these certificates themselves, and not the fleet's authority. So no device passes."""
        context = self._loaded(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), None)
        context.verify_mode, context.num_tickets = ssl.CERT_REQUIRED, 0
        for certificate in operators:
            context.load_verify_locations(cadata=certificate)
        return context

    def broker_context(self, broker: BrokerSettings) -> ssl.SSLContext:
        context = (ssl.SSLContext if broker.hosts else _FleetBrokerContext)(ssl.PROTOCOL_TLS_CLIENT)
        context.hostname_checks_common_name = False  # Devices choose their own common names.
        if not broker.hosts:
            context.set_alpn_protocols([BROKER_PROTOCOL])
        if broker.hosts and not broker.ca_file:
            context.load_default_certs()
        return self._loaded(context, self.home / broker.ca_file if broker.ca_file else self.authority)

    def _loaded(self, context: ssl.SSLContext, authority: Path | None) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            if authority:
                context.load_verify_locations(authority)
            context.load_cert_chain(self.certificate, self.key)
        except OSError as error:
            raise UsageError(
                f"Cannot load {authority or self.authority}, {self.certificate.name} and {self.key.name}: "
                f"{reason(error)}. Check that all three are there, whole and readable by this user."
            ) from None
        return context
