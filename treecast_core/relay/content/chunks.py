"""Cutting a file into chunks. A set of chunks is an integer with one bit for each."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from treecast_core.protocol.messages import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from treecast_core.relay.content import sources
from treecast_core.relay.content.manifest import Manifest, model_sha256

HASH_BYTES = 32
MIN_CODED_CHUNK_BYTES = 32 << 10  # Below this, the coder's tables eat into its gain.


def choose_chunk_size(size: int, *, coded: bool = False) -> int:
    """Each hop waits for the hash list and for one chunk, so the wait is least when the two are equally long."""
    balanced = 1 << round(math.log2(max(1, size * HASH_BYTES)) / 2)
    return min(MAX_CHUNK_BYTES, max(MIN_CODED_CHUNK_BYTES if coded else MIN_CHUNK_BYTES, balanced))


@dataclass(frozen=True)
class Digests:
    file: bytes
    chunks: bytes  # The hash list: each chunk's SHA-256, in order.


def block_bytes(chunk_size: int) -> int:
    return MAX_CHUNK_BYTES // chunk_size * chunk_size


def digest(blocks: Iterable[bytes], chunk_size: int, manifest: Manifest | None = None) -> Digests:
    """Each block but the last holds whole chunks. Every byte is hashed twice, so a second core takes one of the two."""
    whole, chunks = sha256(), bytearray()
    with ThreadPoolExecutor(1) as other_core:
        hashing = other_core.submit(whole.update, b"")
        for block in blocks:
            hashing.result()
            hashing, view = other_core.submit(whole.update, block), memoryview(block)
            for start in range(0, len(block), chunk_size):
                chunks += sha256(view[start : start + chunk_size]).digest()
    return Digests(model_sha256(whole.digest(), manifest), bytes(chunks))


def digest_model(path: Path, chunk_size: int, manifest: Manifest | None) -> Digests:
    return digest(sources.blocks(path, manifest, block_bytes(chunk_size)), chunk_size, manifest)


def hash_at(hashes: bytes, index: int) -> bytes:
    return hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]


def everything(count: int) -> int:
    return (1 << count) - 1


def stripe(index: int, stripes: int, count: int) -> int:
    """Chunks are dealt round-robin."""
    return (int(("0" * (stripes - 1) + "1") * (count // stripes + 1), 2) << index) & everything(count)


def members(chunks: int) -> Iterator[int]:
    """In order. It is quick for the first few."""
    while chunks:
        lowest = chunks & -chunks
        yield lowest.bit_length() - 1
        chunks ^= lowest


def set_of(indexes: Iterable[int]) -> int:
    return sum(1 << index for index in indexes)


def to_bitmap(chunks: int) -> bytes:
    return chunks.to_bytes((chunks.bit_length() + 7) // 8, "little")


def from_bitmap(bitmap: bytes) -> int:
    return int.from_bytes(bitmap, "little")
