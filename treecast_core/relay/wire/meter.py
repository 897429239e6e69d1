"""Measures what one link delivers. Time is an argument."""

import math

from treecast_core.protocol.messages import MAX_FLOW, Flow

BACKLOG_SHARE = 0.6
QUEUEING_SHARE = 0.6
STEADY_SECONDS = 0.3
IDLE_SECONDS = 1.0
CLOCK_DRIFT = 1e-3
MAX_PROBE_SECONDS = 5.0
RAMP_ROUND_TRIPS = 4  # After a pause TCP starts slowly, and until then a flow shows its window and not the link.


class Meter:
    def __init__(self, round_trip: float) -> None:
        self.recent_rate = 0
        self._ramp_seconds, self._ramp_ends = RAMP_ROUND_TRIPS * round_trip, -math.inf
        self._least_delay = math.inf  # From the sender's clock to ours.
        self._last_arrival = self._last_sent = self._quiet_since = self._probed_at = -math.inf
        self._clear()

    def restart(self) -> None:
        """What comes next is a new flow, however short the pause before it."""
        self._last_arrival = -math.inf
        self._clear()

    def _clear(self) -> None:
        self._bytes = 0
        self._seconds = self._sending_seconds = self._backlog_seconds = 0.0

    def arrived(self, size: int, sent: float, backlog: bool, now: float) -> None:
        """`sent` is by the sender's clock, so only its differences mean anything."""
        gap, sending_gap = now - self._last_arrival, sent - self._last_sent
        self._last_arrival, self._last_sent, self._quiet_since = now, sent, now
        self._least_delay = min(now - sent, self._least_delay + CLOCK_DRIFT * min(gap, 1e6))
        if gap == math.inf or (sending_gap > IDLE_SECONDS and not backlog):  # A pause says nothing about the link.
            self._clear()
            self._seconds = now - sent - self._least_delay  # If this frame was held up, the next ones come in a bunch.
            self._ramp_ends = now + self._ramp_seconds
            return
        if now - gap < self._ramp_ends <= now and gap < self._ramp_seconds:
            self._clear()
        self._bytes += size
        self._seconds += gap
        self._sending_seconds += sending_gap
        self._backlog_seconds += gap * backlog

    def padding_arrived(self, size: int, sent: float, backlog: bool, now: float) -> None:
        if not self._is_probing(now):
            self.restart()
            self._probed_at = now
        self.arrived(size, sent, backlog, now)

    def end_probe(self, sender: str) -> Flow | None:
        self._probed_at = -math.inf
        return self._take(sender, probe=True)

    def expect(self, now: float) -> None:
        """We have asked for chunks, or heard that the sender has none yet: the link is keeping up."""
        self._quiet_since = now

    def take(self, sender: str, now: float, overdue_after: float = math.inf) -> Flow | None:
        """The flow since the last one taken. A probe is taken whole.

        A link that owes us chunks and brings not even a heartbeat for `overdue_after` is choked, which is news too.
        """
        if self._is_probing(now):
            return None
        if (quiet := now - self._quiet_since) > overdue_after:
            self._seconds, self._last_arrival = self._seconds + min(quiet, now - self._last_arrival), now
            return self._flow(sender, limited=True)
        return None if self._is_ramping else self._take(sender, probe=False)

    @property
    def _is_ramping(self) -> bool:
        return self._last_arrival < self._ramp_ends

    def _is_probing(self, now: float) -> bool:
        return now - self._probed_at < MAX_PROBE_SECONDS

    def _take(self, sender: str, *, probe: bool) -> Flow | None:
        if not (self._bytes and (seconds := self._seconds)):
            return None
        # Buffers hide a backlog from the sender for a while, but frames then arrive more slowly than they left.
        limited = self._backlog_seconds > BACKLOG_SHARE * seconds or self._sending_seconds < QUEUEING_SHARE * seconds
        if seconds > STEADY_SECONDS:
            self.recent_rate = int(self._bytes / seconds)
        return self._flow(sender, limited=limited and not self._is_ramping, probe=probe)

    def _flow(self, sender: str, *, limited: bool, probe: bool = False) -> Flow:
        # The sender's stamps go into this, and must not be able to put our status out of range.
        size, microseconds = min(MAX_FLOW, self._bytes), min(MAX_FLOW, max(1, round(self._seconds * 1e6)))
        flow = Flow(sender, size, microseconds, limited, probe)
        self._clear()
        return flow
