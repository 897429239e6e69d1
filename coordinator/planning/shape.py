"""Chooses how many stripes to use and how fast each runs, before any tree is built.

An uplink is cut into slots of one `unit` of rate; each slot feeds one child in one tree.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from coordinator.planning.model import Job, Node
from treecast_core.protocol.messages import MAX_CHILDREN

SLOWDOWNS = (1, 2 / 3, 1 / 2, 1 / 4, 1 / 8)  # Slower stripes allow wider, shallower trees.
MOST_STRIPES = 3  # More would fit unequal uplinks better, but pulling does that anyway.
LEAST_PULLED_STRIPES = 2  # A slow parent shows when another stripe overtakes its own.
ROOT_SHARE = 0.85
STAR_MARGIN = 0.85  # Downlinks that nobody has measured may eat a smaller gain than this.
HOP_SECONDS = 0.05
STRIPE_SECONDS, STRIPE_SHARE = 0.2, 0.02  # Each stripe costs every device a handshake, and a link to tend.
MIN_CHUNKS_PER_STRIPE = 4


def root_slots(up: float, shape: "Shape") -> int:
    """Some of its uplink stays unplanned, so that first copies run ahead and relays have something to trade."""
    slots = up / shape.unit + 1e-9
    return max(int(ROOT_SHARE * slots), min(shape.stripes, int(slots)))


def device_slots(up: float, unit: float) -> int:
    """To the nearest: what one relay sheds, another has room for."""
    return min(MAX_CHILDREN, int(up / unit + 0.5))


def transfer_seconds(job: Job, stripes: int, unit: float, depth: int, round_trip: float) -> float:
    flow = job.size / (stripes * unit)
    hop = min(job.chunk_size, job.size) / unit + HOP_SECONDS + round_trip / 2
    return flow + (stripes - 1) * (STRIPE_SECONDS + STRIPE_SHARE * flow) + max(0, depth - 1) * hop


@dataclass(frozen=True)
class Shape:
    stripes: int
    unit: float


class Supply:
    """The uplinks that can feed some receivers, counted by kind so that fleet size hardly matters."""

    def __init__(self, source_up: float, nodes: list[Node]) -> None:
        self._source_up = source_up
        self._kinds = Counter((node.up, node.reachable, node.holds) for node in nodes)
        self._receivers = sum(count for (_, _, holds), count in self._kinds.items() if not holds)
        self._hidden = sum(n for (_, reachable, holds), n in self._kinds.items() if not holds and not reachable)
        self._fastest_down = max((node.down for node in nodes if not node.holds), default=math.inf)

    def suffices(self, shape: Shape, share: float = 1) -> bool:
        """Whether there are slots enough, with receivers giving `share` of their uplinks."""
        total = reachable_slots = at_sources = root_slots(self._source_up, shape)
        for (up, reachable, holds), count in self._kinds.items():
            offered = count * device_slots(up * (1 if holds else share), shape.unit)
            total += offered
            reachable_slots += offered * reachable
            at_sources += offered * (holds and (reachable or self._hidden < self._receivers))
        k = shape.stripes
        return at_sources >= k and total >= k * self._receivers and reachable_slots >= k * self._hidden

    def fastest(self, stripes: int) -> Shape:
        receivers = max(1, self._receivers)
        low = ROOT_SHARE * self._source_up / (stripes * receivers)  # A star always works.
        everyone = self._source_up + sum(up * count for (up, _, _), count in self._kinds.items())
        high = min(self._fastest_down, everyone / receivers) / stripes
        if high <= low or self.suffices(Shape(stripes, high)):
            return Shape(stripes, high)
        for _ in range(24):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.suffices(Shape(stripes, middle)) else (low, middle)
        return Shape(stripes, low)

    def best(self, job: Job, round_trip: float) -> Shape:
        def seconds(shape: Shape) -> float:
            return transfer_seconds(job, shape.stripes, shape.unit, self._depth(shape), round_trip)

        star_rate = min(self._fastest_down, self._source_up / max(1, self._receivers))
        best = min(self._candidates(job), key=seconds)
        return best if seconds(best) < STAR_MARGIN * job.size / star_rate else Shape(1, ROOT_SHARE * star_rate)

    def _candidates(self, job: Job) -> Iterator[Shape]:
        most = min(MOST_STRIPES, int(job.size / job.chunk_size / MIN_CHUNKS_PER_STRIPE))
        for stripes in range(LEAST_PULLED_STRIPES if job.is_pulled else 1, 1 + max(1, most)):
            unit = self.fastest(stripes).unit
            yield from (Shape(stripes, unit * slowdown) for slowdown in SLOWDOWNS)

    def _depth(self, shape: Shape) -> int:
        """Of a tree that gets an even share of each kind of relay, the widest on top."""
        width, relays = float(root_slots(self._source_up, shape)), []
        for (up, reachable, holds), count in self._kinds.items():
            fan = device_slots(up, shape.unit) if reachable or self._hidden < self._receivers else 0
            if holds:
                width += count * fan
            elif fan:
                relays.append([fan, count / shape.stripes])
        relays.sort()
        width, left, depth = width / shape.stripes, float(self._receivers), 1
        while width < left - 0.5 and relays:
            if relays[-1][0] == 1:  # Only chains are left.
                return depth + math.ceil(left / width) - 1
            left, room, width, depth = left - width, width, 0, depth + 1
            while room > 0 and relays:
                taken = min(room, relays[-1][1])
                width, room, relays[-1][1] = width + taken * relays[-1][0], room - taken, relays[-1][1] - taken
                if relays[-1][1] <= 0:
                    relays.pop()
        return depth
