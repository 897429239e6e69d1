"""What a device's downloads share: its memory, and its download limit. Pure: time is an argument."""

import math
from typing import Protocol

from treecast_core.relay.limit import RateLimit

WINDOW_BYTES = 8 << 20  # For all streams together. It fills 500 Mbit/s at a round trip of 100 ms.
MAX_UNWRITTEN_BYTES = 4 << 20
LIMITED_WINDOW_SECONDS = 0.2  # Under a limit, credit is what may come in one burst.
LIMIT_SLACK_SECONDS = 0.1  # Credit waits for a tick, and this much of the lost time is made up.


class Backlog(Protocol):
    @property
    def unwritten_bytes(self) -> int: ...


class Intake:
    def __init__(self, limit: int) -> None:
        """`limit` is in bytes a second, and 0 means none."""
        self._limit = RateLimit(limit, LIMIT_SLACK_SECONDS)
        self._files: list[Backlog] = []

    def add(self, file: Backlog) -> None:
        self._files.append(file)

    def remove(self, file: Backlog) -> None:
        self._files.remove(file)

    @property
    def share(self) -> float:
        """Of the links and the memory, for each download."""
        return 1 / max(1, len(self._files))

    def is_congested(self, file: Backlog) -> bool:
        """The disk is behind, and this file has at least its share of what waits for it."""
        has_its_share = file.unwritten_bytes >= self.share * MAX_UNWRITTEN_BYTES
        return has_its_share and sum(each.unwritten_bytes for each in self._files) >= MAX_UNWRITTEN_BYTES

    def window(self, round_trip: float) -> float:
        """The credit of one download."""
        return self.share * min(WINDOW_BYTES, self._limit.rate * (LIMITED_WINDOW_SECONDS + round_trip) or math.inf)

    def on_received(self, size: int, now: float) -> None:
        self._limit.spend(size, now)

    @property
    def free_at(self) -> float:
        """When the limit allows more credit."""
        return self._limit.free_at

    def is_held_back(self, file: Backlog, now: float) -> bool:
        """While it is, its sources get no new credit and no pulls."""
        return now < self._limit.free_at or self.is_congested(file)
