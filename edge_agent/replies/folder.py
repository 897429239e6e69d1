"""How replies lie on disk, for the trainers that leave them and the agent that sends them.

A reply is `replies/ROUND-SHA256`, named as its model's folder is: its bytes, a note, and the note's length. Once it
is no longer wanted an empty file takes its place, so that a round has one reply at most. A trainer may be hostile, so
the agent follows no link here.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from edge_agent.storage.layout import FOLDER_NAME, folder_name, names_in
from treecast_core.protocol.messages import Name
from treecast_core.relay.wire.frames import Notice
from treecast_core.system.files import SHARED, remove, set_mode

BELL = ".bell"
DRAFT_PREFIX = ".new-"
OPEN_TO_GROUP = 0o770
MAX_NOTE_BYTES = 2 << 20
LENGTH_BYTES = 4


class Note(msgspec.Struct, frozen=True):
    channel: Name
    notice: Notice
    survey: bytes = b""
    layout: bytes = b""
    checksums: list[int] = []

    def encode(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return data + len(data).to_bytes(LENGTH_BYTES)


def round_of(name: str) -> int:
    """0 if it is not a reply's name."""
    return int(found[1]) if (found := FOLDER_NAME.fullmatch(name)) else 0


def make(folder: Path) -> None:
    """Trainers are in the agent's group."""
    folder.mkdir(exist_ok=True)
    if folder.stat().st_uid == os.geteuid():
        set_mode(folder, OPEN_TO_GROUP)


@contextmanager
def opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        yield fd
    finally:
        os.close(fd)


def read_note(path: Path) -> Note | None:
    """None for a reply that has been deleted. Raises OSError for anything else that is not a reply."""
    with opened(path) as fd:
        if not (size := os.fstat(fd).st_size):
            return None
        length = min(MAX_NOTE_BYTES, int.from_bytes(os.pread(fd, LENGTH_BYTES, max(0, size - LENGTH_BYTES))))
        start = max(0, size - LENGTH_BYTES - length)
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            note = msgspec.msgpack.decode(os.pread(fd, length, start), type=Note)
            if note.notice.size == start and path.name == folder_name(note.notice.round, note.notice.model):
                return note
    raise OSError(errno.EINVAL, "it is damaged")


def read_bytes(path: Path) -> bytes:
    """Of a reply that is still there. Raises OSError."""
    if not (note := read_note(path)):
        raise FileNotFoundError(errno.ENOENT, "the reply has been deleted")
    with path.open("rb") as file:
        return file.read(note.notice.size)


def replace_with_empty(path: Path) -> None:
    """The empty file keeps the round from getting a second reply. Deleting comes first, for a full disk."""
    remove(path)
    os.close(os.open(path, os.O_CREAT | os.O_EXCL, SHARED))


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(fd)


def clear_drafts(folder: Path) -> None:
    """Those of trainers that were killed. One that lives holds the lock on its draft, from before it writes."""
    for draft in (folder / name for name in names_in(folder) if name.startswith(DRAFT_PREFIX)):
        with suppress(OSError, RecursionError), locked(draft) as is_abandoned:
            if is_abandoned and names_in(draft):
                remove(draft)


def open_bell(folder: Path) -> int:
    """A pipe that becomes readable when a trainer has left a reply."""
    make(folder)
    remove(folder / BELL)
    os.mkfifo(folder / BELL)
    fd = os.open(folder / BELL, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
    if stat.S_ISFIFO(os.fstat(fd).st_mode):
        set_mode(fd, 0o660)
    return fd


def ring(folder: Path) -> None:
    with suppress(OSError):  # An agent that is not listening looks by itself.
        fd = os.open(folder / BELL, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            os.write(fd, b"!")
        finally:
            os.close(fd)
