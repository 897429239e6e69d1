"""How many bytes to let gather in a socket before it wakes us. Pure.

Waking for every packet costs a quarter of an agent's time. So a steady flow is read only a few times in each tick.
"""

from dataclasses import dataclass

READS_PER_TICK = 4
STEP_BYTES = 4 << 10
MAX_BYTES = 64 << 10


@dataclass
class ReadBatch:
    size: int = 0
    _received: int = 0

    def tick(self, received: int, *, is_urgent: bool) -> bool:
        """`received` is the flow's total so far. Returns whether `size` has changed."""
        lately, self._received, before = received - self._received, received, self.size
        self.size = 0 if is_urgent else min(MAX_BYTES, lately // READS_PER_TICK // STEP_BYTES * STEP_BYTES)
        return self.size != before
