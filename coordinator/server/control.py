"""Answers the commands and the Python API, on the socket in the coordinator's folder."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from coordinator import control
from coordinator.gathering.method import Send
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.system.sockets import accept, write_message

Handler = Callable[[control.Request, list[int]], Awaitable[object]]


async def serve(folder: Path, handle: Handler, on_ready: Callable[[], None]) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        (folder / control.SOCKET_FILE).unlink(missing_ok=True)
        with control.socket_path(folder) as path:
            listener.bind(path)
        os.chmod(folder / control.SOCKET_FILE, 0o660)  # The folder's group may publish.
        listener.listen(1024)
        listener.setblocking(False)
        on_ready()
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(_answer(await accept(listener), handle))
        finally:
            (folder / control.SOCKET_FILE).unlink(missing_ok=True)


async def _answer(sock: socket.socket, handle: Handler) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with sock, ExitStack() as files, suppress(OSError, msgspec.DecodeError):
        loop.add_reader(sock, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(sock)
        fds = socket.recv_fds(sock, 1, 1)[1]
        for fd in fds:
            files.callback(os.close, fd)
        data = bytearray()
        while len(data) <= control.MAX_REQUEST_BYTES and (part := await loop.sock_recv(sock, 1 << 16)):
            data += part
        try:
            reply = control.Reply(await handle(msgspec.msgpack.decode(data, type=control.Request), fds))
        except msgspec.ValidationError:
            reply = control.Reply(error=control.OTHER_RELEASE)
        except TreecastError as error:
            reply = control.Reply(error=str(error), is_usage_error=isinstance(error, UsageError))
        except OSError as error:
            reply = control.Reply(error=f"The coordinator failed: {reason(error)}. Check its disk, then try again.")
        files.close()  # The caller may be reading one of them to its end.
        await loop.sock_sendall(sock, msgspec.msgpack.encode(reply))


@asynccontextmanager
async def sending_on(fd: int) -> AsyncIterator[Send]:
    """Takes over a caller's socket. Sending raises OSError once the caller has gone."""
    _, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(fd)))

    async def send(tidings: control.Tidings) -> None:
        write_message(writer, msgspec.msgpack.encode(tidings))
        await writer.drain()

    try:
        yield send
    finally:
        writer.close()
