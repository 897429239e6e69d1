"""The exchange by which a device enrols itself: one request and one reply, over TLS pinned by the token."""

import base64
import re
from contextlib import suppress

from treecast_core.errors import Untrusted, UsageError
from treecast_core.protocol.messages import Digest, Message, Nonce, Port, Text, decode, encode

PREFIX = "treecast-"
MAX_JOIN_BYTES = 64 << 10


class Token(Message, frozen=True):
    host: Text
    port: Port
    certificate: Digest  # The coordinator's.
    secret: Nonce

    def __str__(self) -> str:
        return PREFIX + base64.urlsafe_b64encode(encode(self)).decode().rstrip("=")

    @staticmethod
    def parse(text: str) -> "Token":
        """Takes a token in quotes, wrapped over lines or after other words, such as the command that it came in."""
        letters = re.sub(r"[^A-Za-z0-9_-]", "", text[:MAX_JOIN_BYTES])
        for start in (0, *(prefix.end() for prefix in re.finditer(PREFIX, letters))):
            with suppress(ValueError, Untrusted):
                return decode(base64.urlsafe_b64decode(letters[start:] + "=="), Token)
        raise UsageError("That is not a whole join token. Copy the line that `treecast token` prints.")


class JoinRequest(Message, frozen=True):
    secret: Nonce
    device: Text
    signing_request: bytes


class Bundle(Message, frozen=True):
    """What a device needs besides its private key."""

    settings: str
    certificate: bytes
    authority: bytes
    broker_authority: bytes = b""


class JoinReply(Message, frozen=True):
    bundle: Bundle | None = None
    refusal: str = ""
    try_again: bool = False
