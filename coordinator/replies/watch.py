"""Finds out why an attempt has stopped. Pure: time is an argument.

While addends reach the root, every member is at work, so nobody reports. When they stop, the root polls the members.
Those that do not answer are lost. If all answer, each names the child that it waits for, which leads to the cause.
"""

import math
from collections.abc import Mapping, Sequence

from treecast_core.relay.receiving.patience import SLOWEST_RATE

QUIET_SECONDS = 0.4
QUIET_CHUNKS = 4
ANSWER_SECONDS = 1.2
ROUND_TRIPS = 4
STALL_SECONDS = 25  # A small device has loaded NumPy by then, and a dial has failed.


def answer_seconds(round_trip: float, losses: int) -> float:
    """One that was given up too soon gets more time."""
    return min(STALL_SECONDS, math.ldexp(ANSWER_SECONDS + ROUND_TRIPS * round_trip, losses))


class Watch:
    def __init__(self, chunk_size: int, now: float) -> None:
        self.polled_at = -math.inf
        self._began = self._moved_at = now
        self._chunk_size, self._arrivals = chunk_size, 0

    def on_addend(self, now: float) -> None:
        self._moved_at, self._arrivals = now, self._arrivals + 1

    def forgive(self, now: float) -> None:
        """The wait so far was our own fault."""
        self._moved_at = now

    @property
    def is_polling(self) -> bool:
        return self.polled_at >= self._moved_at

    def is_poll_due(self, patience: float, now: float) -> bool:
        if self.is_polling:
            return now - self.polled_at > patience
        usual_gap = (self._moved_at - self._began) / max(QUIET_CHUNKS, self._arrivals)
        return now - self._moved_at > QUIET_SECONDS + QUIET_CHUNKS * usual_gap

    def is_stalled(self, now: float) -> bool:
        return now - self._moved_at > STALL_SECONDS + QUIET_CHUNKS * self._chunk_size / SLOWEST_RATE


def trace(first: str, stripe: int, lags: Mapping[str, Sequence[str]], tree: Mapping[str, str]) -> str:
    """From a child of the root down to the member that waits for nobody."""
    name = first
    while stripe < len(lag := lags.get(name, ())) and tree.get(lag[stripe]) == name:
        name = lag[stripe]
    return name
