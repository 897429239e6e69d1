"""Messages on a byte stream, each after its length."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from treecast_core.errors import Untrusted

if TYPE_CHECKING:  # Commands start faster without it.
    import asyncio

LENGTH_BYTES = 4


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(LENGTH_BYTES) + data


def length_in(header: bytes, limit: int) -> int:
    if (length := int.from_bytes(header)) > limit:
        raise Untrusted(f"a message of {length} bytes is over the limit of {limit}")
    return length


async def read_message(reader: "asyncio.StreamReader", limit: int) -> bytes:
    return await reader.readexactly(length_in(await reader.readexactly(LENGTH_BYTES), limit))


def read_block(read: Callable[[int], bytes]) -> bytes:
    """From a blocking stream of our own. It is empty at the end."""
    length = int.from_bytes(read(LENGTH_BYTES))
    return data if length and len(data := read(length)) == length else b""
