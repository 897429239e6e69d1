"""When to start the devices that are ready, and when to stop. Pure: time is an argument.

Each group costs the root's downlink a copy, and that downlink is not known. So while replies trickle in, one wave of
groups runs at a time. The wave that makes up the quorum starts at once, and takes in those that have just begun.
"""

import math
from dataclasses import dataclass

SETTLE_SHARE = 0.1  # A wave waits this share of one reply's time on the way, since replies often come together.
YOUNG_SHARE = 0.5  # A group that is less far along than this may start again within the last wave.
DEADLINE_SHARE = 1 / 4
ABSENCE_SECONDS = 30  # Enough for a small device to reboot.


@dataclass(frozen=True)
class Census:
    counted: int
    running: int
    waiting: int
    awaited: int  # They may still reply.
    absent_since: float | None  # The latest at which one went away that may come back with a reply.


class Timing:
    def __init__(self, needed: int, grace: float, timeout: float | None, now: float) -> None:
        self._needed, self._grace = needed, grace
        self.deadline = now + (math.inf if timeout is None else timeout)
        self._timeout_at, self._met_at = self.deadline, math.inf

    def is_over(self, census: Census, now: float) -> bool:
        self._met_at = min(self._met_at, now) if census.counted >= self._needed else math.inf
        self.deadline = min(self._timeout_at, self._met_at + self._grace)
        may_return = census.absent_since is not None and now < census.absent_since + ABSENCE_SECONDS
        return now >= self.deadline or not (census.running or census.waiting or census.awaited or may_return)

    def is_last_wave(self, census: Census) -> bool:
        under_way = census.counted + census.running
        return not census.awaited or under_way < self._needed <= under_way + census.waiting

    def is_wave_due(self, census: Census, waited: float, reply_seconds: float, now: float) -> bool:
        patience = reply_seconds * (1 if census.running and self._met_at > now else SETTLE_SHARE)
        return self.is_last_wave(census) or waited >= min(patience, DEADLINE_SHARE * (self.deadline - now))

    def can_do_without_one(self, census: Census, finish_at: float) -> bool:
        """Whether it pays to take a slow member out of a group that would finish at this time."""
        return finish_at > self.deadline or census.counted + census.running + census.waiting > self._needed
