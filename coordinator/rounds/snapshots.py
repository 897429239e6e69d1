"""The coordinator's own copies of published models, named by their hash. Methods that use the disk block.

A folder is kept as its stream, with its manifest beside it.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from treecast_core.errors import TreecastError, UsageError, is_disk_full, reason
from treecast_core.protocol.messages import MAX_FILE_BYTES
from treecast_core.relay.content import alignment, chunks, folders, sources
from treecast_core.relay.content.alignment import Option
from treecast_core.relay.content.manifest import Manifest
from treecast_core.relay.content.packed import Packed
from treecast_core.relay.content.sources import OpenFile
from treecast_core.system.files import sync, write_atomically

FOLDER = "models"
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
    manifest: Manifest | None = None


class NoRoom(TreecastError):
    pass


def is_kept(folder: Path, sha256: bytes) -> bool:
    return (folder / FOLDER / sha256.hex()).exists()


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / FOLDER
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for leftover in self._folder.glob("new-*"):
            leftover.unlink()
        self._present = frozenset(bytes.fromhex(path.name) for path in self._folder.glob("[0-9a-f]" * 64))
        self._damaged: dict[bytes, str] = {}
        self._opened: dict[bytes, Packed] = {}

    def __contains__(self, sha256: object) -> bool:
        return sha256 in self._present and sha256 not in self._damaged

    def path(self, sha256: bytes) -> Path:
        return self._folder / sha256.hex()

    def _manifest_path(self, sha256: bytes) -> Path:
        return self.path(sha256).with_suffix(".manifest")

    def _read_manifest(self, sha256: bytes) -> Manifest | None:
        return folders.read_manifest(path) if (path := self._manifest_path(sha256)).exists() else None

    def available(self) -> set[bytes]:
        return {sha256 for sha256 in self._present if sha256 in self}

    def open(self, sha256: bytes) -> Packed:
        """It reads a folder's manifest the first time, and so may raise OSError."""
        if sha256 not in self._opened:
            path, manifest = self.path(sha256), self._read_manifest(sha256)
            self._opened[sha256] = Packed(sources.OnDisk(path), path.stat().st_size, manifest)
        return self._opened[sha256]

    def find(self, sha256: bytes) -> Packed | None:
        with suppress(OSError):  # A lost base costs only time.
            return self.open(sha256) if sha256 in self else None
        return None

    @contextmanager
    def pinned(self, sha256: bytes) -> Iterator[Packed | None]:
        """It stays readable even if it is deleted meanwhile."""
        if not (model := self.find(sha256)):
            yield None
            return
        with self.path(sha256).open("rb") as file:
            yield Packed(OpenFile(file.fileno()), model.size, model.manifest)

    def temporary_file(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._folder, prefix="new-")

    def has_rotted(self, sha256: bytes) -> bool:
        return sources.is_damaged(self.path(sha256), sha256, partial(self._read_manifest, sha256))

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

    def profile(self, fd: int, manifest: Manifest | None, bases: Iterable[bytes]) -> FileProfile:
        """With a manifest, `fd` is a pipe that brings the folder's stream, as in the next."""
        if manifest is None:
            return self._profile(fd, None, bases)
        with self._scratch(manifest.size) as (copy, path):
            _spool(fd, manifest, copy)
            profile = self._profile(copy.fileno(), manifest, bases)
        path.unlink()
        return profile

    def take(self, fd: int, manifest: Manifest | None, bases: Iterable[bytes]) -> Snapshot:
        if manifest is not None:
            with self._scratch(manifest.size) as (copy, path):
                _spool(fd, manifest, copy)
                profile = self._profile(copy.fileno(), manifest, bases)
                return Snapshot(profile, chunks.digest_model(path, profile.chunk_size, manifest), path, manifest)
        before, profile = _version(fd), self._profile(fd, None, bases)
        with self._scratch(profile.size) as (copy, path):
            digests = chunks.digest(_copying(fd, copy, chunks.block_bytes(profile.chunk_size)), profile.chunk_size)
            if _version(fd) != before or copy.tell() != profile.size:
                raise TreecastError("The file changed while it was read. Publish it again once it is whole.")
            return Snapshot(profile, digests, path)

    def _profile(self, fd: int, manifest: Manifest | None, bases: Iterable[bytes]) -> FileProfile:
        if (size := os.fstat(fd).st_size) > MAX_FILE_BYTES:
            raise UsageError(f"The file is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        with ExitStack() as files:
            opened = {}
            for base in bases:
                with suppress(OSError):  # A lost base costs only time.
                    base_fd = files.enter_context(self.path(base).open("rb")).fileno()
                    opened[base] = Packed(OpenFile(base_fd), os.fstat(base_fd).st_size, self._read_manifest(base))
            options = alignment.options(Packed(OpenFile(fd), size, manifest), opened)
        return FileProfile(size, chunks.choose_chunk_size(size, coded=bool(options)), options)

    @contextmanager
    def _scratch(self, size: int) -> Iterator[tuple[BinaryIO, Path]]:
        """A new file for that many bytes. It is flushed at the end, or deleted if anything fails."""
        with ExitStack() as undo:
            try:
                if not self.has_room(size):
                    raise NoRoom(f"Cannot copy the model into {self._folder}: {os.strerror(errno.ENOSPC)}.")
                fd, name = tempfile.mkstemp(dir=self._folder, prefix="new-")
                undo.callback(os.unlink, name)
                with open(fd, "w+b") as copy:
                    yield copy, Path(name)
                sync(Path(name))
            except OSError as error:
                cause = f"Cannot copy the model into {self._folder}: {reason(error)}."
                if is_disk_full(error):
                    raise NoRoom(cause) from None
                raise TreecastError(f"{cause} Check that disk, then publish again.") from None
            undo.pop_all()

    def keep(self, snapshot: Snapshot) -> None:
        if snapshot.scratch:
            if snapshot.manifest:
                write_atomically(self._manifest_path(snapshot.digests.file), snapshot.manifest.compressed)
            snapshot.scratch.replace(self.path(snapshot.digests.file))
            sync(self._folder)
            self._present |= {snapshot.digests.file}
            self._damaged.pop(snapshot.digests.file, None)
            self._opened.pop(snapshot.digests.file, None)

    def keep_only(self, wanted: Set[bytes]) -> bool:
        """Deletes the others, and damaged ones. Returns whether there were any."""
        unwanted = {sha256 for sha256 in self._present if sha256 not in wanted or sha256 in self._damaged}
        self._present -= unwanted
        for sha256 in unwanted:
            self._opened.pop(sha256, None)
            self.path(sha256).unlink(missing_ok=True)
            self._manifest_path(sha256).unlink(missing_ok=True)
        for sha256 in set(self._damaged) - wanted:
            del self._damaged[sha256]
        return bool(unwanted)


def _copying(fd: int, copy: BinaryIO, block_bytes: int) -> Iterator[bytes]:
    with open(fd, "rb", closefd=False) as source:
        source.seek(0)
        while block := source.read(block_bytes):
            copy.write(block)
            yield block


def _spool(pipe: int, manifest: Manifest, copy: BinaryIO) -> None:
    with open(pipe, "rb", closefd=False) as source:
        shutil.copyfileobj(source, copy)
    copy.flush()
    if copy.tell() != manifest.size:
        raise TreecastError("The folder did not arrive whole. Check the coordinator's free space, and publish again.")


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
