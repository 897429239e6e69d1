"""Where each device stands in one gathering, and what follows from a failed attempt. Pure: time is an argument."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from coordinator.replies.grouping import MAX_GROUP

MAX_FAULTS = 3
MAX_LOSSES = 10
ENOUGH_STRIKES = 2


class Setback(Exception):
    """An attempt has failed. If it names nobody, the sum was wrong and any member may be the cause."""

    def __init__(
        self, why: str, *, lost: Collection[str] = (), at_fault: str = "", suspects: Collection[str] = ()
    ) -> None:
        super().__init__(why)
        self.lost, self.at_fault, self.suspects = lost, at_fault, suspects


@dataclass(slots=True)
class _Record:
    largest: int = MAX_GROUP
    setbacks: int = 0  # Failed attempts that it was in.
    strikes: int = 0  # Failed links of which it was one end.
    faults: int = 0  # Failures that were traced to it.
    losses: int = 0  # Times that it stopped answering.
    lost_at: float = -math.inf


class Roster:
    """Every setback makes groups smaller, so that in the end a device answers only for itself."""

    def __init__(self) -> None:
        self._records: defaultdict[str, _Record] = defaultdict(_Record)
        self._left_out: dict[str, str] = {}

    @property
    def left_out(self) -> Mapping[str, str]:
        return self._left_out

    def leave_out(self, name: str, why: str) -> None:
        self._left_out[name] = why

    def largest_group(self, name: str) -> int:
        return self._records[name].largest

    def has_had_setback(self, name: str) -> bool:
        return self._records[name].setbacks > 0

    def losses(self, name: str) -> int:
        return self._records[name].losses

    def is_lost(self, name: str, last_heard: float) -> bool:
        return last_heard <= self._records[name].lost_at

    def on_setback(self, members: Collection[str], setback: Setback, now: float) -> None:
        is_unexplained = not (setback.lost or setback.at_fault or setback.suspects)
        for name in members:
            record = self._records[name]
            record.setbacks += 1
            if name in setback.lost:
                record.losses, record.lost_at = record.losses + 1, now
            elif name == setback.at_fault or len(members) == 1:
                record.faults += 1
            record.strikes += name in setback.suspects
            if record.faults or max(record.strikes, record.losses) >= ENOUGH_STRIKES:
                record.largest = 1
            elif is_unexplained or record.setbacks > ENOUGH_STRIKES:
                record.largest = math.ceil(len(members) / 2)
            if record.faults >= MAX_FAULTS or record.losses >= MAX_LOSSES:
                self.leave_out(name, str(setback))
