"""Cuts a stream into addends and hides each under a pad, and takes the pads off their sum.

An addend is one big integer: a chunk of the stream, below eight bytes of room for what the sum carries out of it. A pad
is an AES-CTR keystream, added modulo the addend's size. So every addend, and every sum of some, looks random.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from treecast_core.errors import Untrusted
from treecast_core.relay.summing.addends import CARRY_BYTES, add, as_number

WORD = np.dtype("<u4")


def _keystream(secret: bytes) -> CipherContext:
    """A secret serves one attempt only, so the counter can start at zero."""
    return Cipher(algorithms.AES(secret), modes.CTR(bytes(16))).encryptor()


def addends(stream: Iterable[bytes], chunk_size: int, secret: bytes) -> Iterator[bytes]:
    """Cuts the stream into chunks and pads each. The last is filled up to whole words, and comes only once the stream
    has ended without an error, so a damaged reply never completes a sum."""
    keystream, waiting = _keystream(secret), bytearray()

    def hidden(chunk: bytes | bytearray) -> bytes:
        return add([keystream.update(bytes(len(chunk) + CARRY_BYTES)), chunk])

    for data in stream:
        waiting += data
        while len(waiting) > chunk_size:
            yield hidden(waiting[:chunk_size])
            del waiting[:chunk_size]
    yield hidden(waiting + bytes(-len(waiting) % WORD.itemsize))


class Unpadder:
    def __init__(self, secrets: Iterable[bytes], size: int, chunk_size: int) -> None:
        self._keystreams = [_keystream(secret) for secret in secrets]
        self._left, self._chunk_size = size + -size % WORD.itemsize, chunk_size
        self._carry = 0

    def open(self, chunks: Sequence[Sequence[bytes]]) -> bytes:
        """Takes the next chunks, each as the addends that reached the root. Returns that much of the sum's stream."""
        lengths = [min(self._chunk_size, self._left - number * self._chunk_size) for number in range(len(chunks))]
        self._left -= sum(lengths)
        low, high = self._sum_of_pads(sum(lengths) + CARRY_BYTES * len(lengths))
        opened, start = [], 0
        for length, arrived in zip(lengths, chunks, strict=True):
            end = start + length + CARRY_BYTES
            pads = as_number(low[start:end]) + (as_number(high[start:end]) << 32)
            total = (sum(map(as_number, arrived)) - pads) & ((1 << 8 * (end - start)) - 1)
            if total >> 8 * length >= len(self._keystreams):
                raise Untrusted("the pads do not cancel")
            data = (total + self._carry).to_bytes(end - start, "little")
            opened.append(data[:length])
            self._carry, start = as_number(data[length:]), end
        return b"".join(opened)

    def _sum_of_pads(self, size: int) -> tuple[bytes, bytes]:
        """Word by word, as each word's low half and its carry. That is far quicker than adding big integers."""
        zeros, pad, total = bytes(size), bytearray(size + 16), np.zeros(size // WORD.itemsize, np.uint64)
        words = np.frombuffer(pad, WORD, len(total))
        for keystream in self._keystreams:
            keystream.update_into(zeros, pad)
            total += words
        return total.astype(WORD).tobytes(), (total >> np.uint64(32)).astype(WORD).tobytes()
