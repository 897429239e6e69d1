"""Learns link rates from what receivers saw. A sender's own word never counts."""

import statistics
from collections.abc import Iterable, Set
from dataclasses import dataclass

import msgspec

from treecast_core.protocol.messages import Flow

HISTORY = 5
CLASS_WIDTH = 1.2
SAME = 0.85  # Two rates this close are one rate, measured twice.
COLLAPSE = 0.5
SLOW_SIBLING = 3
MIN_RATE = 1000


class Gauge(msgspec.Struct, array_like=True):
    """One link's capacity."""

    samples: list[int] = []
    peak: int = 0
    checked_round: int | None = None  # When the link was last seen full, or probed.

    @property
    def rate(self) -> int | None:
        return statistics.median_high(self.samples) if self.samples else None

    def note(self, rate: int, *, full: bool, probe: bool, guess: float, round_number: int) -> None:
        """A link that was not full only shows that it can do at least this much."""
        rate, before = max(MIN_RATE, rate), self.rate
        if full or probe:
            self.checked_round = round_number
        if not full and rate < (SAME * before if before else guess):
            return
        self.samples = [*self.samples, rate if full else max(rate, before or 0)][-HISTORY:]
        if before and probe and not SAME < rate / before < 1 / SAME:
            self.samples = [rate]
        elif before and (max(self.samples[-2:]) < COLLAPSE * before or min(self.samples[-2:]) > before / COLLAPSE):
            self.samples = self.samples[-2:]
        self.peak = max(self.rate or 0, int(self.peak * 0.8) if probe else self.peak)


class Downlink(msgspec.Struct, array_like=True):
    """Unknown, and taken as ample, until a device falls behind its siblings on its own."""

    rate: int | None = None

    def saw(self, intake: int) -> None:
        if self.rate and intake > self.rate:
            self.rate = intake if intake < self.rate / COLLAPSE else None

    def explains(self, intake: int) -> bool:
        return self.rate is not None and intake >= self.rate * 0.7


@dataclass(frozen=True)
class Sighting:
    flow: Flow
    intake: int  # From all of the receiver's senders together.
    all_limited: bool
    downlink: Downlink
    at: float


class Tally:
    """Adds up what one sender's receivers saw at about the same time."""

    def __init__(self) -> None:
        self._sightings: dict[str, Sighting] = {}

    def add(self, receiver: str, sighting: Sighting, audience: Set[str], max_age: float) -> Flow | None:
        """Returns the sender's whole flow, once all of `audience` have spoken."""
        self._sightings.pop(receiver, None)
        self._sightings[receiver] = sighting
        while sighting.at - next(iter(self._sightings.values())).at > max_age:
            del self._sightings[next(iter(self._sightings))]
        if not audience or not audience <= self._sightings.keys():
            return None
        batch, self._sightings = list(self._sightings.values()), {}
        rates = [each.flow.rate for each in batch]
        typical, lagging = statistics.median_high(rates), [each for each in batch if each.flow.limited]
        for each in lagging:
            if each.all_limited and SLOW_SIBLING * each.intake < typical:
                each.downlink.rate = max(MIN_RATE, each.intake)
        full = any(not each.downlink.explains(each.intake) for each in lagging)
        return Flow(sighting.flow.sender, sum(rates), full, any(each.flow.probe for each in batch))


def classes(rates: Iterable[float]) -> dict[float, float]:
    """Maps nearly equal rates to one, so that noise neither reshapes the trees nor slows the planner."""
    groups: list[list[float]] = []
    for rate in sorted(rates):
        if not groups or rate > groups[-1][0] * CLASS_WIDTH:
            groups.append([])
        groups[-1].append(rate)
    return {rate: group[len(group) // 2] for group in groups for rate in group}
