"""The relay's sense of time. Pure.

How long a chunk may queue, or be late, is counted in beats. A beat grows with the time between chunks, with the round
trip, and with how late a busy processor runs us. So the same rules suit a LAN, a slow modem and a weak device.
"""

from collections import deque

SHORTEST_BEAT = 0.08
CHUNKS_PER_BEAT = 2
ROUND_TRIPS_PER_BEAT = 0.5
DELAYS_PER_BEAT = 4
STANDSTILL_SECONDS = 0.3
MAX_CHUNK_SECONDS = 1.5  # Or an outage would slow the rest of its round.
OVERLOAD_SECONDS = 0.008
SMOOTHING = 0.1


class Tempo:
    def __init__(self) -> None:
        self.beat = SHORTEST_BEAT
        self._paces: dict[object, tuple[int, float]] = {}  # For each flow, its chunks so far and the time of one.
        self._flowing: set[object] = set()
        self.round_trip = self._chunk_seconds = self._delay = 0.0

    @property
    def is_overloaded(self) -> bool:
        """Then it is the processor that is behind, and more links would only add to its work."""
        return self._delay > OVERLOAD_SECONDS

    def note_chunks(self, flow: object, count: int, seconds: float) -> None:
        """This many chunks have appeared since a round began. A standstill makes us only a little more patient."""
        count_before, before = self._paces.get(flow, (0, self._chunk_seconds))
        longest = MAX_CHUNK_SECONDS if count != count_before else max(before, STANDSTILL_SECONDS)
        self._paces[flow] = count, min(seconds / (count + 1), longest)
        self._flowing.add(flow)

    def tick(self, delay: float, round_trip: float) -> None:
        """`delay` is how late this tick came. Rounds that run at once share the links, so their paces add up."""
        self._paces, self._flowing = {flow: self._paces[flow] for flow in self._flowing}, set()
        if self._paces:
            self._chunk_seconds = 1 / sum(1 / max(seconds, 1e-6) for _, seconds in self._paces.values())
        self.round_trip = round_trip
        self._delay += SMOOTHING * (delay - self._delay)
        self.beat = SHORTEST_BEAT + CHUNKS_PER_BEAT * self._chunk_seconds
        self.beat += ROUND_TRIPS_PER_BEAT * round_trip + DELAYS_PER_BEAT * self._delay


class History:
    """What a number, or a set of chunks, was a while ago."""

    def __init__(self) -> None:
        self._past = 0
        self._since: deque[tuple[float, int]] = deque()

    def note(self, value: int, now: float) -> None:
        if value != (self._since[-1][1] if self._since else self._past):
            self._since.append((now, value))

    def at(self, time: float) -> int:
        """Forgets all that is older."""
        while self._since and self._since[0][0] <= time:
            self._past = self._since.popleft()[1]
        return self._past
