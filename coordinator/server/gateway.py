"""Answers operators on other machines, as `control` answers this one."""

import asyncio
import errno
import logging
import os
import shutil
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from coordinator import control, settings
from coordinator.admin import operators
from coordinator.client.remote import BLOCK_BYTES, GO_ON
from coordinator.rounds import snapshots
from coordinator.server.control import Handler, reply_to
from treecast_core.errors import TreecastError, Untrusted, UsageError, reason
from treecast_core.protocol.messages import MAX_FILE_BYTES
from treecast_core.system import sockets
from treecast_core.system.daemon import in_thread
from treecast_core.system.framing import LENGTH_BYTES, framed, length_in
from treecast_core.system.tls import peer_name, shake_hands, when_ready

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 10
SILENCE_SECONDS = 120
REVIEW_SECONDS = 1
MAX_HANDSHAKES = 64
CHANGES = {control.Publish: "publish", control.Cancel: "cancel", control.RemoveChannel: "remove a channel"}

MakeRoom = Callable[[int], Awaitable[bool]]  # Whether anything gave way to that many bytes.


class _Connection:
    def __init__(self, sock: ssl.SSLSocket) -> None:
        self.socket = sock
        self._unsent = bytearray()
        self._turn = asyncio.Lock()

    async def read_block(self, limit: int) -> bytes:
        return await self._read(length_in(await self._read(LENGTH_BYTES), limit))

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        async with asyncio.timeout(SILENCE_SECONDS):
            while len(data) < size:
                if not (part := await when_ready(self.socket, self.socket.recv, size - len(data))):
                    raise ConnectionError("the operator hung up")
                data += part
        return bytes(data)

    async def send(self, data: bytes) -> None:
        """If it is cancelled, the next call sends the rest first."""
        async with self._turn:
            self._unsent += data
            while self._unsent:
                async with asyncio.timeout(SILENCE_SECONDS):
                    sent = await when_ready(self.socket, self.socket.send, bytes(self._unsent[:BLOCK_BYTES]))
                del self._unsent[:sent]

    async def send_block(self, data: bytes) -> None:
        await self.send(framed(data))


class Gateway:
    def __init__(self, folder: Path, handle: Handler, make_room: MakeRoom) -> None:
        self._folder, self._handle, self._make_room = folder, handle, make_room
        self._tasks = asyncio.TaskGroup()
        self._trusted: tuple[list[bytes], ssl.SSLContext] | None = None

    async def serve(self, incoming: sockets.Incoming) -> None:
        async with self._tasks:
            await sockets.greet_each(incoming, self._greet, MAX_HANDSHAKES)

    def _context(self) -> ssl.SSLContext:
        known = list(filter(None, operators.certificates(self._folder).values()))
        if not self._trusted or self._trusted[0] != known:
            self._trusted = known, settings.credentials(self._folder).operator_context(known)
        return self._trusted[1]

    async def _greet(self, plain: socket.socket) -> None:
        with plain, suppress(OSError, ValueError, TreecastError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                sock = await shake_hands(self._context(), plain, server_side=True)
            self._tasks.create_task(self._answer_while_trusted(sock))

    async def _answer_while_trusted(self, sock: ssl.SSLSocket) -> None:
        with sock, suppress(OSError, ValueError):
            name, certificate = peer_name(sock), sock.getpeercert(binary_form=True)
            answering = self._tasks.create_task(self._answer(name, _Connection(sock)))
            try:
                while not (await asyncio.wait([answering], timeout=REVIEW_SECONDS))[0]:
                    if operators.certificates(self._folder).get(name) != certificate:
                        break
            finally:  # Hanging up ends an upload or a gathering, but leaves no change half made.
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
                await asyncio.wait([answering])

    async def _answer(self, name: str, connection: _Connection) -> None:
        with suppress(OSError, Untrusted, msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            await connection.send(GO_ON)
            reply = await reply_to(
                self._carry_out(name, connection, await connection.read_block(control.MAX_REQUEST_BYTES))
            )
            await connection.send_block(b"")
            await connection.send_block(reply)

    async def _carry_out(self, name: str, connection: _Connection, data: bytes) -> object:
        async def send(update: control.GatherUpdate) -> None:
            await connection.send_block(msgspec.msgpack.encode(update))

        request: control.Request = msgspec.msgpack.decode(data, type=control.Request)
        if isinstance(request, control.Reload | control.Flush):
            raise UsageError("An operator cannot do this. Run it on the server.")
        if change := CHANGES.get(type(request)):
            log.info("The operator %s asks to %s", name, change)
        if not isinstance(request, control.Publish):
            return await self._handle(request, None, send)
        with tempfile.TemporaryFile(dir=self._folder / snapshots.FOLDER, prefix="new-") as body:
            await _receive(connection, body, self._folder / snapshots.FOLDER, self._make_room)
            return await self._handle(request, body.fileno(), send)


async def _receive(connection: _Connection, body: BinaryIO, home: Path, make_room: MakeRoom) -> None:
    """After a failure it reads on, since the operator listens only once it has sent everything."""
    failure = ""
    while block := await connection.read_block(BLOCK_BYTES):
        if failure:
            continue
        try:
            size = body.tell() + len(block)  # The block must fit, and then a snapshot of the whole.
            while shutil.disk_usage(home).free < len(block) + size + snapshots.HEADROOM_BYTES:
                if not await make_room(len(block) + size):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            await in_thread(body.write, block)
        except OSError as error:
            failure = f"The coordinator cannot store the model: {reason(error)}. Make room there, then publish again."
        if body.tell() > MAX_FILE_BYTES:
            failure = f"The model is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it."
    if failure:
        raise TreecastError(failure)
    body.seek(0)
