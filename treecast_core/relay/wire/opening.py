"""Opens the TLS connection under a link, and makes sure that full packets get through it both ways.

Some VPN and mobile paths drop large packets without a word. A handshake can pass there, and the first chunk would then
hang. The size of a connection's packets is fixed when it is dialled, so the cure is to dial again and ask for less.
"""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from typing import Any

from treecast_core.system import sockets
from treecast_core.system.routes import least_round_trip
from treecast_core.system.tls import RELAY_PROTOCOL, Credentials, shake_hands, when_ready

ECHO_BYTES = 1500  # More than fits in one Ethernet packet.
STALL_SECONDS = 1.0
STALL_ROUND_TRIPS = 6


def peer_name(sock: ssl.SSLSocket) -> str:
    details: Any = sock.getpeercert()
    return str(dict(pair for part in details["subject"] for pair in part)["commonName"])


class Opener:
    def __init__(self, credentials: Credentials) -> None:
        self._server, self._client = credentials.relay_context(server=True), credentials.relay_context(server=False)
        for context in (self._server, self._client):
            context.set_alpn_protocols([RELAY_PROTOCOL])

    async def accept(self, plain: socket.socket) -> ssl.SSLSocket:
        return await self._open(plain, None)

    async def dial(self, peer: str, candidates: Sequence[sockets.Candidate]) -> ssl.SSLSocket:
        while True:
            plain = await sockets.connect(candidates)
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
            return await self._open(await sockets.connect(reached, small_packets=True), peer)

        patience = STALL_SECONDS + STALL_ROUND_TRIPS * least_round_trip(plain)
        tries, chosen = [asyncio.create_task(self._open(plain, peer))], None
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

    async def _open(self, plain: socket.socket, expected: str | None) -> ssl.SSLSocket:
        sock = await shake_hands(self._client if expected else self._server, plain, server_side=not expected)
        try:
            is_compatible, name = sock.selected_alpn_protocol() == RELAY_PROTOCOL, peer_name(sock)
            if expected and not (is_compatible and name == expected):
                raise ConnectionError(f"{name} answered, and is not {expected} speaking {RELAY_PROTOCOL}")
            if is_compatible:
                for step in (_send_echo, _read_echo) if expected else (_read_echo, _send_echo):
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
