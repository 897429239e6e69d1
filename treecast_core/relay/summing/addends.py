"""To a relay, a chunk on its way up is one big integer."""

from collections.abc import Sequence

CARRY_BYTES = 8


def as_number(data: bytes | bytearray) -> int:
    return int.from_bytes(data, "little")


def add(addends: Sequence[bytes | bytearray]) -> bytes:
    """Modulo the size of the first. Another of a wrong size only makes a wrong sum, which the root finds out."""
    if len(addends) == 1:
        return bytes(addends[0])
    total = sum(map(as_number, addends))
    return total.to_bytes(max(map(len, addends)) + CARRY_BYTES, "little")[: len(addends[0])]
