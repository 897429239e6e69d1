"""Which publish may leave for the broker, and when. Pure: time is an argument."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass

MAX_QUEUED = 100_000
RATE_SECONDS = 1.25  # We spread a second's allowance over this long, since the network can bunch packets up.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1.0, 30.0
STUCK_SECONDS = 60

Slot = tuple[str, bytes | None]


@dataclass(slots=True)
class Publish:
    topic: str
    payload: bytes
    qos: int
    retain: bool

    @property
    def slot(self) -> Slot:
        """Of the publishes that share a slot, only the newest is worth sending."""
        return self.topic, None if self.retain else self.payload


class PublishQueue:
    """`window` is the broker's limit on unacknowledged publishes, which paho ignores. A `rate` of 0 is no limit."""

    def __init__(self, window: int, rate: int, urgent_topic: str) -> None:
        self._window, self._rate, self._urgent_topic = window, rate, urgent_topic
        self._waiting: OrderedDict[Slot, Publish] = OrderedDict()
        self._newest_sent: dict[Slot, Publish] = {}
        self._unacknowledged = 0
        self._sent_at: deque[float] = deque(maxlen=rate or 1)
        self._paused_until, self._pause = -math.inf, MIN_PAUSE_SECONDS

    def __len__(self) -> int:
        return len(self._waiting)

    def is_stuck(self, now: float) -> bool:
        """A broker that discards publishes without an answer fills the window for good."""
        return self._unacknowledged >= self._window and now - self._sent_at[-1] > STUCK_SECONDS

    def add(self, publish: Publish) -> bool:
        """Returns whether there was room. A replacement takes the older one's place in the line."""
        if older := self._waiting.get(publish.slot):
            publish.qos = max(publish.qos, older.qos)
        elif len(self._waiting) >= MAX_QUEUED:
            return False
        self._waiting[publish.slot] = publish
        if publish.topic == self._urgent_topic:
            self._waiting.move_to_end(publish.slot, last=False)
        return True

    def due_at(self) -> float:
        """When the next publish may leave: never, while there is none or the window is full."""
        if not self._waiting or self._unacknowledged >= self._window:
            return math.inf
        if 0 < self._rate == len(self._sent_at):
            return max(self._paused_until, self._sent_at[0] + RATE_SECONDS)
        return self._paused_until

    def take(self, now: float) -> Publish | None:
        if now < self.due_at():
            return None
        slot, publish = self._waiting.popitem(last=False)
        self._newest_sent[slot] = publish
        self._unacknowledged += 1
        self._sent_at.append(now)
        return publish

    def settle(self, publish: Publish) -> None:
        """The broker has taken it, or has refused it for good."""
        self._forget(publish)
        if publish.qos:  # Others get no answer, and so say nothing of the broker's state.
            self._pause = MIN_PAUSE_SECONDS

    def retry(self, publish: Publish, now: float) -> None:
        """The broker has no room for now. Sending a replaced publish again would undo the newer one."""
        if self._forget(publish) and publish.slot not in self._waiting:
            self.add(publish)
        if now >= self._paused_until:
            self._paused_until, self._pause = now + self._pause, min(MAX_PAUSE_SECONDS, 2 * self._pause)

    def _forget(self, publish: Publish) -> bool:
        """Returns whether nothing newer was sent in its slot."""
        self._unacknowledged -= 1
        if is_newest := self._newest_sent.get(publish.slot) is publish:
            del self._newest_sent[publish.slot]
        return is_newest
