"""A folder's list of entries, and where each file's bytes lie in the one stream that the folder travels as. Pure.

Files follow each other in the list's order, each from a multiple of eight bytes, so that numbers stay aligned. Eight
zero bytes end the stream, so even an empty folder has a chunk.
"""

import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from enum import IntEnum
from hashlib import sha256
from itertools import accumulate
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import MAX_FILE_BYTES, MAX_MANIFEST_BYTES
from treecast_core.protocol.names import is_file_name

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_PATH_BYTES = 1024
ALIGNMENT = 8

# Paths with a zero byte after each, kinds, and sizes. Columns compress better than rows.
Columns = tuple[
    bytes, bytes, Annotated[list[Annotated[int, Meta(ge=0, le=MAX_FILE_BYTES)]], Meta(max_length=MAX_ENTRIES)]
]


class EntryKind(IntEnum):
    FOLDER = 0
    FILE = 1
    EXECUTABLE = 2


class Entry(NamedTuple):
    path: bytes
    kind: int
    size: int = 0


class Span(NamedTuple):
    """A stretch of the stream that lies in one file."""

    path: bytes
    file_offset: int
    stream_offset: int
    length: int


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Manifest:
    """It keeps columns, as an object for each of many entries would fill a small device's memory."""

    def __init__(self, compressed: bytes) -> None:
        """Raises Untrusted unless every path stays inside the folder."""
        inflater = zlib.decompressobj()
        try:
            raw = inflater.decompress(compressed, MAX_MANIFEST_BYTES)
            if not inflater.eof or inflater.unused_data:
                raise Untrusted("the manifest is too long, or is not whole")
            self._paths, self._kinds, sizes = msgspec.msgpack.decode(raw, type=Columns)
            paths = self._paths.split(b"\0", len(sizes))
            if paths.pop() or not len(paths) == len(self._kinds) == len(sizes):
                raise Untrusted("the manifest's columns differ in length")
            _check(map(Entry, paths, self._kinds, sizes))
        except (zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Untrusted(f"the manifest is malformed: {error}") from None
        self.compressed, self.sha256 = compressed, sha256(raw).digest()
        self._path_starts = array("I", accumulate((len(path) + 1 for path in paths), initial=0))
        self._sizes, self.count = array("Q", sizes), len(sizes)
        self._starts = array("Q", accumulate(map(padded, sizes), initial=0))
        self.size: int = self._starts[-1] + ALIGNMENT

    @staticmethod
    def encode(entries: list[Entry]) -> bytes:
        """Before compression. A folder comes before what is in it."""
        paths = b"".join(entry.path + b"\0" for entry in entries)
        return msgspec.msgpack.encode(
            (paths, bytes(entry.kind for entry in entries), [entry.size for entry in entries])
        )

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry, map(self._path, range(self.count)), self._kinds, self._sizes)

    def _path(self, index: int) -> bytes:
        return self._paths[self._path_starts[index] : self._path_starts[index + 1] - 1]

    def spans(self, offset: int = 0, length: int = MAX_FILE_BYTES) -> Iterator[Span]:
        """The files' parts within this stretch of the stream. The rest of it is zeros."""
        for index in range(bisect_right(self._starts, offset) - 1, self.count):
            if (start := self._starts[index]) >= offset + length:
                return
            first, end = max(start, offset), min(start + self._sizes[index], offset + length)
            if first < end:
                yield Span(self._path(index), first - start, first, end - first)


def _check(entries: Iterable[Entry]) -> None:
    kinds = {b"": int(EntryKind.FOLDER)}
    for path, kind, size in entries:
        parent, _, name = path.rpartition(b"/")
        is_inside = kinds.get(parent) == EntryKind.FOLDER and is_file_name(name.decode()) and not path.startswith(b"/")
        if not is_inside or path in kinds or len(path) > MAX_PATH_BYTES or path.count(b"/") >= MAX_DEPTH:
            raise Untrusted(f"the manifest names {path[:80]!r}, which is no path of its own inside the folder")
        if kind > EntryKind.EXECUTABLE or (kind == EntryKind.FOLDER and size):
            raise Untrusted(f"the manifest's entry for {path[:80]!r} is neither a file nor a folder")
        kinds[path] = kind


def model_sha256(stream_sha256: bytes, manifest: Manifest | None) -> bytes:
    """A file's hash is that of its bytes. A folder's covers its names and kinds too."""
    return stream_sha256 if manifest is None else sha256(stream_sha256 + manifest.sha256).digest()
