"""Which link sends next: round-robin, within the upload limit and the plan's rates. Pure: time is an argument."""

import heapq
import itertools
import math
from dataclasses import dataclass

from treecast_core.relay.sending.streams import FirstReady, SendQueue
from treecast_core.relay.wire.frames import pack

LIMIT_SLACK_SECONDS = 0.02  # Timers fire late, and this much of the lost time is made up.
LEAD_SECONDS = 0.05
LAG_SECONDS = 0.2
PEAK_SECONDS, PEAK_BYTES = 0.3, 1 << 20  # The peak rate is taken over this long, or over this much on a fast link.


@dataclass
class _Pacing:
    due: float  # When the link's next frame is due, at its planned rate.
    has_backlog: bool = False  # Its next frame has had to wait.
    is_held_back: bool = False

    def rest(self, now: float, *, has_backlog: bool = False) -> None:
        """The link has nothing to send, so it is not behind."""
        self.has_backlog = has_backlog
        self.due = max(self.due, now)


class Scheduler:
    def __init__(self, first_ready: FirstReady, limit: int) -> None:
        """`limit` is in bytes a second, and 0 means none."""
        self.sent_bytes = 0
        self.peak_rate = 0
        self._first_ready, self._limit = first_ready, limit
        self._pacing: dict[SendQueue, _Pacing] = {}
        self._line: dict[SendQueue, int] = {}  # In order, each with the count of limit waits when it joined.
        self._held_back: list[tuple[float, int, SendQueue]] = []  # A heap, by the time of release.
        self._tie_breakers = itertools.count()
        self._limit_waits = 0
        self._limit_free_at = 0.0
        self._contended_until = 0.0
        self._peak_began = -math.inf
        self._peak_bytes = 0

    def add(self, queue: SendQueue, now: float) -> None:
        """Takes in a queue, or starts its planned rate afresh."""
        self._pacing.setdefault(queue, _Pacing(now)).due = now
        self.wake(queue)

    def remove(self, queue: SendQueue) -> None:
        self._pacing.pop(queue, None)
        self._line.pop(queue, None)

    def wake(self, queue: SendQueue) -> None:
        """The queue may have something to send."""
        if queue in self._pacing:
            self._line.setdefault(queue, self._limit_waits)

    @property
    def resume_at(self) -> float:
        """After `next_frame` has given nothing, the time at which it may give more without anyone being woken."""
        if self._line:
            return self._limit_free_at
        return self._held_back[0][0] if self._held_back else math.inf

    def next_frame(self, now: float) -> tuple[SendQueue, bytes] | None:
        """A packed frame, which counts as sent."""
        while self._held_back and self._held_back[0][0] <= now:
            _, _, queue = heapq.heappop(self._held_back)
            if queue in self._pacing:
                self._pacing[queue].is_held_back = False
                self.wake(queue)
        while self._line:
            if self._limit_free_at > now:
                self._limit_waits += 1
                return None
            queue = next(iter(self._line))
            has_waited = self._line.pop(queue) != self._limit_waits
            pacing = self._pacing[queue]
            if data := self._take_turn(queue, pacing, has_waited, now):
                self._count(len(data), now)
                if queue.may_have_more:
                    self.wake(queue)
                else:
                    pacing.rest(now)
                return queue, data
        return None

    def _take_turn(self, queue: SendQueue, pacing: _Pacing, has_waited: bool, now: float) -> bytes | None:
        """TCP favours near children, and counts a link with two stripes as one. So while one child is behind its
        planned rate, the others are held to theirs."""
        rate = queue.rate
        pacing.has_backlog |= queue.is_blocked or has_waited
        if rate and pacing.has_backlog and pacing.due < now - LAG_SECONDS:
            self._contended_until = now + LAG_SECONDS
        if queue.is_blocked or pacing.is_held_back:
            return None
        if rate and now < self._contended_until and pacing.due > now + LEAD_SECONDS:
            pacing.is_held_back = True
            heapq.heappush(self._held_back, (pacing.due - LEAD_SECONDS / 2, next(self._tie_breakers), queue))
            return None
        if not (frame := queue.next_frame(self._first_ready, pacing.has_backlog, now)):
            pacing.rest(now, has_backlog=queue.lacks_credit)
            return None
        data = pack(frame)
        if rate:
            pacing.due = min(max(pacing.due, now - 2 * LAG_SECONDS), now + LEAD_SECONDS) + len(data) / rate
        return data

    def _count(self, size: int, now: float) -> None:
        self.sent_bytes += size
        if self._limit:
            self._limit_free_at = max(self._limit_free_at, now - LIMIT_SLACK_SECONDS) + size / self._limit
        seconds = now - self._peak_began
        if seconds >= PEAK_SECONDS or (seconds and self._peak_bytes >= PEAK_BYTES):
            self.peak_rate = max(self.peak_rate, int(self._peak_bytes / seconds))
            self._peak_began, self._peak_bytes = now, 0
        self._peak_bytes += size
        self.peak_rate = max(self.peak_rate, int(self._peak_bytes / PEAK_SECONDS))
