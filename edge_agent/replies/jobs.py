"""What the agent and its encoder say to each other."""

from collections.abc import Awaitable
from typing import Protocol

import msgspec

from treecast_core.relay.wire.frames import Notice, Order

MAX_MESSAGE_BYTES = 4 << 20
BATCH_BYTES = 64 << 10
REPLACED = "its reply has been deleted or replaced"


class Job(msgspec.Struct, frozen=True):
    reply: bytes  # A path, as is the next.
    model: bytes
    notice: Notice
    order: Order
    secret: bytes


class Request(msgspec.Struct, frozen=True):
    """For an attempt's next addends. The first request has the job."""

    attempt: int
    job: Job | None = None
    is_end: bool = False


class Batch(msgspec.Struct, frozen=True):
    addends: list[bytes] = []
    failure: str = ""


class Encoder(Protocol):
    def warm_up(self) -> None:
        """A request is likely to come soon."""

    def on_new_round(self) -> None:
        """If the last one was summed a moment ago, this one is likely to be."""

    def ask(self, request: Request) -> Awaitable[Batch]:
        """The request counts from this call on, awaited or not."""
