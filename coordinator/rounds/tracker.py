"""What each member of a round has been told, and what must be said again since a broker may drop anything. Pure."""

from collections.abc import Callable
from dataclasses import dataclass

from treecast_core.protocol.messages import Assignment, Place

MAX_PAUSE_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Sent:
    place: Place
    assignment: Assignment


@dataclass(slots=True)
class _Wait:
    until: float
    pause: float


class PlaceTracker:
    def __init__(self) -> None:
        self._sent: dict[str, Sent] = {}
        self._owed: set[str] = set()
        self._awaited: dict[str, _Wait] = {}  # Those from whom a status is due.

    @property
    def owes_any(self) -> bool:
        return bool(self._owed)

    def last_sent(self, name: str) -> Sent | None:
        return self._sent.get(name)

    def owe(self, name: str) -> None:
        """The member needs a new place, whether or not its part changes."""
        self.forget(name)
        self._owed.add(name)

    def forget(self, name: str) -> None:
        self._sent.pop(name, None)
        self._awaited.pop(name, None)
        self._owed.discard(name)

    def on_sent(self, name: str, sent: Sent) -> None:
        self._sent[name] = sent
        self._owed.discard(name)

    def expect_status(self, name: str, now: float, within: float) -> None:
        self._awaited[name] = _Wait(now + within, within)

    def expect_nothing(self, name: str) -> None:
        self._awaited.pop(name, None)

    def resend_soon(self, name: str, now: float, within: float) -> None:
        self._awaited[name] = _Wait(now, within)

    def take_overdue(self, now: float, can_answer: Callable[[str], bool]) -> list[str]:
        """Those whose place is to be sent again. A device answers a place that it already has with its status."""
        overdue = [name for name, wait in self._awaited.items() if wait.until <= now and can_answer(name)]
        for name in overdue:
            self.expect_status(name, now, min(MAX_PAUSE_SECONDS, 2 * self._awaited[name].pause))
        return overdue
