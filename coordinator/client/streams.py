"""What travels beside a request. A stream is blocks, each after its length, up to an empty one or the end."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from coordinator import control
from treecast_core.system.framing import read_block

REPLY_SECONDS = 30


class Writer(Protocol):
    def write(self, data: bytes, /) -> int: ...


Body = int | Callable[[Writer], None]  # An open file, or what writes a folder's stream.
Listener = Callable[[control.GatherUpdate], None]


def pass_on_updates(read: Callable[[int], bytes], listen: Listener) -> None:
    while data := read_block(read):
        listen(msgspec.msgpack.decode(data, type=control.GatherUpdate))
