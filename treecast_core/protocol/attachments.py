"""The small JSON objects that users attach: metadata to a round, and metrics to a reply."""

import json
import math
from collections.abc import Mapping
from typing import Any

from treecast_core.errors import Untrusted, UsageError
from treecast_core.protocol.messages import MAX_METADATA_BYTES

MAX_DEPTH = 8


def encode(attached: Mapping[str, Any], what: str) -> bytes:
    """`what` names them in an error."""
    too_large = UsageError(
        f"The {what} would be over the limit of {MAX_METADATA_BYTES} bytes. Put the rest in the file."
    )
    count = 0

    def plain(value: object, depth: int, name: str = "") -> object:
        nonlocal count
        if (count := count + 1) > MAX_METADATA_BYTES:
            raise too_large
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise ValueError("its keys must be text")
            return {key: plain(each, depth + 1, key) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each, depth + 1, name) for each in value]
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name!r} is {value}")
        return plain(value.tolist(), depth, name) if hasattr(value, "tolist") else value  # NumPy and PyTorch.

    try:
        if not isinstance(attached, Mapping):
            raise TypeError(f"it must be a dict, not {type(attached).__name__}")
        encoded = json.dumps(plain(attached, 0), ensure_ascii=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot send the {what}: {error}. Give text, finite numbers, lists and dicts.") from None
    if len(encoded) > MAX_METADATA_BYTES:
        raise too_large
    return encoded if attached else b""


def decode(data: bytes) -> dict[str, Any]:
    """Raises Untrusted for anything that `encode` would refuse."""
    try:
        attached: dict[str, Any] = json.loads(data or b"{}")
        encode(attached, "object")
    except (ValueError, RecursionError, UsageError):
        raise Untrusted("it is not a small JSON object") from None
    return attached
