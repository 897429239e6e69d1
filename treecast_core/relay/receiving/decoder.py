"""Turns coded chunks back into the file's bytes, and keeps track of which codings work on this device."""

import asyncio
from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import coding
from treecast_core.relay.content.chunk_file import FindBase
from treecast_core.relay.wire.frames import Chunk


class Failure(Enum):
    BAD_CHUNK = auto()  # No honest sender makes these bytes.
    BAD_CODING = auto()  # A damaged base, at either end, would explain it.


class Decoder:
    def __init__(self, config: RoundConfig, is_genuine: Callable[[int, bytes], bool], find_base: FindBase) -> None:
        self.refused: set[bytes] = set()
        self._config, self._is_genuine, self._find_base = config, is_genuine, find_base
        self._codings: dict[bytes, Coding] = {}

    def allow(self, offered: Coding) -> None:
        self._codings[offered.tag] = offered
        if offered.id not in coding.KNOWN_CODINGS or (offered.base and not self._find_base(offered.base)):
            self.refused.add(offered.tag)

    def refuse(self, tag: bytes) -> Coding:
        self.refused.add(tag)
        return self._codings[tag]

    async def decode(self, frames: Sequence[Chunk]) -> list[bytes | Failure]:
        """Each chunk's verified bytes. Reading the base and decoding happen on another thread."""
        bases = {how.base: self._find_base(how.base) for how in self._codings.values() if how.base}
        return await asyncio.to_thread(lambda: [self._decode(frame, bases) for frame in frames])

    def _decode(self, frame: Chunk, bases: dict[bytes, Path | None]) -> bytes | Failure:
        offset, length = frame.index * self._config.chunk_size, self._config.chunk_length(frame.index)
        how = self._codings.get(frame.coding)
        if not how or len(frame.data) >= length:  # A chunk that coding does not shrink travels raw.
            return Failure.BAD_CHUNK
        try:
            base = None
            if how.base:
                if not (path := bases.get(how.base)):
                    return Failure.BAD_CODING
                with path.open("rb", buffering=0) as file:
                    base = coding.read_base(file.fileno(), how, offset, length)
            data = coding.decode(frame.data, length, how.width, base)
        except Untrusted:
            return Failure.BAD_CHUNK
        except OSError:
            return Failure.BAD_CODING
        if self._is_genuine(frame.index, data):
            return data
        return Failure.BAD_CODING if how.base else Failure.BAD_CHUNK
