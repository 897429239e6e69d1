"""Opens the TLS connection under a link, and makes sure that full packets get through it both ways.

Some VPN and mobile paths drop large packets without a word. A handshake can pass there, and the first chunk would then
hang. The size of a connection's packets is fixed when it is dialled, so the cure is to dial again and ask for less.
"""

import asyncio
import socket
import ssl
from collections.abc import Sequence

from treecast_core.protocol.names import ROOT
from treecast_core.system import sockets
from treecast_core.system.routes import least_round_trip
from treecast_core.system.tls import RELAY_PROTOCOL, Credentials, peer_name, shake_hands, when_ready

ECHO_BYTES = 1500  # More than fits in one Ethernet packet.
STALL_SECONDS = 1.0
SPEAK_SECONDS = 0.5
STALL_ROUND_TRIPS = 6


class Opener:
    def __init__(self, credentials: Credentials, name: str = ROOT) -> None:
        self._name = name
        self._server, self._client = credentials.relay_context(server=True), credentials.relay_context(server=False)
        for context in (self._server, self._client):
            context.set_alpn_protocols([RELAY_PROTOCOL])

    async def accept(self, plain: socket.socket) -> ssl.SSLSocket:
        return await self.open(plain, None, is_client=False)

    async def meet(self, plain: socket.socket, peer: str) -> ssl.SSLSocket:
        """Two dials that cross make one connection, so the ends' names decide which speaks first.

        If the peer stays silent, our dial has reached its listener after all.
        """
        try:
            is_client = self._name < peer or not await sockets.until_readable(
                plain, SPEAK_SECONDS + 2 * least_round_trip(plain)
            )
        except BaseException:
            plain.close()
            raise
        return await self.open(plain, peer, is_client=is_client)

    async def dial(
        self, peer: str, candidates: Sequence[sockets.Candidate], connected: socket.socket | None = None
    ) -> ssl.SSLSocket:
        while True:
            plain, connected = connected or await sockets.connect(candidates), None
            reached = sockets.reached_by(plain, candidates)
            try:
                return await self._open_or_shrink(plain, peer, reached)
            except OSError:
                # A private address can belong to another device here; one of the rest may still be right.
                if not (candidates := [other for other in candidates if other not in reached]):
                    raise

    async def _open_or_shrink(
        self, plain: socket.socket, peer: str, reached: Sequence[sockets.Candidate]
    ) -> ssl.SSLSocket:
        """A first try that stalls goes on beside the second, since its path may only be slow."""

        async def with_small_packets() -> ssl.SSLSocket:
            return await self.open(await sockets.connect(reached, small_packets=True), peer)

        patience = STALL_SECONDS + STALL_ROUND_TRIPS * least_round_trip(plain)
        tries, chosen = [asyncio.create_task(self.open(plain, peer))], None
        try:
            if not (await asyncio.wait(tries, timeout=patience))[0]:
                tries.append(asyncio.create_task(with_small_packets()))
                await asyncio.wait(tries, return_when=asyncio.FIRST_COMPLETED)
            opened = [each for each in tries if each.done() and not each.exception()]
            running = [each for each in tries if not each.done()]
            chosen = await (opened or running or tries)[0]
            return chosen
        finally:
            for each in tries:
                if not each.cancel() and not each.cancelled() and not each.exception() and each.result() is not chosen:
                    each.result().close()

    async def open(self, plain: socket.socket, expected: str | None, *, is_client: bool = True) -> ssl.SSLSocket:
        sock = await shake_hands(self._client if is_client else self._server, plain, server_side=not is_client)
        try:
            is_compatible, name = sock.selected_alpn_protocol() == RELAY_PROTOCOL, peer_name(sock)
            if expected and not (is_compatible and name == expected):
                raise ConnectionError(f"{name} answered, and is not {expected} speaking {RELAY_PROTOCOL}")
            if is_compatible:
                for step in (_send_echo, _read_echo) if is_client else (_read_echo, _send_echo):
                    await step(sock)
        except BaseException:
            sock.close()
            raise
        return sock


async def _send_echo(sock: ssl.SSLSocket) -> None:
    await when_ready(sock, sock.send, bytes(ECHO_BYTES))


async def _read_echo(sock: ssl.SSLSocket) -> None:
    missing = ECHO_BYTES
    while missing:
        if not (data := await when_ready(sock, sock.recv, missing)):
            raise ConnectionError("it closed the link")
        missing -= len(data)
