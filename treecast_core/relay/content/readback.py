"""Hashes a model from the disk while it arrives, so that little of that work is left when the last chunk comes.

What has been hashed could still change on disk. So a CRC is taken beside the hash, and again at the end, which is
several times quicker. It need only catch accidents: whoever can write a partial model can write a finished one too.
"""

import zlib
from hashlib import sha256

from treecast_core.relay.content.manifest import model_sha256
from treecast_core.relay.content.sources import Stream


class Readback:
    """Its methods block, and must not overlap."""

    def __init__(self) -> None:
        self.hashed_bytes = self._crc = 0
        self._sha256 = sha256()

    def advance(self, stream: Stream, end: int) -> None:
        for block in stream.blocks(self.hashed_bytes, end):
            self._sha256.update(block)
            self._crc = zlib.crc32(block, self._crc)
            self.hashed_bytes += len(block)

    def finish(self, stream: Stream, size: int) -> bytes | None:
        """The model's hash, or None if it has changed under us."""
        crc = 0
        for block in stream.blocks(0, self.hashed_bytes):
            crc = zlib.crc32(block, crc)
        if crc != self._crc:
            return None
        self.advance(stream, size)
        return model_sha256(self._sha256.digest(), stream.manifest)
