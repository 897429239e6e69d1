"""Lossless coding of one chunk, with no knowledge of the file's format.

Subtract the base, sort the bytes into planes (all first bytes of each number, then all second bytes, ...) and give
each plane its own Huffman table. Between rounds the high planes hardly change, so they all but vanish. If the
lowest plane follows from the base, a table that foretells it comes last, and the plane holds only the misses.
A chunk that equals its base takes no bytes at all.
"""

import random
import time
import zlib
from collections import Counter
from functools import lru_cache

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import BYTE_PLANES

KNOWN_CODINGS = (BYTE_PLANES,)
RAW_DEFLATE = -15
UNCHANGED = 0x80
TABLE_BYTES = 256
SAMPLES = 100
LONG_RUN = 32  # In a plane with no such run, coding the short ones only spoils the Huffman table.
DRIFT_SHARE = 0.25


def encode(chunk: bytes, width: int, base: bytes | None = None) -> bytes:
    if chunk == base:
        return b""
    if not width:
        return chunk
    chunk = chunk if base is None else _subtract(chunk, base)
    planes = [chunk[plane::width] for plane in range(width)]
    if base and width > 1 and _drifts(planes[0]):
        sizes = _sizes(base, width)
        # For each size of weight, the commonest step. The commonest pairs come last, and so win.
        seen = Counter(zip(sizes[::3], planes[0][::3], strict=True))
        usual = dict(pair for pair, _ in reversed(seen.most_common()))
        table = bytes(usual.get(size, UNCHANGED) for size in range(TABLE_BYTES))
        planes = [_subtract(planes[0], sizes.translate(table)), *planes[1:], table]
    return b"".join(_deflate(plane, last=index == len(planes)) for index, plane in enumerate(planes, 1))


def decode(coded: bytes, length: int, width: int, base: bytes | None = None) -> bytes:
    """Raises Untrusted for bytes that no encoder makes, whatever its base."""
    if base is not None and not coded:
        return base
    if not width:
        raise Untrusted("the chunk is coded, although its coding has no planes")
    longest = length + (TABLE_BYTES if base and width > 1 else 0)
    inflater = zlib.decompressobj(RAW_DEFLATE)
    try:
        planes = inflater.decompress(coded, longest + 1)
    except zlib.error as error:
        raise Untrusted(f"the chunk does not decode: {error}") from None
    if len(planes) not in (length, longest):
        raise Untrusted("the chunk decodes to the wrong length")
    if not inflater.eof or inflater.unused_data:  # Relays forward what they got, so a stowaway would travel on.
        raise Untrusted("the chunk does not end where it has been decoded")
    chunk, start = bytearray(length), 0
    for plane in range(width):
        end = start + len(range(plane, length, width))
        chunk[plane::width], start = planes[start:end], end
    if base and (table := planes[length:]):
        chunk[::width] = _add(chunk[::width], _sizes(base, width).translate(table))
    return bytes(chunk) if base is None else _add(chunk, base)


def _drifts(low_bytes: bytes) -> bool:
    """Weight decay moves weights that training never touched, each by a step that its size foretells."""
    value, share = _commonest(low_bytes)
    return value != UNCHANGED and share > DRIFT_SHARE


def _sizes(base: bytes, width: int) -> bytes:
    """The byte of each number that leads its mantissa."""
    return base[width - 2 :: width].ljust(len(range(0, len(base), width)), b"\0")


def _commonest(plane: bytes) -> tuple[int, float]:
    counts = Counter(plane[:: len(plane) // SAMPLES | 1] or b"\0")
    ((value, count),) = counts.most_common(1)
    return value, count / counts.total()


def _deflate(plane: bytes, *, last: bool) -> bytes:
    has_runs = bytes([_commonest(plane)[0]]) * LONG_RUN in plane
    strategy = zlib.Z_RLE if has_runs else zlib.Z_HUFFMAN_ONLY
    coder = zlib.compressobj(1, zlib.DEFLATED, RAW_DEFLATE, 9, strategy)
    return coder.compress(plane) + coder.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)


def _subtract(data: bytes, base: bytes) -> bytes:
    return _bytes(_number(data) - _number(base) + _bias(len(data)), len(data))


def _add(difference: bytearray, base: bytes) -> bytes:
    return _bytes(_number(difference) + _number(base) - _bias(len(base)), len(base))


def _number(data: bytes | bytearray) -> int:
    """A whole chunk as one integer: Python's fastest subtraction short of NumPy."""
    return int.from_bytes(data, "little")


def _bytes(number: int, length: int) -> bytes:
    return number.to_bytes(length + 1, "little", signed=True)[:length]


@lru_cache(maxsize=4)
def _bias(length: int) -> int:
    """Half of each byte's range, so that a small negative difference borrows nothing from the byte above."""
    return _number(bytes([UNCHANGED]) * length)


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
