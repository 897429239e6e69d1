"""Lossless coding of one chunk, with no knowledge of the file's format.

Subtract the base, sort the bytes into planes (all first bytes of each number, then all second bytes, ...) and give
each plane its own Huffman table. Between rounds the high planes hardly change, so they all but vanish.
"""

import os
import random
import time
import zlib
from bisect import bisect_right
from functools import lru_cache

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding

RAW_DEFLATE = -15


def encode(chunk: bytes, width: int, base: bytes | None = None) -> bytes:
    if base is not None:
        chunk = _bytes(_number(chunk) - _number(base) + _bias(len(chunk)), len(chunk))
    coder = zlib.compressobj(1, zlib.DEFLATED, RAW_DEFLATE, 9, zlib.Z_RLE)
    planes = [coder.compress(chunk[plane::width]) + coder.flush(zlib.Z_BLOCK) for plane in range(width)]
    return b"".join(planes) + coder.flush()


def decode(coded: bytes, length: int, width: int, base: bytes | None = None) -> bytes:
    try:
        planes = zlib.decompressobj(RAW_DEFLATE).decompress(coded, length + 1)
    except zlib.error as error:
        raise Untrusted(f"the chunk does not decode: {error}") from None
    if len(planes) != length:
        raise Untrusted("the chunk decodes to the wrong length")
    chunk, start = bytearray(length), 0
    for plane in range(width):
        end = start + len(range(plane, length, width))
        chunk[plane::width], start = planes[start:end], end
    return bytes(chunk) if base is None else _bytes(_number(chunk) + _number(base) - _bias(length), length)


def _number(data: bytes | bytearray) -> int:
    """A whole chunk as one integer: Python's fastest subtraction short of NumPy."""
    return int.from_bytes(data, "little")


def _bytes(number: int, length: int) -> bytes:
    return number.to_bytes(length + 1, "little", signed=True)[:length]


@lru_cache(maxsize=4)
def _bias(length: int) -> int:
    """Half of each byte's range, so that a small negative difference borrows nothing from the byte above."""
    return _number(b"\x80" * length)


def read_base(fd: int, coding: Coding, offset: int, length: int) -> bytes:
    """The base's bytes that line up with the file's at `offset`. Beyond its ends it reads as zeros."""
    shifts = ((0, 0), *coding.shifts)
    start = offset + shifts[bisect_right(shifts, offset, key=lambda entry: entry[0]) - 1][1]
    before = min(length, max(0, -start))
    return (bytes(before) + os.pread(fd, length - before, max(0, start))).ljust(length, b"\0")


def measure_speed(*, encoding: bool) -> int:
    """Bytes a second that this host codes, to compare with its link."""
    noise = random.Random(0).randbytes(64 << 10)
    base, chunk = noise[: 32 << 10], bytearray(noise[: 32 << 10])
    chunk[::4] = noise[-(8 << 10) :]
    chunk[1::4] = bytes(byte ^ (other & 15) for byte, other in zip(base[1::4], noise[32 << 10 :], strict=False))
    coded, times = encode(bytes(chunk), 4, base), []
    for _ in range(5):
        began = time.perf_counter()
        encode(bytes(chunk), 4, base) if encoding else decode(coded, len(chunk), 4, base)
        times.append(time.perf_counter() - began)
    return int(len(chunk) / min(times))
