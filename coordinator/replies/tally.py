"""The weighted sum of the groups that count, on disk. Its methods block."""

from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from treecast_core.arrays import lanes, numbers, tensors
from treecast_core.arrays.scale import Rows
from treecast_core.arrays.tensors import Index, Layout

NUMBER_BYTES = 8
PIECE_BYTES = 1 << 20


def bytes_for(layout: Layout) -> int:
    return NUMBER_BYTES * sum(tensor.count for tensor in layout)


class Tally:
    def __init__(self, layout: Layout, file: BinaryIO) -> None:
        self.by_name = tensors.by_name(layout)
        self._layout, self._file = layout, file
        self._starts = [0, *accumulate(tensor.count for tensor in self.by_name)]
        self._may_be_negative = np.zeros(len(layout), bool)
        # Whether some device has kept all of the model's NaNs and infinities.
        self._keeps_nonfinite = np.zeros(len(layout), bool)
        file.truncate(bytes_for(layout))

    def _sums(self, stream: BinaryIO, scale: Rows) -> Iterator[tuple[lanes.Part, lanes.Integers]]:
        stream.seek(0)
        return ((part, lanes.unpack(part, stream.read(part.size))) for part in lanes.parts(self.by_name, scale))

    def check(self, stream: BinaryIO, scale: Rows) -> None:
        """Raises Untrusted unless all of a group's stream checks out."""
        for _ in self._sums(stream, scale):
            pass

    def add(self, stream: BinaryIO, scale: Rows, is_negative: Rows) -> None:
        self._may_be_negative |= is_negative
        self._keeps_nonfinite |= ~scale["has_mask"]
        for part, sums in self._sums(stream, scale):
            before = self._read(part.tensor, part.start, part.length)
            # A part with no step is a mask: it counts the devices that kept a NaN or an infinity of the model.
            after = before + sums * part.step if part.step else np.where(sums, np.nan, before)
            self._file.seek(NUMBER_BYTES * (self._starts[part.tensor] + part.start))
            self._file.write(after.data)
        self._file.flush()

    def _read(self, tensor: int, start: int, length: int) -> numbers.Floats:
        offset = NUMBER_BYTES * (self._starts[tensor] + start)
        self._file.seek(offset)
        return np.frombuffer(self._file.read(NUMBER_BYTES * length), np.float64)

    def mean(self, model: Index, weight: float) -> Iterator[bytes]:
        """A safetensors file, piece by piece."""
        header, stored = tensors.lay_out(self._layout)
        piece, ranks = bytearray(header), {tensor.name: rank for rank, tensor in enumerate(self.by_name)}
        for tensor in stored:
            rank, base = ranks[tensor.name], tensors.base_for(tensor, model)
            for start, length in numbers.blocks(tensor):
                piece += numbers.moved(
                    numbers.Block.of_base(tensor, base, start, length),
                    self._read(rank, start, length) / weight,
                    tensor.dtype,
                    keeps_nonfinite=bool(self._keeps_nonfinite[rank]),
                    may_be_negative=bool(self._may_be_negative[rank]),
                ).tobytes()
                if len(piece) >= PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
        yield bytes(piece)
