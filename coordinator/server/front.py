"""Sorts connections by the protocol that their TLS hello names. It only peeks, so each one's TLS stays end to end."""

import asyncio
import socket
from contextlib import ExitStack, closing, suppress
from functools import partial

from treecast_core.system import sockets

HELLO_SECONDS = 10
MAX_HELLOS = 1024
MAX_WAITING = 1024
RECORD_HEAD_BYTES, MAX_RECORD_BYTES = 5, 16 << 10
PEEK_SECONDS = 0.005
COPY_BYTES = 64 << 10
ANY_OTHER = ""


class Front:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[socket.socket]] = {}

    def incoming_for(self, protocol: str) -> sockets.Incoming:
        self._queues[protocol] = asyncio.Queue(MAX_WAITING)
        return self._queues[protocol].get

    async def serve(self, listener: socket.socket, only: str | None = None) -> None:
        """With `only`, the port is that protocol's own, whatever a hello names."""
        await sockets.greet_each(partial(sockets.accept, listener), partial(self._sort, only), MAX_HELLOS)

    async def _sort(self, protocol: str | None, sock: socket.socket) -> None:
        with suppress(OSError, asyncio.QueueFull), ExitStack() as undo:
            undo.callback(sock.close)
            if protocol is None:
                async with asyncio.timeout(HELLO_SECONDS):
                    hello = await _peek_at_hello(sock)
                # No host name has a slash, so such a name can stand nowhere else in a hello.
                protocol = next((name for name in self._queues if name and name.encode() in hello), ANY_OTHER)
            self._queues[protocol].put_nowait(sock)
            undo.pop_all()


async def _peek_at_hello(sock: socket.socket) -> bytes:
    await sockets.until_readable(sock)
    pause = PEEK_SECONDS
    while data := sock.recv(RECORD_HEAD_BYTES + MAX_RECORD_BYTES, socket.MSG_PEEK):
        if len(data) >= RECORD_HEAD_BYTES + min(MAX_RECORD_BYTES, int.from_bytes(data[3:RECORD_HEAD_BYTES])):
            break
        await asyncio.sleep(pause := 2 * pause)  # The socket stays readable, so nothing tells when more has come.
    return data


async def forward(incoming: sockets.Incoming, port: int) -> None:
    """Passes each connection's bytes to and from a port on this machine."""
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(_splice(await incoming(), port))


async def _splice(sock: socket.socket, port: int) -> None:
    with suppress(OSError), ExitStack() as stack:
        sockets.tune(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outer = await asyncio.open_connection(sock=stack.enter_context(sock))
        stack.pop_all()
        stack.enter_context(closing(outer[1]))
        inner = await asyncio.open_connection("127.0.0.1", port)
        stack.enter_context(closing(inner[1]))
        await asyncio.gather(_copy(outer[0], inner[1]), _copy(inner[0], outer[1]))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError), closing(writer):
        while data := await reader.read(COPY_BYTES):
            writer.write(data)
            await writer.drain()
