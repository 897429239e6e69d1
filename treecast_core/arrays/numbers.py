"""The arithmetic between a reply, the model and their mean, on one block of a tensor. Changes are float64."""

import errno
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecast_core.arrays.tensors import STORED_AS, Stored, Tensor

BLOCK = (1 << 16) - 1  # Numbers. A block's arrays fit into a processor's cache.
LARGEST = {"F64": sys.float_info.max, "F32": float(np.finfo("f4").max), "F16": 65504, "BF16": 255 * 2.0**120}
EXACT_INTEGERS = 2.0**52

Raw = NDArray[Any]  # As stored.
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def blocks(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The start and the length of each."""
    count = tensor.count
    return ((start, min(BLOCK, count - start)) for start in range(0, count, BLOCK))


@dataclass(frozen=True)
class Block:
    dtype: str
    raw: Raw

    @staticmethod
    def read(stored: Stored, start: int, count: int) -> "Block":
        width = stored.tensor.item_bytes
        if len(data := stored.source.read(stored.path, stored.offset + start * width, count * width)) < count * width:
            raise OSError(errno.EIO, "a file has been cut short")
        return Block(stored.tensor.dtype, np.frombuffer(data, STORED_AS[stored.tensor.dtype]))

    @staticmethod
    def of_base(tensor: Tensor, base: Stored | None, start: int, count: int) -> "Block":
        """What the model lacks is a change from zero."""
        return Block.read(base, start, count) if base else Block(tensor.dtype, np.zeros(count, STORED_AS[tensor.dtype]))

    @property
    def values(self) -> Raw:
        return (self.raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else self.raw


def rounded_to(dtype: str, values: Raw) -> Raw:
    """Floats, as that type stores them."""
    if dtype != "BF16":
        return values.astype(STORED_AS[dtype])
    bits = values.astype(np.float32).view(np.uint32)
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest).astype("<u2")


@dataclass(frozen=True)
class Change:
    """Where the model has a NaN or an infinity, a number in its place is a change from zero."""

    values: Floats
    low: float  # Both are finite, unless the reply has a NaN or an infinity of its own.
    high: float
    kept: Mask | None = None  # Where the reply still has the model's NaN or infinity.
    replaces: bool = False  # Whether it has a number in place of any.


def change_between(base: Block, reply: Block) -> Change:
    old, new = base.values, reply.values
    if new.dtype.kind != "f":  # Large integers are exact only as integers.
        distance = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
        values: Floats = np.where(new < old, -1.0, 1.0) * distance.astype(np.float64)
        return Change(values, float(values.min()), float(values.max()))
    with np.errstate(all="ignore"):
        values = np.subtract(new, old, dtype=np.float64)
        low, high = float(values.min()), float(values.max())
        if np.isfinite(high - low):
            return Change(values, low, high)
        is_nonfinite = ~np.isfinite(old)
        kept = is_nonfinite & ((new == old) | (np.isnan(new) & np.isnan(old)))
        values = np.where(kept, 0, np.subtract(new, np.where(is_nonfinite, 0, old), dtype=np.float64))
    return Change(values, float(values.min()), float(values.max()), kept, bool((is_nonfinite & ~kept).any()))


def moved(base: Block, mean_change: Floats, dtype: str, *, keeps_nonfinite: bool, may_be_negative: bool) -> Raw:
    """The mean's block. The model's NaNs and infinities stay with `keeps_nonfinite`, and where the change is NaN."""
    if dtype not in LARGEST:
        return _moved_integers(base.raw, mean_change)
    old, largest = base.values, LARGEST[dtype]
    with np.errstate(all="ignore"):
        stays, new = mean_change == 0, old + mean_change
        if (is_nonfinite := ~np.isfinite(old)).any():
            stays = np.where(is_nonfinite, keeps_nonfinite | np.isnan(mean_change), stays)
            new = np.where(is_nonfinite, mean_change, new)
        if not may_be_negative:  # A change too small to count must not leave a negative number of the model's.
            stays &= ~(old < 0)
        raw = rounded_to(dtype, np.clip(new, -largest if may_be_negative else 0, largest, out=new))
        np.copyto(raw, base.raw if base.dtype == dtype else rounded_to(dtype, old), where=stays)
        return raw


def _moved_integers(old: Raw, change: Floats) -> Raw:
    """To the nearest, and from a half to the even one."""
    change = np.where(abs(change) > EXACT_INTEGERS, change * (1 - 2.0**-48), change)  # It must not overshoot.
    start, is_odd = old.astype(np.uint64), old.astype(np.uint8) & 1
    steps = np.rint(change + is_odd) - is_odd
    distance = abs(steps).astype(np.uint64)
    return np.asarray(np.where(steps < 0, start - distance, start + distance).astype(old.dtype))
