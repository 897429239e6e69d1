"""The coordinator's own copies of published files, named by their hash. Every method blocks."""

import os
import tempfile
from collections.abc import Iterable, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from coordinator.planning import alignment
from coordinator.planning.alignment import Option
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.protocol.messages import MAX_FILE_BYTES
from treecast_core.relay.content import chunks
from treecast_core.system.files import sync


@dataclass(frozen=True)
class Appraisal:
    size: int
    chunk_size: int
    options: list[Option]


@dataclass(frozen=True)
class Snapshot:
    appraisal: Appraisal
    digests: chunks.Digests
    scratch: Path | None  # Until it is kept.


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "models"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for leftover in self._folder.glob("new-*"):
            leftover.unlink()
        self.present = {bytes.fromhex(path.name) for path in self._folder.glob("[0-9a-f]" * 64)}

    def path(self, sha256: bytes) -> Path:
        return self._folder / sha256.hex()

    def appraise(self, fd: int, bases: Iterable[bytes]) -> Appraisal:
        if (size := os.fstat(fd).st_size) > MAX_FILE_BYTES:
            raise UsageError(f"The file is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        with ExitStack() as files:
            opened = {}
            for base in bases:
                with suppress(OSError):  # A lost base costs only time.
                    opened[base] = files.enter_context(self.path(base).open("rb")).fileno()
            options = alignment.options(fd, opened)
        return Appraisal(size, chunks.choose_chunk_size(size, coded=bool(options)), options)

    def take(self, fd: int, bases: Iterable[bytes]) -> Snapshot:
        before = _version(fd)
        appraisal = self.appraise(fd, bases)
        with ExitStack() as undo:
            try:
                copy_fd, name = tempfile.mkstemp(dir=self._folder, prefix="new-")
                undo.callback(os.unlink, name)
                with open(copy_fd, "wb") as copy, open(fd, "rb", closefd=False) as source:
                    source.seek(0)
                    digests = chunks.digest(source, appraisal.chunk_size, copy.write)
                    copied = copy.tell()
                sync(Path(name))
            except OSError as error:
                raise TreecastError(
                    f"Cannot copy the file into {self._folder}: {reason(error)}. Make room there, then publish again."
                ) from None
            if _version(fd) != before or copied != appraisal.size:
                raise TreecastError("The file changed while it was read. Publish it again once it is whole.")
            undo.pop_all()
        return Snapshot(appraisal, digests, Path(name))

    def keep(self, snapshot: Snapshot) -> None:
        if snapshot.scratch:
            snapshot.scratch.replace(self.path(snapshot.digests.file))
            sync(self._folder)
            self.present.add(snapshot.digests.file)

    def prune(self, wanted: Set[bytes]) -> None:
        for sha256 in self.present - wanted:
            self.present.discard(sha256)
            self.path(sha256).unlink(missing_ok=True)


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
