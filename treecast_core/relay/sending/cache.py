"""Recent chunks as they travel, so that siblings share one read and one coding."""

from collections import OrderedDict
from collections.abc import Container

from treecast_core.relay.content.share import Piece

ENTRY_BYTES = 256  # What Python spends on an entry, which matters for chunks that code to almost nothing.

Key = tuple[int, int, bytes]  # Round, chunk, and the tag of the coding that was asked for.


class PieceCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._pieces: OrderedDict[Key, Piece] = OrderedDict()
        self._size = 0

    def get(self, key: Key) -> Piece | None:
        return self._pieces.get(key)

    def put(self, key: Key, piece: Piece) -> None:
        if key not in self._pieces:
            self._pieces[key] = piece
            self._size += len(piece.data) + ENTRY_BYTES
        while self._size > self.capacity:
            self._size -= len(self._pieces.popitem(last=False)[1].data) + ENTRY_BYTES

    def keep_only(self, rounds: Container[int]) -> None:
        for key in [key for key in self._pieces if key[0] not in rounds]:
            self._size -= len(self._pieces.pop(key).data) + ENTRY_BYTES
