"""The coordinator's own copies of published files, named by their hash. Methods that use the disk block."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from coordinator.planning import alignment
from coordinator.planning.alignment import Option
from treecast_core.errors import TreecastError, UsageError, is_disk_full, reason
from treecast_core.protocol.messages import MAX_FILE_BYTES
from treecast_core.relay.content import chunks
from treecast_core.system.files import sync

HEADROOM_BYTES = 512 << 10  # The registry needs this much to record a round.


@dataclass(frozen=True)
class FileProfile:
    size: int
    chunk_size: int
    options: list[Option]


@dataclass(frozen=True)
class Snapshot:
    profile: FileProfile
    digests: chunks.Digests
    scratch: Path | None  # Until it is kept.


class NoRoom(TreecastError):
    pass


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "models"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for leftover in self._folder.glob("new-*"):
            leftover.unlink()
        self._present = frozenset(bytes.fromhex(path.name) for path in self._folder.glob("[0-9a-f]" * 64))
        self._damaged: dict[bytes, str] = {}

    def __contains__(self, sha256: object) -> bool:
        return sha256 in self._present and sha256 not in self._damaged

    def path(self, sha256: bytes) -> Path:
        return self._folder / sha256.hex()

    def find(self, sha256: bytes) -> Path | None:
        return self.path(sha256) if sha256 in self else None

    def mark_damaged(self, sha256: bytes, why: str) -> None:
        self._damaged[sha256] = why

    def problem(self, sha256: bytes) -> str:
        """Why that file cannot be served, or nothing."""
        if why := self._damaged.get(sha256):
            return f"the coordinator's copy of the file is damaged ({why}); publish it again"
        return "" if sha256 in self._present else "the coordinator no longer has the file; publish it again"

    def has_room(self, size: int, without: Iterable[bytes] = ()) -> bool:
        freed = sum(path.stat().st_size for path in map(self.path, without) if path.exists())
        return shutil.disk_usage(self._folder).free + freed >= size + HEADROOM_BYTES

    def profile(self, fd: int, bases: Iterable[bytes]) -> FileProfile:
        if (size := os.fstat(fd).st_size) > MAX_FILE_BYTES:
            raise UsageError(f"The file is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        with ExitStack() as files:
            opened = {}
            for base in bases:
                with suppress(OSError):  # A lost base costs only time.
                    opened[base] = files.enter_context(self.path(base).open("rb")).fileno()
            options = alignment.options(fd, opened)
        return FileProfile(size, chunks.choose_chunk_size(size, coded=bool(options)), options)

    def take(self, fd: int, bases: Iterable[bytes]) -> Snapshot:
        before = _version(fd)
        profile = self.profile(fd, bases)
        with ExitStack() as undo:
            try:
                if not self.has_room(profile.size):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                copy_fd, name = tempfile.mkstemp(dir=self._folder, prefix="new-")
                undo.callback(os.unlink, name)
                with open(copy_fd, "wb") as copy, open(fd, "rb", closefd=False) as source:
                    source.seek(0)
                    digests = chunks.digest(source, profile.chunk_size, copy.write)
                    copied = copy.tell()
                sync(Path(name))
            except OSError as error:
                cause = f"Cannot copy the file into {self._folder}: {reason(error)}."
                if is_disk_full(error):
                    raise NoRoom(cause) from None
                raise TreecastError(f"{cause} Check that disk, then publish again.") from None
            if _version(fd) != before or copied != profile.size:
                raise TreecastError("The file changed while it was read. Publish it again once it is whole.")
            undo.pop_all()
        return Snapshot(profile, digests, Path(name))

    def keep(self, snapshot: Snapshot) -> None:
        if snapshot.scratch:
            snapshot.scratch.replace(self.path(snapshot.digests.file))
            sync(self._folder)
            self._present |= {snapshot.digests.file}
            self._damaged.pop(snapshot.digests.file, None)

    def keep_only(self, wanted: Set[bytes]) -> bool:
        """Deletes the others, and damaged ones. Returns whether there were any."""
        unwanted = {sha256 for sha256 in self._present if sha256 not in wanted or sha256 in self._damaged}
        self._present -= unwanted
        for sha256 in unwanted:
            self.path(sha256).unlink(missing_ok=True)
        for sha256 in set(self._damaged) - wanted:
            del self._damaged[sha256]
        return bool(unwanted)


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
