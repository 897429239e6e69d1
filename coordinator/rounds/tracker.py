"""What each member of a round has been told, and what must be said again since a broker may drop anything. Pure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from treecast_core.protocol.messages import Place

MAX_PAUSE_SECONDS = 300


@dataclass(slots=True)
class _Sent:
    place: Place
    payload: bytes


@dataclass(slots=True)
class _Wait:
    until: float
    pause: float


class PlaceTracker:
    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}
        self._owed: set[str] = set()
        self._awaited: dict[str, _Wait] = {}  # Those from whom a status is due.

    @property
    def owes_any(self) -> bool:
        return bool(self._owed)

    def last_place(self, name: str) -> Place | None:
        return self._sent[name].place if name in self._sent else None

    def last_payload(self, name: str) -> bytes:
        return self._sent[name].payload if name in self._sent else b""

    def payloads(self) -> Iterator[tuple[str, bytes]]:
        return ((name, sent.payload) for name, sent in self._sent.items())

    def owe(self, name: str) -> None:
        """The member needs a new place, whether or not its part changes."""
        self.forget(name)
        self._owed.add(name)

    def forget(self, name: str) -> None:
        self._sent.pop(name, None)
        self._awaited.pop(name, None)
        self._owed.discard(name)

    def on_sent(self, name: str, place: Place, payload: bytes) -> None:
        self._sent[name] = _Sent(place, payload)
        self._owed.discard(name)

    def expect_status(self, name: str, now: float, within: float) -> None:
        self._awaited[name] = _Wait(now + within, within)

    def expect_nothing(self, name: str) -> None:
        self._awaited.pop(name, None)

    def resend_soon(self, name: str, now: float, within: float) -> None:
        self._awaited[name] = _Wait(now, within)

    def take_overdue(self, now: float, can_answer: Callable[[str], bool]) -> list[tuple[str, bytes]]:
        """The places to send again. A device answers a place that it already has with its status."""
        overdue = [name for name, wait in self._awaited.items() if wait.until <= now and can_answer(name)]
        for name in overdue:
            self.expect_status(name, now, min(MAX_PAUSE_SECONDS, 2 * self._awaited[name].pause))
        return [(name, self._sent[name].payload) for name in overdue]
