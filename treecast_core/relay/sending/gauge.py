"""Measures a host's own uplink, from what its peers have acknowledged. Pure: time is an argument."""

import math
from dataclasses import dataclass

from treecast_core.protocol.messages import MAX_RATE, Traffic

RAMP_ROUND_TRIPS = 10  # After a pause TCP starts slowly, and until then a rate says nothing of the link.
SAMPLE_SECONDS = 0.25
CHOKED_SHARE = 1 / 8
CHOKED_SECONDS = 0.5
REST_SECONDS = 4


@dataclass(frozen=True)
class Reading:
    """The uplink at one tick."""

    time: float
    delivered: int
    busy_links: int
    blocked_links: int
    is_held_back: bool  # By the window, or by the upload limit.


class Gauge:
    def __init__(self) -> None:
        self.is_choked = False
        self._last = self._held_since = Reading(0, 0, 0, 0, is_held_back=False)
        self._steady_from = self._rests_until = -math.inf
        self._bytes = self._links = 0
        self._seconds = self._full_seconds = 0.0

    def note(self, reading: Reading, round_trip: float, receive_rate: float) -> None:
        last, self._last = self._last, reading
        if not last.busy_links:
            self._steady_from = reading.time + RAMP_ROUND_TRIPS * round_trip
        if is_steady := bool(reading.busy_links) and reading.time > self._steady_from:
            is_full = reading.is_held_back or 2 * reading.blocked_links > reading.busy_links
            self._bytes += reading.delivered - last.delivered
            self._links = max(self._links, reading.busy_links)
            self._seconds += reading.time - last.time
            self._full_seconds += (reading.time - last.time) * is_full
        if not (is_steady and reading.is_held_back):
            self._held_since = reading
        self._judge(reading, round_trip, receive_rate)

    def _judge(self, reading: Reading, round_trip: float, receive_rate: float) -> None:
        """An uplink far below what we receive adds little, and what it sends holds up our requests and our TCP
        acknowledgements. So it rests for a while."""
        if (seconds := reading.time - self._held_since.time) > CHOKED_SECONDS + round_trip:
            if reading.delivered - self._held_since.delivered < CHOKED_SHARE * receive_rate * seconds:
                self._rests_until = reading.time + REST_SECONDS
            self._held_since = reading
        self.is_choked = receive_rate > 0 and reading.time < self._rests_until

    def take_sample(self) -> Traffic:
        """Of the time since the last sample. Its rate is 0 until there is enough to tell."""
        if self._seconds < SAMPLE_SECONDS:
            return Traffic(0, is_uplink_full=False, is_choked=self.is_choked)
        rate = min(MAX_RATE, int(self._bytes / self._seconds))
        sample = Traffic(rate, 2 * self._full_seconds > self._seconds, self._links, self.is_choked)
        self._bytes = self._links = 0
        self._seconds = self._full_seconds = 0
        return sample
