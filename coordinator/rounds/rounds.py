"""The rounds that are in memory, and which of them each device belongs to.

After a restart, a round that every member has stays in the registry until something asks for it.
"""

import time
from collections.abc import Callable, Iterable

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.records import Outcome, RoundRecord
from coordinator.rounds.round import Round
from treecast_core.protocol.messages import Status

RETIRED_ROUNDS = 16
RETIRED_OUTCOMES = 20_000

ReadRound = Callable[[int], tuple[RoundRecord, bytes, dict[str, Outcome]]]


class Rounds:
    def __init__(
        self, fleet: Fleet, read_round: ReadRound, clock: Callable[[], float], on_replan_wanted: Callable[[], None]
    ) -> None:
        self._fleet, self._read_round, self._clock, self._on_replan_wanted = fleet, read_round, clock, on_replan_wanted
        self._loaded: dict[int, Round] = {}
        for device in fleet.devices.values():
            if device.enrolment.revoked:  # That may have happened while we were not running.
                device.clear_target()
        behind = {device.facts.target for device in fleet.devices.values() if not device.has_target} - {0}
        for number in sorted(behind):
            self.load(number)

    def loaded(self) -> list[Round]:
        return list(self._loaded.values())

    def get(self, number: int) -> Round | None:
        return self._loaded.get(number)

    def target_of(self, device: Device) -> Round | None:
        """Only if it is in memory."""
        return self._loaded.get(device.facts.target)

    def load(self, number: int) -> Round:
        """Raises TreecastError if there is no such round."""
        if live := self._loaded.get(number):
            return live
        record, hashes, outcomes = self._read_round(number)
        # The wall clock tells how long we were away, unless it has been set back.
        moments = [at for outcome in outcomes.values() for at, _ in outcome.timeline[-1:]]
        age = max(0, time.time() - record.config.created_ms / 1000, *moments, *(each.at for each in record.revisions))
        live = self._loaded[number] = Round(record, hashes, outcomes, self._clock() - age, self._on_replan_wanted)
        for name in outcomes:
            if (device := self._fleet.devices.get(name)) and device.facts.target == number:
                live.add_member(device, needs_place=not live.is_done(device))
        return live

    def start(self, record: RoundRecord, hashes: bytes, recipients: Iterable[Device]) -> Round:
        devices = {device.id: device for device in recipients}
        live = Round(record, hashes, {name: Outcome() for name in devices}, self._clock(), self._on_replan_wanted)
        self._loaded[live.number] = live
        self._fleet.use_round_number(live.number)
        for name, device in devices.items():
            has_missed = False
            if before := self.target_of(device):
                has_missed = not before.record.cancelled and before.outcomes[name].finished is None
                before.remove_member(name, "relays moved on to a newer round")
            device.set_target(live.number, live.config.sha256, missed_last=has_missed)
            live.add_member(device, needs_place=True)
        return live

    def release(self, device: Device, cause: str) -> None:
        """The device has no target any more."""
        if live := self.target_of(device):
            live.remove_member(device.id, cause)
        device.clear_target()

    def renew(self, device: Device, cause: str) -> None:
        """The device needs a new place in its target, if it has one."""
        if device.facts.target:
            live = self.load(device.facts.target)
            live.add_member(device, needs_place=True)
            live.request_replan(cause)

    def replan_for(self, device: Device, cause: str) -> None:
        if live := self.target_of(device):
            live.request_replan(cause)

    def hear(self, device: Device, status: Status) -> bool:
        """Returns whether the status shows a delivery."""
        if device.facts.target and not device.has_target:
            self.load(device.facts.target)
        has_delivered = False
        for number in {device.facts.target, *(held.round for held in status.held)}:
            if live := self._loaded.get(number):
                before = live.delivered
                live.hear(device, status, self._clock())
                has_delivered |= live.delivered > before
        return has_delivered

    def unload_retired(self) -> None:
        """Of the rounds that are nobody's target, the last few stay for those who still wait on them."""
        retired = sorted(number for number, live in self._loaded.items() if not live.members)
        kept = max(1, min(RETIRED_ROUNDS, RETIRED_OUTCOMES // max(1, len(self._fleet.devices))))
        for number in retired[:-kept]:
            del self._loaded[number]
