"""Turns coded chunks back into the file's bytes, and keeps track of which codings work on this device."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding
from treecast_core.relay.content import coding
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.relay.content.sources import FindBase, Source
from treecast_core.relay.wire.frames import Chunk
from treecast_core.system.worker import Worker


class Failure(Enum):
    BAD_CHUNK = auto()  # No honest sender makes these bytes.
    BAD_CODING = auto()  # A damaged base, at either end, would explain it.


class Decoder:
    def __init__(self, file: ChunkFile, find_base: FindBase, worker: Worker) -> None:
        self.refused: set[bytes] = set()
        self._file, self._find_base, self._worker = file, find_base, worker
        self._codings: dict[bytes, Coding] = {}
        self._bases: dict[bytes, Source | None] = {}

    def allow(self, offered: Coding) -> None:
        self._codings[offered.tag] = offered
        base = self._bases[offered.tag] = self._find_base(offered.base)
        if offered.id not in coding.KNOWN_CODINGS or (offered.base and not base):
            self.refused.add(offered.tag)

    def refuse(self, tag: bytes) -> Coding:
        self.refused.add(tag)
        return self._codings[tag]

    def submit(self, frames: Sequence[Chunk], on_decoded: Callable[[list[bytes | Failure]], None]) -> None:
        """Calls back with each chunk's verified bytes. Reading the base and decoding happen on the worker's thread."""
        self._worker.submit(lambda: [self._decode(frame) for frame in frames], on_decoded)

    def _decode(self, frame: Chunk) -> bytes | Failure:
        length, how = self._file.config.chunk_length(frame.index), self._codings.get(frame.coding)
        if not how or len(frame.data) >= length:  # A chunk that coding does not shrink travels raw.
            return Failure.BAD_CHUNK
        if not (base := self._bases.get(frame.coding)) and how.base:
            return Failure.BAD_CODING
        try:
            data = coding.decode(frame.data, length, how.width, self._file.read_base(frame.index, how, base))
        except Untrusted:
            return Failure.BAD_CHUNK
        except OSError:
            return Failure.BAD_CODING
        if self._file.is_genuine(frame.index, data):
            return data
        return Failure.BAD_CODING if how.base else Failure.BAD_CHUNK
