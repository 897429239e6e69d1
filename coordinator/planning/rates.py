"""Link rates, from what hosts report during a round. Pure.

A rough guess is enough, and one that is too high costs least, since what a relay sheds is pulled from others. So an
uplink's rate is the best of its last few samples. A sample from a time when the uplink was not full only shows that it
can do at least that much, and counts only if it beats the others. A downlink is taken as ample until its device keeps
receiving much less than the fleet does.
"""

import math
import statistics

import msgspec
from msgspec.structs import replace

from treecast_core.protocol.messages import Traffic

GUESSED_UP = 1_200_000  # About 10 Mbit/s, until something has been measured.
GUESSED_SHARE = 1 / 4
MIN_RATE = 1000
HISTORY, ENOUGH_SAMPLES = 9, 3
STEPS_PER_DOUBLING = 1.5
FAR = 2  # Rates that differ by this factor call for different plans.
AMPLE, AMPLE_SAMPLES = 64, 12  # Empty samples count too, so this lasts about a second.
AS_FAST = 0.8
ENOUGH_STRIKES = 6


class UplinkEstimate(msgspec.Struct, array_like=True):
    samples: list[int] = []

    @property
    def rate(self) -> int | None:
        best = max(self.samples, default=0)
        return best if len(self.samples) >= ENOUGH_SAMPLES or best > GUESSED_UP else None

    def note(self, traffic: Traffic) -> None:
        if traffic.send_rate > (0 if traffic.is_uplink_full else max(self.samples, default=GUESSED_UP)):
            self.samples = [*self.samples, max(MIN_RATE, traffic.send_rate)][-HISTORY:]


class DownlinkEstimate(msgspec.Struct, array_like=True):
    rate: int | None = None
    strikes: int = 0

    def note(self, rate: int, fleet_rate: float) -> None:
        """To get nothing at all is an outage, and says nothing of the link."""
        self.strikes = self.strikes + 1 if 0 < rate < fleet_rate / FAR else 0
        if self.strikes >= ENOUGH_STRIKES:
            self.rate, self.strikes = max(MIN_RATE, rate), 0
        elif self.rate and rate > FAR * self.rate:
            self.rate = None


class FleetRate:
    """What the devices of a round receive. No few of them can move the median."""

    def __init__(self) -> None:
        self.median = self.total = 0
        self._latest: dict[str, int] = {}
        self._fresh = 0

    def note(self, device: str, rate: int) -> None:
        self.total += rate - self._latest.get(device, 0)
        self._latest[device] = rate
        self._fresh += 1
        if self._fresh > len(self._latest):  # Once for each round of reports, so that a large fleet costs little.
            self.median, self._fresh = statistics.median_low(self._latest.values()), 0


class RootWatch:
    """A few children cannot tell the root's uplink from their own downlinks. So if the root surges once it feeds more
    of them, and the relays add less than it does, plans take it as ample for a few samples. If each of many then gets
    what each of the few did, that is the fleet's usual downlink."""

    def __init__(self, uplink: UplinkEstimate, usual_downlink: DownlinkEstimate) -> None:
        self._uplink, self._usual_downlink = uplink, usual_downlink
        self._planned_with = uplink.rate or 0
        self._few: Traffic | None = None  # The best sample with about as few receivers as the first had.
        self._ample_samples: int | None = None  # How many are left, once it has surged.

    @property
    def rate(self) -> int | None:
        return self._planned_with if self._ample_samples else self._uplink.rate

    def note(self, traffic: Traffic, fleet_rate: int = 0) -> bool:
        """`fleet_rate` is what all devices receive together. Returns whether to plan again."""
        if traffic.send_rate:
            has_surged = self._is_surge(traffic) and FAR * traffic.send_rate > fleet_rate
            self._take_in(traffic)
            if has_surged:
                self._planned_with, self._ample_samples = AMPLE * traffic.send_rate, AMPLE_SAMPLES
                return True
        if self._ample_samples:
            self._ample_samples -= 1
            each = traffic.send_rate // max(1, traffic.receivers)
            if self._few and each > AS_FAST * self._few.send_rate / self._few.receivers:
                self._usual_downlink.rate = max(each, self._usual_downlink.rate or 0)
        if (rate := self.rate) is None or is_near(rate, self._planned_with):
            return False
        self._planned_with = rate
        return True

    def _is_surge(self, traffic: Traffic) -> bool:
        if not (few := self._few) or self._ample_samples is not None or traffic.receivers <= FAR * few.receivers:
            return False
        return traffic.send_rate > max([FAR * few.send_rate, *self._uplink.samples])

    def _take_in(self, traffic: Traffic) -> None:
        few = self._few or traffic
        self._uplink.note(traffic)
        self._usual_downlink.note(traffic.send_rate // traffic.receivers, fleet_rate=0)
        if traffic.receivers <= FAR * few.receivers:
            self._few = replace(few, send_rate=max(few.send_rate, traffic.send_rate))


def is_near(rate: float, other: float) -> bool:
    return other / FAR <= rate <= other * FAR


def guess_uplink(root_up: float) -> float:
    """Of a device that has not been measured. Beside a fast root it must be high enough for trees to get a try, since
    a star would never measure it."""
    return max(min(GUESSED_UP, root_up), root_up * GUESSED_SHARE) if root_up else GUESSED_UP


def rounded(rate: float, usual: float) -> float:
    """To coarse steps from the usual rate, so that noise neither reshapes the trees nor slows the planner."""
    return usual * math.pow(2, round(STEPS_PER_DOUBLING * math.log2(rate / usual)) / STEPS_PER_DOUBLING)
