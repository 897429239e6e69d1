"""Answers the commands and the Python API, on the socket in the coordinator's folder."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from coordinator import control
from coordinator.client import local
from coordinator.gathering.method import Send
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.system.framing import framed
from treecast_core.system.sockets import accept, until_readable

log = logging.getLogger(__name__)

Handler = Callable[[control.Request, int | None, Send], Awaitable[object]]  # The number is the body's open file.


async def reply_to(handling: Awaitable[object]) -> bytes:
    try:
        reply = control.Reply(await handling)
    except msgspec.ValidationError:
        reply = control.Reply(error=control.OTHER_RELEASE)
    except TreecastError as error:
        reply = control.Reply(error=str(error), is_usage_error=isinstance(error, UsageError))
    except OSError as error:
        reply = control.Reply(error=f"The coordinator failed: {reason(error)}. Check its disk, then try again.")
    except Exception:  # One request must not take the whole fleet's coordinator down.
        log.exception("A request failed")
        reply = control.Reply(error="The coordinator failed at this request. Its log has the cause.")
    return msgspec.msgpack.encode(reply)


async def serve(folder: Path, handle: Handler, on_ready: Callable[[], None]) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        (folder / local.SOCKET_FILE).unlink(missing_ok=True)
        with local.socket_path(folder) as path:
            listener.bind(path)
        os.chmod(folder / local.SOCKET_FILE, 0o660)  # The folder's group may publish.
        listener.listen(1024)
        listener.setblocking(False)
        on_ready()
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(_answer(await accept(listener), handle))
        finally:
            (folder / local.SOCKET_FILE).unlink(missing_ok=True)


async def _answer(sock: socket.socket, handle: Handler) -> None:
    loop = asyncio.get_running_loop()
    with sock, ExitStack() as files, suppress(OSError, msgspec.DecodeError):
        await until_readable(sock)
        fds = socket.recv_fds(sock, 1, 1)[1]
        for fd in fds:
            files.callback(os.close, fd)
        data = bytearray()
        while len(data) <= control.MAX_REQUEST_BYTES and (part := await loop.sock_recv(sock, 1 << 16)):
            data += part
        reply = await reply_to(_handle(data, fds[0] if fds else None, handle))
        files.close()  # The caller may be reading one of them to its end.
        await loop.sock_sendall(sock, reply)


async def _handle(data: bytearray, fd: int | None, handle: Handler) -> object:
    request: control.Request = msgspec.msgpack.decode(data, type=control.Request)
    if isinstance(request, control.Publish | control.Gather) and fd is None:
        raise TreecastError("The coordinator is out of open files. Raise its limit, then try again.")
    with ExitStack() as stack:
        if isinstance(request, control.Gather) and fd is not None:
            _, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(fd)))
            stack.callback(writer.close)

        async def send(update: control.GatherUpdate) -> None:
            writer.write(framed(msgspec.msgpack.encode(update)))
            await writer.drain()

        return await handle(request, fd, send)
