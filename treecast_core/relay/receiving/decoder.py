"""Turns coded chunks back into the file's bytes, and keeps track of which codings work on this device."""

import os

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, RoundConfig
from treecast_core.relay.content import coding
from treecast_core.relay.host import Host
from treecast_core.relay.wire.frames import Chunk

READ_AHEAD_BYTES = 2 << 20


class Decoder:
    def __init__(self, host: Host, config: RoundConfig) -> None:
        self.refused: set[bytes] = set()
        self._host, self._config = host, config
        self._codings: dict[bytes, Coding] = {}
        self._bases: dict[bytes, int] = {}

    def allow(self, offered: Coding) -> None:
        self._codings[offered.tag] = offered
        if offered.base and not self._open_base(offered.base):
            self.refused.add(offered.tag)

    def _open_base(self, sha256: bytes) -> bool:
        if sha256 not in self._bases and (path := self._host.base_path(sha256)):
            try:
                self._bases[sha256] = os.open(path, os.O_RDONLY)
            except OSError:
                self._host.doubt_base(sha256)
        return sha256 in self._bases

    def decode(self, frame: Chunk) -> bytes | None:
        if not frame.coding:
            return frame.data
        if not (used := self._codings.get(frame.coding)):
            return None
        offset, length = frame.index * self._config.chunk_size, self._config.chunk_length(frame.index)
        try:
            base = None
            if used.base:
                # The kernel reads ahead, so that this read finds its bytes in memory and the loop does not wait.
                os.posix_fadvise(self._bases[used.base], offset, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
                base = coding.read_base(self._bases[used.base], used, offset, length)
            return coding.decode(frame.data, length, used.width, base)
        except (Untrusted, OSError):
            return None

    def give_up(self, tag: bytes) -> bool:
        """A chunk with this tag did not verify. Returns whether an allowed coding may be why."""
        if used := self._codings.get(tag):
            self.refused.add(tag)
            self._host.doubt_base(used.base)
        return used is not None

    def close(self) -> None:
        for fd in self._bases.values():
            os.close(fd)
