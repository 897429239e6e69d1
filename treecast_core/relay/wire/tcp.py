"""Links over mutual TLS, on non-blocking sockets.

asyncio's TLS transport keeps 256 KiB for each connection and hides a full socket behind two more buffers. A relay
must see at once which child can take a chunk, so it drives the TLS socket itself.
"""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from treecast_core.protocol.messages import Peer
from treecast_core.protocol.names import ROOT
from treecast_core.relay.wire.link import Link, LinkEvents
from treecast_core.relay.wire.opening import Opener
from treecast_core.system import sockets
from treecast_core.system.daemon import now
from treecast_core.system.proxy import Egress
from treecast_core.system.routes import Route, least_round_trip, smoothed_round_trip, unacknowledged_bytes
from treecast_core.system.tls import NOT_READY, RELAY_PROTOCOL, fingerprint, peer_name

HANDSHAKE_SECONDS = 10
PUNCH_SECONDS = 4  # Time for TCP to send its first packet three times.
UNSENT_BYTES = 24 << 10  # The kernel may hold this much that it has not sent; the rest waits with us.
TCP_NOTSENT_LOWAT = 25  # Some builds of Python, such as conda-forge's, lack the name.
READS_PER_TURN = 32
MAX_QUEUED_FRAMES = 256
TLS_RECORD_BYTES = 16 << 10


class TlsLink(Link):
    def __init__(self, events: LinkEvents, sock: ssl.SSLSocket, *, dialled: bool) -> None:
        certificate = fingerprint(sock.getpeercert(binary_form=True) or b"")
        super().__init__(events, peer_name(sock), certificate, least_round_trip(sock), dialled=dialled)
        remote = sock.getpeername()
        self.remote = (str(sockets.parse_ip(remote[0])), remote[1])
        self._socket, self._fd, self._loop = sock, sock.fileno(), asyncio.get_running_loop()
        self._unsent: deque[bytes] = deque()
        sockets.tune(sock, socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._route = Route(sock, remote)
        self._route.watch(lambda _fault: self.close())
        self.is_compatible = sock.selected_alpn_protocol() == RELAY_PROTOCOL
        self._loop.add_reader(self._fd, self._read)

    @property
    def blocked(self) -> bool:
        return bool(self._unsent)

    def unacknowledged(self) -> int:
        return unacknowledged_bytes(self._socket) + sum(map(len, self._unsent))

    def recent_round_trip(self) -> float:
        return smoothed_round_trip(self._socket)

    def wake_after(self, size: int) -> None:
        if not self.closed:
            sockets.tune(self._socket, socket.SOL_SOCKET, socket.SO_RCVLOWAT, max(1, size))

    def _read(self) -> None:
        self.last_heard = now()  # Part of a TLS record is a sign of life too.
        records: list[bytes] = []
        ended = False
        try:
            while len(records) < READS_PER_TURN and not ended:
                records.append(self._socket.recv(TLS_RECORD_BYTES))
                ended = not records[-1]
        except NOT_READY:
            pass
        except OSError:
            ended = True
        if records:
            self.received(b"".join(records))
        if ended:
            self.close()

    def write(self, data: bytes) -> None:
        self._unsent.append(data)
        if len(self._unsent) > MAX_QUEUED_FRAMES:  # It keeps asking and never reads.
            self._loop.call_soon(self.close)
        elif len(self._unsent) == 1 and not self._flush():
            self._loop.add_writer(self._fd, self._on_writable)

    def _flush(self) -> bool:
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                self.last_sent = now()
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except NOT_READY:
            pass
        except OSError:
            self._loop.call_soon(self.close)  # Not now: our caller is in the middle of sending.
        return not self._unsent

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._fd)
            self.events.on_drained(self)

    def _release(self) -> None:
        self._route.unwatch()
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._socket.close()


class TlsTransport:
    def __init__(
        self,
        opener: Opener,
        port: int,
        incoming: sockets.Incoming,
        max_handshakes: int,
        is_local: Callable[[], bool],
        egress: Egress | None = None,
    ) -> None:
        self.port, self._egress = port, egress
        self._opener = opener
        self._incoming, self._max_handshakes = incoming, max_handshakes
        self._is_local = is_local  # Whether the whole fleet is on this machine, so that loopback may be dialled.

    async def serve(self, events: LinkEvents) -> None:
        await sockets.greet_each(self._incoming, partial(self._accept, events), self._max_handshakes)

    async def _accept(self, events: LinkEvents, sock: socket.socket) -> None:
        with suppress(OSError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                self._start_link(events, await self._opener.accept(sock), dialled=False)

    async def dial(self, events: LinkEvents, peer: Peer, ip_version: int = 0) -> Link:
        if peer.id == ROOT and self._egress and any(self._egress.proxy_for(host) for host, _ in peer.addresses):
            return await self._dial_by_proxy(events, peer, self._egress)
        is_mutual = peer.punch and peer.id != ROOT
        async with sockets.answer_within(PUNCH_SECONDS if is_mutual else HANDSHAKE_SECONDS):
            found = await sockets.resolve_claims(peer.addresses, loopback=self._is_local())
            if not (candidates := [each for each in found if ip_version in (0, sockets.ip_version(str(each[4][0])))]):
                raise OSError(f"it has no IPv{ip_version} address")
            plain = await sockets.connect(candidates, from_port=self.port) if peer.punch else None
            if plain and is_mutual:
                sock = await self._opener.meet(plain, peer.id)
            else:
                sock = await self._opener.dial(peer.id, candidates, plain)
            return self._start_link(events, sock, dialled=True)

    async def _dial_by_proxy(self, events: LinkEvents, peer: Peer, egress: Egress) -> Link:
        failure = OSError("it has no address")
        for address in peer.addresses:
            try:
                async with sockets.answer_within(2 * HANDSHAKE_SECONDS):
                    plain = await egress.connect(address, HANDSHAKE_SECONDS / 2)
                    return self._start_link(events, await self._opener.open(plain, peer.id), dialled=True)
            except OSError as error:
                failure = error
        raise failure

    def _start_link(self, events: LinkEvents, sock: ssl.SSLSocket, *, dialled: bool) -> Link:
        try:
            link = TlsLink(events, sock, dialled=dialled)
        except OSError:  # The peer has already gone.
            sock.close()
            raise
        events.on_open(link)
        return link
