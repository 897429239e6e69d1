"""Measures what one link delivers. Time is an argument."""

import math

from treecast_core.protocol.messages import Flow

MIN_SECONDS = 0.3
MIN_BYTES = 1 << 20  # On a fast link this much is a fair sample, however short.
BACKLOG_SHARE = 0.6
IDLE_SECONDS = 1.0
MAX_PROBE_SECONDS = 3.0


class Meter:
    def __init__(self) -> None:
        self.recent_rate = 0
        self._last_arrival = self._probed_at = -math.inf
        self._clear()

    def _clear(self) -> None:
        self._bytes = 0
        self._seconds = self._backlog_seconds = 0.0

    def arrived(self, size: int, backlog: bool, now: float) -> None:
        gap, self._last_arrival = now - self._last_arrival, now
        if gap == math.inf or (gap > IDLE_SECONDS and not backlog):  # A pause says nothing about the link's speed.
            self._clear()
            return
        self._bytes += size
        self._seconds += gap
        if backlog:
            self._backlog_seconds += gap

    def padding_arrived(self, size: int, backlog: bool, now: float) -> None:
        if not self._is_probing(now):
            self._last_arrival, self._probed_at = -math.inf, now
        self.arrived(size, backlog, now)

    def end_probe(self, sender: str) -> Flow | None:
        self._probed_at = -math.inf
        return self._take(sender, probe=True)

    def take(self, sender: str, now: float) -> Flow | None:
        """The flow since the last one taken, if there has been enough of it to judge. A probe is taken whole."""
        return None if self._is_probing(now) else self._take(sender, probe=False)

    def _is_probing(self, now: float) -> bool:
        return now - self._probed_at < MAX_PROBE_SECONDS

    def _take(self, sender: str, *, probe: bool) -> Flow | None:
        if self._seconds <= 0 or (self._seconds < MIN_SECONDS and self._bytes < MIN_BYTES):
            return None
        limited = self._backlog_seconds > BACKLOG_SHARE * self._seconds
        self.recent_rate = int(self._bytes / self._seconds)
        self._clear()
        return Flow(sender, self.recent_rate, limited, probe)
