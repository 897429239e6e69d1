"""How much a host may have in flight over all of its links. Pure: time and the kernel's counts come from outside.

What a socket has taken can no longer be shed, and delays every request behind it. Ten sockets on a slow uplink would
take seconds' worth. So a host keeps in flight only about as much as it has delivered in the last moment.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from treecast_core.relay.tempo import History

QUEUE_SECONDS = 0.1  # On top of the round trip.
PUSH_SECONDS = 0.06  # This much of that is kept for pushes, so that they never wait behind pulls.
LEAST_BYTES = 16 << 10
STALL_SECONDS = 0.5  # A link that has delivered nothing for this long has a trouble of its own, and does not count.
TIMED_LINKS = 16


class Path(Protocol):
    def unacknowledged(self) -> int: ...

    def recent_round_trip(self) -> float: ...


@dataclass
class _Flight:
    size: int
    moved_at: float


class SendWindow:
    def __init__(self) -> None:
        self.delivered = 0
        self._flights: dict[Path, _Flight] = {}
        self._history = History()
        self._room = LEAST_BYTES
        self._kept_for_pushes = self._round_trip = 0.0
        self._looked_at: float | None = None

    @property
    def busy_links(self) -> int:
        return len(self._flights)

    def on_written(self, link: Path, size: int, now: float) -> None:
        self._flights.setdefault(link, _Flight(0, now)).size += size
        self._room -= size

    def forget(self, link: Path) -> None:
        self._flights.pop(link, None)

    def has_room(self, is_push: bool, now: float) -> bool:
        if self._room <= (0 if is_push else self._kept_for_pushes) and now != self._looked_at:
            self._look(now)
        return self._room > (0 if is_push else self._kept_for_pushes)

    def tick(self, now: float) -> None:
        """The round trip includes queues, so that other traffic on the uplink cannot squeeze us out."""
        if timed := [link.recent_round_trip() for link in islice(self._flights, TIMED_LINKS)]:
            self._round_trip = sum(timed) / len(timed)
        self._look(now)

    def _look(self, now: float) -> None:
        in_flight = 0
        for link, flight in list(self._flights.items()):
            if (left := link.unacknowledged()) < flight.size:
                self.delivered += flight.size - left
                flight.size, flight.moved_at = left, now
            if not left:
                del self._flights[link]
            elif now - flight.moved_at < STALL_SECONDS + self._round_trip:
                in_flight += flight.size
        self._history.note(self.delivered, now)
        span = QUEUE_SECONDS + self._round_trip
        lately = self.delivered - self._history.at(now - span)
        self._kept_for_pushes = lately * PUSH_SECONDS / span
        self._room, self._looked_at = LEAST_BYTES + lately - in_flight, now
