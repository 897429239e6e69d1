"""A reply that travels as it is: each chunk coded against the round's model, behind a checksum of its bytes."""

import zlib

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding
from treecast_core.relay.content import coding
from treecast_core.relay.content.sources import Source, Stream

CHUNK_BYTES = 64 << 10
RAW, CODED = b"r", b"c"
HEAD_BYTES = 5


def _base(how: Coding, model: Source | None, offset: int, length: int) -> bytes | None:
    return Stream(model).read_as_base(how, offset, length) if model and how.base else None


def encode(chunk: bytes, offset: int, how: Coding | None, model: Source | None) -> bytes:
    coded = coding.encode(chunk, how.width, _base(how, model, offset, len(chunk))) if how else chunk
    return zlib.crc32(chunk).to_bytes(4) + (CODED + coded if len(coded) < len(chunk) else RAW + chunk)


def decode(data: bytes, offset: int, length: int, how: Coding | None, model: Source | None) -> bytes:
    chunk = data[HEAD_BYTES:]
    if how and data[4:HEAD_BYTES] == CODED:
        chunk = coding.decode(chunk, length, how.width, _base(how, model, offset, length))
    if len(chunk) != length or zlib.crc32(chunk).to_bytes(4) != data[:4]:
        raise Untrusted("a chunk does not match its checksum")
    return chunk
