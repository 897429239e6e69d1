"""How commands and the Python API talk to `serve`: one request and one reply on a Unix socket in its folder."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.protocol.names import DEFAULT_CHANNEL

SOCKET_FILE = "control.sock"
MAX_REQUEST_BYTES = 16 << 20
REPLY_SECONDS = 30


class Selection(msgspec.Struct, frozen=True):
    """The devices with any of these ids, at any of these sites, and with all of these labels. Empty means no test."""

    ids: frozenset[str] = frozenset()
    sites: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()

    def matches(self, device: str, site: str, labels: list[str]) -> bool:
        is_named, is_there = not self.ids or device in self.ids, not self.sites or site in self.sites
        return is_named and is_there and self.labels.issubset(labels)

    def covers(self, other: "Selection") -> bool:
        """Whether it matches every device that the other ever could."""
        pairs = (self.ids, other.ids), (self.sites, other.sites)
        return self.labels <= other.labels and all(not ours or (theirs and theirs <= ours) for ours, theirs in pairs)


class Publish(msgspec.Struct, tag=True):
    """The open file travels beside it, so `serve` needs no right to read the user's folders.

    For a folder, that is a pipe that brings its stream.
    """

    name: str
    selection: Selection = Selection()
    sample: int | None = None
    seed: int | None = None
    topology: Literal["striped", "binary"] = "striped"
    at_least: int = 0  # A quorum that could never be met is refused before the round starts.
    dry_run: bool = False
    channel: str = DEFAULT_CHANNEL
    standing: bool = False
    metadata: bytes = b""
    expires: Annotated[float, msgspec.Meta(gt=0, le=1e10)] | None = None
    manifest: bytes = b""


class Started(msgspec.Struct):
    round: int
    sha256: str
    size: int
    recipients: int
    notes: list[str]
    expected_seconds: float
    limit: str
    trees: list[dict[str, str]]  # Only in a dry run.


class Watch(msgspec.Struct, tag=True):
    """Answered as soon as `until` devices hold the file, or after `seconds`."""

    round: int
    until: int = 0
    seconds: float = 0
    names: bool = False


class RoundProgress(msgspec.Struct):
    round: int
    delivered: int
    hopeful: int  # Those that may still get it without anyone's help.
    on_trial: int  # Those whose `accept_model` is at work.
    verified_bytes: int
    wire_bytes: int
    saved_bytes: int
    delivered_ids: list[str]
    missing: dict[str, str]


class Cancel(msgspec.Struct, tag=True):
    round: int | None = None
    channel: str | None = None


class RemoveChannel(msgspec.Struct, tag=True):
    channel: str


class Describe(msgspec.Struct, tag=True):
    channel: str | None = None  # Only this one.


class Reload(msgspec.Struct, tag=True):
    """The folder has changed. The answer is whether the broker has taken that in too."""


class Flush(msgspec.Struct, tag=True):
    """The registry is about to be read."""


class Holding(msgspec.Struct):
    """One device in one channel."""

    round: int | None = None
    sha256: str | None = None
    target: int | None = None
    missed: int = 0

    @property
    def is_behind(self) -> bool:
        return (self.target or 0) > (self.round or 0)


class DeviceView(msgspec.Struct):
    """`round`, `sha256`, `target` and `missed` are of the channel that was asked for, or of the default one."""

    id: str
    online: bool
    round: int | None
    sha256: str | None
    target: int | None
    missed: int
    site: str | None
    labels: list[str]
    metered: bool
    address: str | None
    reachable: bool | None
    up_mbit: float | None
    down_mbit: float | None
    problem: str | None
    version: str | None
    last_seen: float | None  # In seconds since 1970.
    channels: dict[str, Holding]


class ChannelView(msgspec.Struct):
    round: int
    standing: list[int]
    devices: int = 0
    behind: int = 0


class FleetView(msgspec.Struct):
    round: int | None
    devices: list[DeviceView]
    revoked: list[str]
    up_mbit: float | None
    notes: list[str]
    channels: dict[str, ChannelView]


Request = Publish | Watch | Cancel | RemoveChannel | Describe | Reload | Flush


class Reply(msgspec.Struct):
    value: Any = None
    error: str = ""
    is_usage_error: bool = False


class NotServing(TreecastError):
    pass


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A socket's path may be 107 bytes long at most, so we name the folder by an open handle."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET_FILE}"
    finally:
        os.close(fd)


T = TypeVar("T")


def call(
    folder: Path, request: Request, answer: type[T], files: Sequence[int] = (), feed: Callable[[], None] | None = None
) -> T:
    """`feed` runs between the request and the reply."""
    try:
        with socket.socket(socket.AF_UNIX) as sock, socket_path(folder) as path:
            sock.connect(path)
            sock.settimeout(None if files else REPLY_SECONDS)  # Copying a file takes as long as it takes.
            socket.send_fds(sock, [b"\0"], files)
            sock.sendall(msgspec.msgpack.encode(request))
            sock.shutdown(socket.SHUT_WR)
            if feed:
                feed()
            with sock.makefile("rb") as stream:
                reply = msgspec.msgpack.decode(stream.read(), type=Reply)
    except PermissionError as error:
        raise UsageError(f"Cannot use {folder}: {reason(error)}. Join the group that owns it, or use sudo.") from None
    except (OSError, msgspec.DecodeError):
        raise NotServing(f"`treecast serve` is not running in {folder}. Start it, or give its folder.") from None
    if reply.error:
        raise (UsageError if reply.is_usage_error else TreecastError)(reply.error)
    return msgspec.convert(reply.value, answer)


def notify(folder: Path, request: Reload | Flush) -> bool:
    """A `serve` that is not running finds the change when it starts."""
    try:
        return call(folder, request, bool)
    except NotServing:
        return False
