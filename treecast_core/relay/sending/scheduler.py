"""Which link sends next: by urgency and in turn, within the upload limit and the send window. Pure."""

import math
from collections.abc import Callable

from treecast_core.relay.limit import RateLimit
from treecast_core.relay.sending.streams import FirstReady, SendQueue, Urgency
from treecast_core.relay.wire.frames import pack

FAIR_TURN = 4
WINDOW_POLL_SECONDS = 0.025  # No event tells of an acknowledgement.


class Scheduler:
    def __init__(self, first_ready: FirstReady, has_room: Callable[[bool, float], bool], limit: RateLimit) -> None:
        self.sent_bytes = 0
        self._first_ready, self._has_room = first_ready, has_room
        self._lines: list[dict[SendQueue, None]] = [{} for _ in Urgency]
        self._limit = limit
        self._pull_turns = 0

    def wake(self, queue: SendQueue) -> None:
        """The queue may have something to send."""
        if not queue.is_blocked and (urgency := queue.urgency) is not None:
            self._lines[urgency][queue] = None

    def remove(self, queue: SendQueue) -> None:
        for line in self._lines:
            line.pop(queue, None)

    @property
    def is_held_back(self) -> bool:
        return any(self._lines)

    def resume_at(self, now: float) -> float:
        """After `next_frame` has given nothing, the time at which it may give more without anyone being woken."""
        if not self.is_held_back:
            return math.inf
        return self._limit.free_at if self._limit.free_at > now else now + WINDOW_POLL_SECONDS

    def next_frame(self, now: float) -> tuple[SendQueue, bytes] | None:
        """A packed frame, which counts as sent. Its queue is out of the line until it is woken again."""
        for urgency, line in enumerate(self._lines):
            while line:
                if self._limit.free_at > now or not (
                    urgency == Urgency.UNBOUNDED or self._has_room(urgency == Urgency.PUSH, now)
                ):
                    return None
                queue = self._next_puller(line) if urgency == Urgency.PULL else next(iter(line))
                self.remove(queue)
                if frame := queue.next_frame(self._first_ready, now):
                    data = pack(frame)
                    self.sent_bytes += len(data)
                    self._limit.spend(len(data), now)
                    return queue, data
        return None

    def _next_puller(self, line: dict[SendQueue, None]) -> SendQueue:
        """The round ends with its last device, so the one that lacks most goes first. That is its own word, though,
        so some turns go to whoever has waited longest."""
        self._pull_turns += 1
        return max(line, key=lambda queue: queue.need) if self._pull_turns % FAIR_TURN else next(iter(line))
