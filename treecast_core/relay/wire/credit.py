"""A receiver's account of one stream's credit. Pure."""

from dataclasses import dataclass

GRANT_SHARE = 1 / 4  # Smaller grants would cost more frames than they are worth.


@dataclass
class ReceiveWindow:
    """Amounts are the cost of all chunks since the stream opened, so a grant that is repeated does no harm."""

    size: int
    granted: int = 0
    received: int = 0
    consumed: int = 0

    def receive(self, cost: int) -> bool:
        """Returns whether the sender had credit left for this chunk."""
        if self.received >= self.granted:
            return False
        self.received += cost
        return True

    def consume(self, cost: int) -> None:
        self.consumed += cost

    def grant(self) -> bool:
        """Raises `granted` if enough has been consumed, and returns whether it did."""
        if self.consumed + self.size - self.granted < GRANT_SHARE * self.size:
            return False
        self.granted = self.consumed + self.size
        return True
