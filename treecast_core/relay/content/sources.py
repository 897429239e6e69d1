"""Reads and hashes a model's bytes, whether it is a file, a folder, or a folder's stream in one file."""

import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from treecast_core.errors import is_shortage
from treecast_core.protocol.messages import Coding
from treecast_core.relay.content.manifest import Manifest, model_sha256

WHOLE = b""  # In place of a path within the model: the model's one file.
BLOCK_BYTES = 256 << 10


class Source(Protocol):
    def read(self, path: bytes, offset: int, length: int) -> bytes:
        """Fewer bytes at the file's end, and none if the folder has no such file."""


FindBase = Callable[[bytes], Source | None]


class OnDisk:
    """A model's file or folder. It keeps nothing open, so a folder costs no more descriptors than a file."""

    def __init__(self, root: Path) -> None:
        self._root = os.fsencode(root)

    def read(self, path: bytes, offset: int, length: int) -> bytes:
        try:
            fd = os.open(self._root + b"/" + path if path else self._root, os.O_RDONLY)
            try:
                return os.pread(fd, length, offset)
            finally:
                os.close(fd)
        except OSError as error:
            if path and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
                return b""
            raise


class OpenFile:
    """A file that was opened by someone with the right to, or that may be deleted while it is read."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self, path: bytes, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, offset)


@dataclass(frozen=True)
class Stream:
    """A source's bytes in the order of a manifest, or with none, those of its one file.

    The manifest may be another model's. So a base lines up file by file, wherever those files lay in its own stream.
    """

    source: Source
    manifest: Manifest | None = None

    def read(self, offset: int, length: int, shift: int = 0) -> bytes:
        """What is not there reads as zeros. `shift` moves the reading within each file."""
        if self.manifest is None:
            return self._read_file(WHOLE, offset + shift, length)
        data = bytearray(length)
        for path, file_offset, stream_offset, count in self.manifest.spans(offset, length):
            at = stream_offset - offset
            data[at : at + count] = self._read_file(path, file_offset + shift, count)
        return bytes(data)

    def _read_file(self, path: bytes, offset: int, length: int) -> bytes:
        before = min(length, max(0, -offset))
        return (bytes(before) + self.source.read(path, max(0, offset), length - before)).ljust(length, b"\0")

    def blocks(self, start: int, end: int, length: int = BLOCK_BYTES) -> Iterator[bytes]:
        return (self.read(offset, min(length, end - offset)) for offset in range(start, end, length))

    def read_as_base(self, coding: Coding, offset: int, length: int) -> bytes:
        """The bytes that line up with the model's at `offset`."""
        parts, end, shift = [], offset + length, 0
        for start, next_shift in coding.shifts:
            if offset < start < end:
                parts.append(self.read(offset, start - offset, shift))
                offset = start
            if start <= offset:
                shift = next_shift
        return b"".join([*parts, self.read(offset, end - offset, shift)])


def blocks(path: Path, manifest: Manifest | None, length: int = BLOCK_BYTES) -> Iterator[bytes]:
    """All of a file, or of a folder's stream."""
    if manifest is not None and path.is_dir():
        yield from Stream(OnDisk(path), manifest).blocks(0, manifest.size, length)
        return
    with path.open("rb") as file:
        while block := file.read(length):
            yield block


def hash_model(path: Path, manifest: Manifest | None) -> bytes:
    digest = sha256()
    for block in blocks(path, manifest):
        digest.update(block)
    return model_sha256(digest.digest(), manifest)


def is_damaged(path: Path, expected: bytes, find_manifest: Callable[[], Manifest | None]) -> bool:
    """Reads the disk itself, since a copy in the kernel's cache would hide rot.

    Raises OSError if the process is too short of something to tell.
    """
    try:
        manifest = find_manifest()
        spans = manifest.spans() if manifest is not None and path.is_dir() else None
        for each in [path] if spans is None else (path / os.fsdecode(span.path) for span in spans):
            with each.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hash_model(path, manifest) != expected
    except OSError as error:
        if is_shortage(error):
            raise
        return True
