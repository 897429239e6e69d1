"""Learns link rates from what receivers saw. A sender's own word never counts."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

import msgspec

from treecast_core.protocol.messages import MAX_FLOW, Flow

HISTORY = 5
NOTABLE_CHANGE = 1.1
# How far below and above its middle a class reaches. To overrate a link slows everyone; to underrate it wastes little.
FIRM_CLASS, ROUGH_CLASS = (1.12, 1.25), (1.4, 1.6)
FIRM_BYTES = 600_000
FIRM_SAMPLES, LOSSY_RATE = 3, 400_000  # On a slower link, one lost packet can spoil a sample.
SAME = 0.85  # Two rates this close are one rate, measured twice.
COLLAPSE, SURGE = 0.2, 1.6  # One sample beyond these is no noise.
SLUMP = 0.65  # Nor are two in a row below this.
BEHIND, FAR_BEHIND = 0.8, 0.3
ENOUGH_STRIKES = 4
FULL_SHARE = 0.3  # A full uplink holds back much of what it carries, not just one thin flow.
MIN_RATE = 1000
STRAGGLER_REPORTS = 3
FAIR_SECONDS, FAIR_BYTES = 0.3, 128 << 10  # A few frames more or less must not matter.
AMPLE_BYTES = 1 << 20  # On a fast link this much will do, however short.


class UplinkEstimate(msgspec.Struct, array_like=True):
    """One link's capacity."""

    samples: list[int] = []
    peak: int = 0
    checked_round: int | None = None  # When the link was last seen full, or probed.
    evidence: int = 0  # Bytes behind the samples.

    @property
    def rate(self) -> int | None:
        return statistics.median_low(self.samples) if self.samples else None

    @property
    def cautious_rate(self) -> int | None:
        """One poor sample changes no plan, but a plan that changes anyway should not lean on that link."""
        return self.samples[-1] if self.rate and self.samples[-1] < SLUMP * self.rate else self.rate

    @property
    def has_collapsed(self) -> bool:
        return self.rate is not None and self.rate < COLLAPSE * self.peak

    @property
    def is_rough(self) -> bool:
        return self.evidence < FIRM_BYTES or (len(self.samples) < FIRM_SAMPLES and (self.rate or 0) < LOSSY_RATE)

    def note(self, sample: "RateSample", guess: float, round_number: int) -> bool:
        """A link that was not full only shows that it can do at least this much. Returns whether the rate moved."""
        rate, before = max(MIN_RATE, sample.rate), self.rate
        if sample.full or sample.probe:
            self.checked_round = round_number
        if not sample.full and rate < (SAME * before if before else guess):
            return False
        if before and not sample.full and (SAME * rate < before or sample.size < FIRM_BYTES):  # Bursts look fast.
            rate = before
        outweighs = sample.full and sample.size > self.evidence
        self.samples, self.evidence = [*self.samples, rate][-HISTORY:], self.evidence + sample.size
        is_news = before and not (SAME < rate / before < 1 / SAME if sample.probe else COLLAPSE < rate / before < SURGE)
        if outweighs or (is_news and (rate < (before or 0) or sample.probe or sample.size > FIRM_BYTES)):
            self.samples, self.evidence = [rate], sample.size
        elif before and max(self.samples[-2:]) < SLUMP * before:
            self.samples = self.samples[-2:]
        self.evidence = min(MAX_FLOW, self.evidence)
        self.peak = max(self.rate or 0, int(self.peak * 0.8) if sample.probe else self.peak)
        return not (before and 1 / NOTABLE_CHANGE < (self.rate or 0) / before < NOTABLE_CHANGE)


class DownlinkEstimate(msgspec.Struct, array_like=True):
    """Unknown, and taken as ample, until a device keeps falling behind its siblings under all of its parents."""

    rate: int | None = None
    strikes: int = 0

    def saw(self, intake: int, *, all_limited: bool) -> None:
        """A little more than the known rate corrects it. Much more shows that it was no limit."""
        if not all_limited:
            self.strikes = 0
        if self.rate and intake > self.rate:
            self.rate = intake if intake * SAME < self.rate else None

    def judge(self, intake: int, share: float) -> None:
        """`share` compares its flow from one parent with its siblings'."""
        self.strikes = 0 if share > BEHIND else self.strikes + (2 if share < FAR_BEHIND else 1)
        if self.strikes >= ENOUGH_STRIKES:
            self.rate, self.strikes = max(MIN_RATE, intake), 0

    def may_be_full(self, intake: int) -> bool:
        return self.strikes > 0 or (self.rate is not None and intake >= BEHIND * self.rate)


@dataclass(frozen=True)
class Observation:
    """A flow, and what else its receiver saw at the time."""

    flow: Flow
    intake: int  # From all of its senders together.
    all_limited: bool
    downlink: DownlinkEstimate

    def compare(self, sibling_rate: int) -> None:
        if self.flow.limited and self.all_limited and self.intake:  # To get nothing at all is an outage.
            self.downlink.judge(self.intake, self.flow.rate / max(1, sibling_rate))

    @property
    def blames_sender(self) -> bool:
        return self.flow.limited and not self.downlink.may_be_full(self.intake)


@dataclass(frozen=True)
class RateSample:
    rate: int
    size: int
    full: bool
    probe: bool = False
    intake: int = 0  # What a typical receiver took from all of its senders.
    receivers: int = 0


class FlowAggregator:
    """Adds up what one sender's receivers saw, until all have spoken and it is enough to judge by."""

    def __init__(self, audience: Set[str]) -> None:
        self.audience = audience
        self._observations: dict[str, Observation] = {}
        self._covered: set[str] = set()
        self._reports: Counter[str] = Counter()
        self._typical_rate = 0

    def add(self, receiver: str, observation: Observation, known_rate: int | None) -> RateSample | None:
        flow = observation.flow
        if (earlier := self._observations.get(receiver)) and not flow.probe:
            flow = _joined(earlier.flow, flow)
        self._observations[receiver] = replace(observation, flow=flow)
        self._reports[receiver] += 1
        if flow.microseconds >= FAIR_SECONDS * 1e6 or flow.size >= AMPLE_BYTES:
            self._covered.add(receiver)
        if not self.audience <= self._covered:
            if self._typical_rate and self._is_straggler(receiver):
                observation.compare(self._typical_rate)  # With what its siblings got before they finished.
            return None
        batch = [self._observations[name] for name in self._covered]
        rates = [each.flow.rate for each in batch]
        seconds = statistics.median(each.flow.microseconds for each in batch) / 1e6
        if max(sum(rates), known_rate or 0) * seconds < FAIR_BYTES:
            return None
        self._observations, self._covered, self._reports = {}, set(), Counter()
        self._typical_rate = statistics.median_high(rates)
        for each in batch:
            each.compare(self._typical_rate)
        return _sample_of(batch)

    def _is_straggler(self, receiver: str) -> bool:
        """It goes on reporting, and none of the others does."""
        others = (count for name, count in self._reports.items() if name != receiver)
        return self._reports[receiver] >= STRAGGLER_REPORTS and all(count <= 1 for count in others)


def _joined(earlier: Flow, later: Flow) -> Flow:
    longer = max(later, earlier, key=lambda each: each.microseconds)
    size, microseconds = earlier.size + later.size, earlier.microseconds + later.microseconds
    return Flow(later.sender, size, microseconds, longer.limited, earlier.probe)


def _sample_of(batch: list[Observation]) -> RateSample:
    flows = [each.flow for each in batch]
    rate, size = sum(flow.rate for flow in flows), sum(flow.size for flow in flows)
    held_back = sum(each.flow.rate + MIN_RATE for each in batch if each.blames_sender)
    full = held_back > FULL_SHARE * (rate + len(batch) * MIN_RATE)
    if probe := any(flow.probe for flow in flows):
        # Its flows begin together and end apart. The last ones have the link to themselves, so the sum is too
        # high; or they are waiting to resend, so all bytes over the longest time is too low.
        rate = int(math.sqrt(rate * size * 1e6 / max(flow.microseconds for flow in flows)))
    return RateSample(rate, size, full, probe, statistics.median_high(each.intake for each in batch), len(batch))


def classes(rates: Iterable[float], *, rough: bool = False) -> dict[float, float]:
    """Maps nearly equal rates to one, so that noise neither reshapes the trees nor slows the planner."""
    mapping: dict[float, float] = {}
    parts, (below, above) = [sorted(rates)], ROUGH_CLASS if rough else FIRM_CLASS
    while parts:
        if part := parts.pop():
            middle = part[len(part) // 2]
            low, high = bisect_left(part, middle / below), bisect_right(part, middle * above)
            mapping |= dict.fromkeys(part[low:high], middle)
            parts += [part[:low], part[high:]]
    return mapping
