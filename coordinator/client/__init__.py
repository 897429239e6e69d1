"""Carries a request to `serve`: over the socket in its folder or, from an operator's folder, over TLS."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from coordinator import control
from coordinator.client import local
from coordinator.client.streams import Body, Listener
from treecast_core.errors import TreecastError, UsageError

OPERATOR_FILE = "operator.yaml"

T = TypeVar("T")


def is_remote(folder: Path) -> bool:
    return os.path.exists(folder / OPERATOR_FILE)


def call(
    folder: Path, request: control.Request, answer: type[T], body: Body | None = None, listen: Listener | None = None
) -> T:
    if is_remote(folder):
        from coordinator.client import remote  # Only now, so that other commands start fast.

        reply = remote.exchange(folder / OPERATOR_FILE, request, body, listen)
    else:
        reply = local.exchange(folder, request, body, listen)
    if reply.error:
        raise (UsageError if reply.is_usage_error else TreecastError)(reply.error)
    try:
        return msgspec.convert(reply.value, answer)
    except msgspec.ValidationError:
        raise TreecastError(control.OTHER_RELEASE) from None


def notify(folder: Path, request: control.Reload | control.Flush) -> bool:
    """A `serve` that is not running finds the change when it starts."""
    try:
        return call(folder, request, bool)
    except control.NotServing:
        return False
