"""One parent, and the stripes that we take from it."""

from dataclasses import dataclass

from treecast_core.protocol.messages import Peer
from treecast_core.protocol.names import ROOT
from treecast_core.relay.receiving.patience import Watch, Way
from treecast_core.relay.wire.frames import Unsubscribe
from treecast_core.relay.wire.link import Link

UNKNOWN_ROUND_TRIP = 0.25


@dataclass
class Feed:
    peer: Peer
    watch: Watch
    dial_at: float
    wanted: int = 0
    depth: int = 0
    link: Link | None = None
    answered: bool = False

    def way(self, expected_rate: int, chunk_size: int) -> Way:
        rate = (self.link.meter.recent_rate if self.link else 0) or expected_rate
        round_trip = self.link.round_trip if self.link else UNKNOWN_ROUND_TRIP
        return Way(rate, round_trip, self.depth, chunk_size, self.peer.id == ROOT)

    def leave(self) -> None:
        if self.link:
            self.link.set_reading(True)
            self.link.send(Unsubscribe())
