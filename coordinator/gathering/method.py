"""What `average` and `collect` each add to a gathering."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from coordinator.control import Counted, GatherUpdate
from coordinator.gathering.attempt import Attempt
from treecast_core.relay.wire.frames import Notice

Send = Callable[[GatherUpdate], Awaitable[None]]
Notices = Mapping[str, Notice]  # By device.


class Method(Protocol):
    @property
    def largest_group(self) -> int: ...

    @property
    def where(self) -> str:
        """Where the replies need room, to end a message with."""

    def review(self, notices: Notices) -> bool:
        """Takes in all replies that could count. Returns whether those that have counted so far no longer do."""

    def objection(self, notice: Notice) -> str:
        """Why this reply cannot count, or nothing."""

    def wire_bytes(self, notice: Notice) -> float:
        """About how much its device would send."""

    def reserve(self, notices: Notices) -> bool:
        """Whether there is room on disk for this group. If so, `carry` follows."""

    async def carry(self, attempt: Attempt, notices: Notices) -> None:
        """Brings the group's replies and checks them. Raises Setback. It may be cancelled."""

    async def settle(self, attempt: Attempt, notices: Notices, *, counts: bool) -> None:
        """Follows every `carry`, one at a time."""

    async def finish(self, notices: Notices) -> None:
        """With those that count."""


def counted(device: str, notice: Notice) -> Counted:
    return Counted(device, notice.weight, notice.metrics, f"{notice.round}-{device}{notice.suffix}", notice.sha256)
