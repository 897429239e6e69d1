"""When a child should leave its parent. Pure: time and measurements are arguments."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from treecast_core.relay.wire.frames import HEARTBEAT_SECONDS

SILENCE_SECONDS = 2.0
REPAIR_SECONDS = 0.9
SLOWEST_RATE = 16_000  # Bytes a second: half of a 256 kbit/s uplink. We assume it until we have seen better.
TRICKLE_RATE = 2_000
TRICKLE_SHARE = 1 / 8
LOSS_RECOVERY_BYTES = 200_000
ROUND_TRIPS = 8
ROOT_LENIENCY = 3  # The root is the last fallback, and the busiest sender.


class Verdict(Enum):
    KEEP = auto()
    SILENT = auto()
    STALLED = auto()


@dataclass(frozen=True)
class PathEstimate:
    """What a child knows of the path from its parent."""

    rate: float
    round_trip: float
    depth: int
    chunk_size: int
    is_root: bool = False
    has_neighbours: bool = False  # Then `rate` may be far above this parent's, and there is no hurry to leave it.

    @property
    def _chunk_seconds(self) -> float:
        return self.chunk_size / max(self.rate, SLOWEST_RATE)

    @property
    def _leniency(self) -> int:
        return ROOT_LENIENCY if self.is_root else 1

    @property
    def overdue(self) -> float:
        """How long without a frame is worth telling the coordinator."""
        return self._leniency * (1.5 * HEARTBEAT_SECONDS + 2 * self.round_trip + 4 * self._chunk_seconds)

    @property
    def hold_up(self) -> float:
        """How long without progress is worth the handshakes with neighbours. By then a repair has had its chance."""
        return 2 * self.overdue + self._leniency * REPAIR_SECONDS

    @property
    def silence(self) -> float:
        """How long a healthy link can be quiet: TCP takes longer to recover on slow and distant ones."""
        rate = SLOWEST_RATE if self.has_neighbours else max(self.rate, SLOWEST_RATE)
        recovery = ROUND_TRIPS * self.round_trip + LOSS_RECOVERY_BYTES / rate
        return self._leniency * (SILENCE_SECONDS + recovery)

    @property
    def starvation(self) -> float:
        """Deeper devices wait longer, so that a repair above them comes first and their subtree stays together."""
        if self.is_root:  # Nobody has more than the root.
            return math.inf
        return 2 * self.silence + self.depth * (SILENCE_SECONDS + 2 * self._chunk_seconds)


@dataclass
class Timers:
    last_heard: float
    paid_until: float  # Each verified chunk pays for some waiting. Heartbeats pay for none.

    def progress(self, size: float, expected_rate: float, now: float) -> None:
        self.paid_until = min(now, self.paid_until + size / max(TRICKLE_RATE, expected_rate * TRICKLE_SHARE))

    def reset(self, now: float) -> None:
        """The wait so far was not the parent's fault."""
        self.last_heard = self.paid_until = now

    def judge(self, path: PathEstimate, now: float) -> Verdict:
        if now - self.last_heard > path.silence:
            return Verdict.SILENT
        if now - self.paid_until > path.starvation:
            return Verdict.STALLED
        return Verdict.KEEP
