"""Turns coded chunks back into the file's bytes, and keeps track of which codings work on this device."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import coding
from treecast_core.relay.content.chunk_file import FindBase
from treecast_core.relay.wire.frames import Chunk
from treecast_core.system.worker import Worker


class Failure(Enum):
    BAD_CHUNK = auto()  # No honest sender makes these bytes.
    BAD_CODING = auto()  # A damaged base, at either end, would explain it.


class Decoder:
    def __init__(
        self, config: RoundConfig, is_genuine: Callable[[int, bytes], bool], find_base: FindBase, worker: Worker
    ) -> None:
        self.refused: set[bytes] = set()
        self._config, self._is_genuine, self._find_base = config, is_genuine, find_base
        self._worker = worker
        self._codings: dict[bytes, Coding] = {}
        self._base_paths: dict[bytes, Path | None] = {}

    def allow(self, offered: Coding) -> None:
        self._codings[offered.tag] = offered
        base_path = self._base_paths[offered.tag] = self._find_base(offered.base)
        if offered.id not in coding.KNOWN_CODINGS or (offered.base and not base_path):
            self.refused.add(offered.tag)

    def refuse(self, tag: bytes) -> Coding:
        self.refused.add(tag)
        return self._codings[tag]

    def submit(self, frames: Sequence[Chunk], on_decoded: Callable[[list[bytes | Failure]], None]) -> None:
        """Calls back with each chunk's verified bytes. Reading the base and decoding happen on the worker's thread."""
        self._worker.submit(lambda: self._decode_all(frames), on_decoded)

    def _decode_all(self, frames: Sequence[Chunk]) -> list[bytes | Failure]:
        bases: dict[bytes, int] = {}
        try:
            for frame in frames:
                if frame.coding not in bases and (path := self._base_paths.get(frame.coding)):
                    with suppress(OSError):
                        bases[frame.coding] = os.open(path, os.O_RDONLY)
            return [self._decode(frame, bases.get(frame.coding)) for frame in frames]
        finally:
            for fd in bases.values():
                os.close(fd)

    def _decode(self, frame: Chunk, base_fd: int | None) -> bytes | Failure:
        offset, length = frame.index * self._config.chunk_size, self._config.chunk_length(frame.index)
        how = self._codings.get(frame.coding)
        if not how or len(frame.data) >= length:  # A chunk that coding does not shrink travels raw.
            return Failure.BAD_CHUNK
        if how.base and base_fd is None:
            return Failure.BAD_CODING
        try:
            base = None if base_fd is None else coding.read_base(base_fd, how, offset, length)
            data = coding.decode(frame.data, length, how.width, base)
        except Untrusted:
            return Failure.BAD_CHUNK
        except OSError:
            return Failure.BAD_CODING
        if self._is_genuine(frame.index, data):
            return data
        return Failure.BAD_CODING if how.base else Failure.BAD_CHUNK
