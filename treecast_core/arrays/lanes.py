"""Packs whole numbers side by side, so that adding two streams as big integers adds them number by number.

A stream has one part for each block of each tensor that has a width. A part's first lane is an offset that keeps the
others from being negative, and a check follows its last. Both add up with the data. Where a tensor has a mask, a second
part counts the devices that have kept each of the model's NaNs and infinities.
"""

from collections.abc import Iterator
from functools import cache
from hashlib import shake_128
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treecast_core.arrays import numbers
from treecast_core.arrays.scale import MIN_WIDTH, Rows, sizes
from treecast_core.arrays.tensors import Layout
from treecast_core.errors import Untrusted

ROWS = 8  # Eight lanes fill whole bytes, whatever their width.
CHECK_BYTES = 10  # 64 bits, and room for their sum.

Integers = NDArray[np.int64]


class Part(NamedTuple):
    tensor: int
    start: int
    length: int
    width: int
    step: float  # 0 for a mask.

    @property
    def columns(self) -> int:
        return self.length // ROWS + 1

    @property
    def size(self) -> int:
        return self.columns * self.width + CHECK_BYTES


def parts(layout: Layout, scale: Rows) -> Iterator[Part]:
    rows = zip(layout, sizes(scale["step"]).tolist(), scale["width"].tolist(), scale["has_mask"].tolist(), strict=True)
    for number, (tensor, step, width, has_mask) in enumerate(rows):
        for start, length in numbers.blocks(tensor) if width or has_mask else ():
            if width:
                yield Part(number, start, length, width, step)
            if has_mask:
                yield Part(number, start, length, MIN_WIDTH, 0)


def pack(part: Part, values: Integers) -> bytes:
    lanes = np.zeros(ROWS * part.columns, np.int64)
    lanes[0] = offset = min(max(0, -int(values.min())), 1 << part.width)
    np.add(values, offset, out=lanes[1 : 1 + part.length])
    unsigned, data = lanes.view(np.uint64), bytearray(part.size)
    for row, (words, shift) in zip(unsigned.reshape(ROWS, -1), _words(part, data), strict=True):
        words |= row << shift
    data[-CHECK_BYTES:] = _check(unsigned).to_bytes(CHECK_BYTES, "little")
    return bytes(data)


def unpack(part: Part, data: bytes) -> Integers:
    """The sum of what was packed. Raises Untrusted if any addend was damaged."""
    lanes = np.empty(ROWS * part.columns, np.uint64)
    for row, (words, shift) in zip(lanes.reshape(ROWS, -1), _words(part, data), strict=True):
        np.right_shift(words, shift, out=row)
    lanes &= np.uint64((1 << part.width) - 1)
    if _check(lanes) != int.from_bytes(data[-CHECK_BYTES:][:8], "little"):
        raise Untrusted("the sum does not match its check")
    signed = lanes.view(np.int64)
    return signed[1 : 1 + part.length] - int(signed[0])


def _words(part: Part, data: bytes | bytearray) -> Iterator[tuple[NDArray[np.uint64], int]]:
    """For each row, the 64 bits around each of its lanes, and where in them the lane begins."""
    for row in range(ROWS):
        offset, shift = divmod(row * part.width, 8)
        yield np.ndarray((part.columns,), "<u8", data, offset, (part.width,)), shift


def _check(lanes: NDArray[np.uint64]) -> int:
    return int(np.dot(lanes, _factors()[: len(lanes)]))


@cache
def _factors() -> NDArray[np.uint64]:
    """They are odd, so that no change to one lane leaves the check as it was."""
    return np.asarray(np.frombuffer(shake_128(b"treecast check").digest(8 * (numbers.BLOCK + 1)), "<u8") | np.uint64(1))
