"""What a download knows of one peer that it takes chunks from. Pure: time is an argument."""

from dataclasses import dataclass, field

from treecast_core.relay.content import chunks
from treecast_core.relay.tempo import History

FIRST_WINDOW = 3
MAX_WINDOW = 64
SHRINK = 0.8


@dataclass
class Source:
    round_trip: float
    to_push: int = 0
    to_send: int = 0  # What we have pulled from it, and still count on.
    offered: int = 0
    offers: History = field(default_factory=History)
    claimed: int = 0
    claimed_at: float = 0  # Since when we have waited for an answer to a claim.
    overdue: int = 0  # What may be pulled from another without waiting for its answer.
    quick_seconds: float = 0  # An answer within this time widens the window.
    knows_need: bool = False
    window: float = FIRST_WINDOW
    asked: dict[int, float] = field(default_factory=dict)  # A source that never answers keeps its window full.

    @property
    def room(self) -> int:
        return int(self.window) - len(self.asked)

    @property
    def expected(self) -> int:
        return self.to_push | self.to_send

    def asked_before(self, time: float) -> int:
        due = time - self.round_trip
        return self.to_send and self.to_send & chunks.set_of(index for index, at in self.asked.items() if at < due)

    def pull(self, pulled: int, now: float) -> None:
        self.to_send |= pulled
        self.asked.update(dict.fromkeys(chunks.members(pulled), now))

    def claim(self, claimed: int, now: float) -> None:
        self.claimed_at = self.claimed_at if self.claimed else now
        self.claimed |= claimed

    def release(self, released: int) -> None:
        self.to_push &= ~released
        self.to_send &= ~released

    def forget_pulls(self) -> None:
        self.asked, self.to_send = {}, 0

    def on_news(self, offered: int, shed: int, now: float) -> None:
        self.offered = offered
        if not shed:
            return
        self.release(shed)
        if self.claimed & shed:
            self.claimed, self.claimed_at, self.overdue = self.claimed & ~shed, now, 0
        for index in [index for index in self.asked if shed >> index & 1]:
            del self.asked[index]
            self.window = max(1, self.window / 2)

    def on_chunk(self, index: int, now: float) -> bool:
        """Returns whether it was pulled."""
        self.release(1 << index)
        if (asked_at := self.asked.pop(index, None)) is None:
            return False
        if now - asked_at > self.quick_seconds + self.round_trip:
            self.window = max(1, self.window * SHRINK)
        elif self.room <= self.window / 2 + 1:  # A window that we do not use has proved nothing.
            self.window = min(MAX_WINDOW, self.window + 1)
        return True
