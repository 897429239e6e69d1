"""A request on the Unix socket in the coordinator's folder. Open files travel beside it."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from coordinator import control
from coordinator.client.streams import REPLY_SECONDS, Body, Listener, pass_on_updates
from treecast_core.errors import UsageError, reason
from treecast_core.system.files import COORDINATOR

SOCKET_FILE = "control.sock"
PIPE_BUFFER_BYTES = 64 << 10


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A socket's path may be 107 bytes long at most, so we name the folder by an open handle."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET_FILE}"
    finally:
        os.close(fd)


def exchange(folder: Path, request: control.Request, body: Body | None, listen: Listener | None) -> control.Reply:
    with socket.socket(socket.AF_UNIX) as sock, ExitStack() as stack:
        if listen or callable(body):  # So a large folder needs no second copy in /tmp.
            ours, theirs = map(stack.enter_context, socket.socketpair())
            _send(sock, folder, request, [theirs.fileno()])
            theirs.close()
            if listen:
                pass_on_updates(stack.enter_context(ours.makefile("rb")).read, listen)
            elif callable(body):
                # If it hangs up, `serve` has refused the folder, and its reply says why.
                with (
                    ours,
                    suppress(ConnectionError),
                    open(ours.fileno(), "wb", PIPE_BUFFER_BYTES, closefd=False) as stream,
                ):
                    body(stream)
        else:
            _send(sock, folder, request, [] if body is None else [body])
        with _explained(folder), sock.makefile("rb") as reply:
            return msgspec.msgpack.decode(reply.read(), type=control.Reply)


def _send(sock: socket.socket, folder: Path, request: control.Request, files: list[int]) -> None:
    with _explained(folder), socket_path(folder) as path:
        sock.connect(path)
        sock.settimeout(None if files else REPLY_SECONDS)  # Copying a file takes as long as it takes.
        socket.send_fds(sock, [b"\0"], files)
        sock.sendall(msgspec.msgpack.encode(request))
        sock.shutdown(socket.SHUT_WR)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UsageError(f"Cannot use {folder}: {reason(error)}. Join the group that owns it, or use sudo.") from None
    except msgspec.DecodeError:
        raise control.NotServing(
            f"`treecast serve` in {folder} gave no answer. If it was upgraded, restart it."
        ) from None
    except TimeoutError:
        raise control.NotServing(
            f"`treecast serve` in {folder} gave no answer in {REPLY_SECONDS} s, but may still do this. See its log."
        ) from None
    except OSError:
        if not os.path.exists(folder / COORDINATOR.settings_file):
            raise control.NotServing(
                f"{folder} is not a coordinator's folder. Give that, or make one with `treecast init --host HOST`."
            ) from None
        raise control.NotServing(
            f"`treecast serve` is not running in {folder}. Start it, or give its folder."
        ) from None
