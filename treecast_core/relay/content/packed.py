"""A model in one file, as the coordinator keeps it. For a folder that is its stream."""

from functools import cached_property

from treecast_core.relay.content.manifest import Manifest, Span
from treecast_core.relay.content.sources import WHOLE, Source


class Packed:
    """It reads as a whole, and a folder also file by file."""

    def __init__(self, whole: Source, size: int, manifest: Manifest | None = None) -> None:
        self._whole, self.size, self.manifest = whole, size, manifest

    @cached_property
    def files(self) -> dict[bytes, Span]:
        """Those that are not empty."""
        return {span.path: span for span in self.manifest.spans()} if self.manifest else {}

    def read(self, path: bytes, offset: int, length: int) -> bytes:
        if path == WHOLE:
            return self._whole.read(WHOLE, offset, length)
        if not (span := self.files.get(path)) or offset >= span.length:
            return b""
        return self._whole.read(WHOLE, span.stream_offset + offset, min(length, span.length - offset))

    def member(self, path: bytes) -> "Packed":
        """One of a folder's files, as a model of its own."""
        return Packed(_Member(self, path), self.files[path].length)


class _Member:
    def __init__(self, folder: Packed, path: bytes) -> None:
        self._folder, self._path = folder, path

    def read(self, path: bytes, offset: int, length: int) -> bytes:
        return self._folder.read(self._path, offset, length)
