"""A reply's numbers on its device: surveyed when it is handed in, and rounded to a scale when it is asked for."""

import errno
import zlib
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.random import Generator, default_rng

from treecast_core.arrays import lanes, numbers, scale
from treecast_core.arrays.numbers import Block, Change
from treecast_core.arrays.tensors import Index, Stored, base_for, by_name
from treecast_core.errors import UsageError


def _changes(stored: Stored, model: Index, checksum: list[int]) -> Iterator[tuple[Block, Block, Change]]:
    """It keeps a CRC of all that it reads in `checksum`."""
    base = base_for(stored.tensor, model)
    for start, length in numbers.blocks(stored.tensor):
        old, new = Block.of_base(stored.tensor, base, start, length), Block.read(stored, start, length)
        checksum[0] = zlib.crc32(new.raw.data, zlib.crc32(old.raw.data, checksum[0]))
        yield old, new, numbers.change_between(old, new)


def survey(reply: Index, model: Index) -> tuple[bytes, list[int]]:
    """The survey, and a checksum for each tensor. Raises UsageError for numbers that would spoil a mean."""
    spreads, magnitudes, negatives, replacing, checksums = [], [], [], [], []
    for name in sorted(reply):
        low = high = magnitude = 0.0
        is_negative, replaces, checksum = False, False, [0]
        for old, new, change in _changes(reply[name], model, checksum):
            values = new.values
            if change.kept is not None and not np.isfinite(values[~change.kept]).all():
                raise UsageError(
                    f"{name!r} has a NaN or an infinity that the model does not have. Has the training diverged?"
                )
            low, high = min(low, change.low), max(high, change.high)
            if not high - low <= scale.MAX_SPREAD:
                raise UsageError(f"{name!r} has changed by over {scale.MAX_SPREAD:.0e}. Check the training.")
            for each in (old.values, values) if change.kept is None else map(_finite, (old.values, values)):
                least = float(each.min(initial=0))
                magnitude = max(magnitude, -least, float(each.max(initial=0)))
            is_negative |= least < 0 or (change.kept is not None and bool((values < 0).any()))
            replaces |= change.replaces
        spreads.append(high - low)
        magnitudes.append(magnitude)
        negatives.append(is_negative)
        replacing.append(replaces)
        checksums += checksum
    return scale.survey(spreads, magnitudes, negatives, replacing), checksums


def _finite(values: numbers.Raw) -> numbers.Raw:
    return np.where(np.isfinite(values), values, 0)


def stream(
    reply: Index, model: Index, checksums: list[int], weight: float, rows: scale.Rows, *, is_stochastic: bool
) -> Iterator[bytes]:
    """Raises OSError if the reply or the model is no longer what was surveyed."""
    layout, rng = by_name(each.tensor for each in reply.values()), default_rng() if is_stochastic else None
    for number, of_tensor in groupby(lanes.parts(layout, rows), lambda part: part.tensor):
        checksum = [0]
        changes = _changes(reply[layout[number].name], model, checksum)
        for (_, of_block), (_, _, change) in zip(groupby(of_tensor, lambda part: part.start), changes, strict=True):
            for part in of_block:
                yield _pack(part, change, weight, rng if layout[number].is_float else None)
        if checksum[0] != checksums[number]:
            raise OSError(errno.EIO, "the reply or its model has changed on disk")


def _pack(part: lanes.Part, change: Change, weight: float, rng: Generator | None) -> bytes:
    """With `rng`, a number rounds up as often as it is near the step above, so that rounding has no bias."""
    if not part.step:
        return lanes.pack(
            part, np.zeros(part.length, np.int64) if change.kept is None else change.kept.astype(np.int64)
        )
    with np.errstate(all="ignore"):  # Damaged numbers show in the checksum.
        steps = change.values / part.step
        steps *= weight
        if rng:
            steps += rng.random(part.length, np.float32)
        return lanes.pack(part, (np.floor if rng else np.rint)(steps, out=steps).astype(np.int64))
