"""What travels beside a request. A stream is blocks, each after its length, up to an empty one or the end."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from coordinator import control

REPLY_SECONDS = 30


class Writer(Protocol):
    def write(self, data: bytes, /) -> int: ...


Body = int | Callable[[Writer], None]  # An open file, or what writes a folder's stream.
Listener = Callable[[control.Tidings], None]


def read_block(read: Callable[[int], bytes]) -> bytes:
    length = int.from_bytes(read(4))
    return data if length and len(data := read(length)) == length else b""


def pass_on_tidings(read: Callable[[int], bytes], listen: Listener) -> None:
    while data := read_block(read):
        listen(msgspec.msgpack.decode(data, type=control.Tidings))
