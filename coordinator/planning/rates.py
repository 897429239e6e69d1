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
BEHIND, FAR_BEHIND = 0.8, 0.3
ENOUGH_STRIKES = 4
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
    """Unknown, and taken as ample, until a device keeps falling behind its siblings under all of its parents."""

    rate: int | None = None
    strikes: int = 0

    def saw(self, intake: int, *, all_limited: bool) -> None:
        self.strikes *= all_limited
        if self.rate and intake > self.rate:
            self.rate = intake if intake * SAME < self.rate else None

    def judge(self, intake: int, share: float) -> bool:
        """`share` compares its flow from one parent with its siblings'. Returns whether the downlink may be why."""
        self.strikes = 0 if share > BEHIND else self.strikes + (2 if share < FAR_BEHIND else 1)
        if self.strikes >= ENOUGH_STRIKES:
            self.rate, self.strikes = max(MIN_RATE, intake), 0
        return self.strikes > 0 or (self.rate is not None and intake >= BEHIND * self.rate)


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
        if not audience:
            return None
        self._sightings.pop(receiver, None)
        self._sightings[receiver] = sighting
        while sighting.at - next(iter(self._sightings.values())).at > max_age:
            del self._sightings[next(iter(self._sightings))]
        if not audience <= self._sightings.keys():
            return None
        batch, self._sightings = list(self._sightings.values()), {}
        rates = [each.flow.rate for each in batch]
        typical, full = max(1, statistics.median_high(rates)), False
        for each in batch:
            if each.flow.limited:
                full |= not (each.all_limited and each.downlink.judge(each.intake, each.flow.rate / typical))
        return Flow(sighting.flow.sender, sum(rates), full, any(each.flow.probe for each in batch))


def classes(rates: Iterable[float]) -> dict[float, float]:
    """Maps nearly equal rates to one, so that noise neither reshapes the trees nor slows the planner."""
    groups: list[list[float]] = []
    for rate in sorted(rates):
        if not groups or rate > groups[-1][0] * CLASS_WIDTH:
            groups.append([])
        groups[-1].append(rate)
    return {rate: group[len(group) // 2] for group in groups for rate in group}
