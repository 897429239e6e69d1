"""The rounds that are in memory, and which of them each device belongs to in each channel.

After a restart, a round that every member has stays in the registry until something asks for it.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from coordinator.fleet import standing
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.records import Outcome, RoundRecord
from coordinator.rounds.round import OVERDUE_REPORTS, Round
from treecast_core.protocol.messages import MAX_LISTED_CHANNELS, Position, Status, Traffic

RETIRED_ROUNDS = 16
RETIRED_OUTCOMES = 20_000

ReadRound = Callable[[int], tuple[RoundRecord, bytes, dict[str, Outcome]]]


class Rounds:
    def __init__(
        self, fleet: Fleet, read_round: ReadRound, clock: Callable[[], float], on_replan_wanted: Callable[[], None]
    ) -> None:
        self._fleet, self._read_round, self._clock, self._on_replan_wanted = fleet, read_round, clock, on_replan_wanted
        self._loaded: dict[int, Round] = {}
        self._kept: list[Round] = []
        self._leavers: dict[tuple[str, str], int] = {}
        for device in fleet.devices.values():
            if device.enrolment.revoked:  # That may have happened while we were not running.
                self.release(device, "")
        behind = {
            known.target
            for device in fleet.devices.values()
            for channel, known in device.facts.channels.items()
            if not device.channels.holds_target(channel)
        }
        for number in sorted(behind):
            self.load(number)

    def loaded(self) -> list[Round]:
        return list(self._loaded.values())

    def get(self, number: int) -> Round | None:
        return self._loaded.get(number)

    def target_of(self, device: Device, channel: str) -> Round | None:
        """Only if it is in memory, as in the next."""
        return self._loaded.get(device.channels.target(channel))

    def targets_of(self, device: Device) -> list[Round]:
        return [live for number in device.channels.targets if (live := self._loaded.get(number))]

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
            if (device := self._fleet.devices.get(name)) and device.channels.target(live.channel) == number:
                live.add_member(device, needs_place=live.needs_place(device))
        return live

    def start(self, record: RoundRecord, hashes: bytes, recipients: Iterable[Device]) -> Round:
        live = Round(record, hashes, {}, self._clock(), self._on_replan_wanted)
        self._loaded[live.number] = live
        self._fleet.use_round_number(live.number)
        for device in recipients:
            self._assign(device, live)
        return live

    def _assign(self, device: Device, live: Round) -> None:
        has_missed = False
        if before := self.target_of(device, live.channel):
            has_missed = not before.is_called_off(device) and before.outcomes[device.id].finished is None
            before.remove_member(device.id, "relays moved on to a newer round")
        device.set_target(live.channel, live.number, live.config.sha256, missed_last=has_missed)
        live.add_member(device, needs_place=True)

    def apply_standing(self, device: Device) -> None:
        for due in standing.due_to(device, self._fleet.record.standing):
            if device.channels.has_room_for(due.channel):
                self._assign(device, live := self.load(due.round))
                live.request_replan(f"{device.id} now matches the selection")

    def remove_channel(self, channel: str) -> set[Round]:
        """Each device stays in its round until it has confirmed. Returns those rounds."""
        leaving = [device for device in self._fleet.devices.values() if channel in device.channels.names]
        ending = {self.load(device.channels.target(channel)) for device in leaving}
        for live in ending:
            if any(live.waiting()):
                live.cancel()
        for device in leaving:
            device.channels.start_leaving(channel)
            self._renew_in(device, channel, "the channel was removed")
            if len(device.facts.channels) > MAX_LISTED_CHANNELS:  # One that never returns must not pile them up.
                oldest = min(filter(device.channels.is_leaving, device.facts.channels), key=device.channels.target)
                self._release_from(device, oldest, "it has been away for too long")
        return ending

    def release(self, device: Device, cause: str) -> None:
        """The device has no target any more."""
        for channel in list(device.facts.channels):
            self._release_from(device, channel, cause)

    def _release_from(self, device: Device, channel: str, cause: str) -> None:
        if live := self.target_of(device, channel):
            live.remove_member(device.id, cause)
        device.clear_target(channel)

    def renew(self, device: Device, cause: str) -> None:
        """The device needs a new place in each of its targets."""
        for channel in device.facts.channels:
            self._renew_in(device, channel, cause)

    def ensure_place(self, device: Device, channel: str) -> None:
        """After a restart, no place is sent for a delivered round until one of its devices turns out to lack one."""
        live = self.target_of(device, channel)
        if device.channels.target(channel) and not (live and live.last_place(device.id)):
            self._renew_in(device, channel, f"{device.id} needs a place")

    def _renew_in(self, device: Device, channel: str, cause: str) -> None:
        live = self.load(device.channels.target(channel))
        live.add_member(device, needs_place=True)
        live.request_replan(cause)

    def replan_for(self, device: Device, cause: str) -> None:
        for live in self.targets_of(device):
            live.request_replan(cause)

    def hear(self, device: Device, status: Status) -> bool:
        """Returns whether the status shows a delivery."""
        positions, now = {position.channel: position for position in status.positions}, self._clock()
        channels = [channel for channel in device.facts.channels if channel in positions or not status.is_partial]
        for channel in channels:
            if not device.channels.holds_target(channel):
                self.load(device.channels.target(channel))
        has_delivered, receiving = False, []
        for number in {*map(device.channels.target, channels), *(held.round for held in status.held)}:
            if live := self._loaded.get(number):
                before, position = live.delivered, positions.get(live.channel)
                live.hear(device, status, position, now)
                has_delivered |= live.delivered > before
                if device.id in live.members and live.is_receiving(device, position):
                    receiving.append(live)
        device.expect_report(now + OVERDUE_REPORTS * min((live.report_seconds for live in receiving), default=math.inf))
        if status.traffic and receiving:
            _note_traffic(device, status.traffic, receiving)
        for position in positions.values():
            if self._confirms_removal(device, position):
                self._leavers[device.id, position.channel] = device.channels.target(position.channel)
        return has_delivered

    def release_leavers(self) -> None:
        """Those that have confirmed a channel's removal. That waits for this call, as a plan may be in the making."""
        leavers, self._leavers = self._leavers, {}
        for (name, channel), number in leavers.items():
            if (device := self._fleet.devices.get(name)) and device.channels.target(channel) == number:
                self._release_from(device, channel, "the channel was removed")

    def _confirms_removal(self, device: Device, position: Position) -> bool:
        if not (device.channels.is_leaving(position.channel) and (live := self.target_of(device, position.channel))):
            return False
        place = live.last_place(device.id)
        return (
            place is not None
            and place.ends_channel
            and (device.channels.has_confirmed(place) or position.round > live.number)
        )

    @contextmanager
    def kept(self, live: Round) -> Iterator[Round]:
        """It stays in memory meanwhile."""
        self._kept.append(live)
        try:
            yield live
        finally:
            self._kept.remove(live)

    def unload_retired(self) -> None:
        """Of the rounds that are nobody's target, the last few stay for those who still wait on them."""
        retired = sorted(number for number, live in self._loaded.items() if not live.members and live not in self._kept)
        kept = max(1, min(RETIRED_ROUNDS, RETIRED_OUTCOMES // max(1, len(self._fleet.devices))))
        for number in retired[:-kept]:
            del self._loaded[number]


def _note_traffic(device: Device, traffic: Traffic, receiving: list[Round]) -> None:
    """A device has one uplink and one downlink, however many rounds it is in."""
    for live in receiving:
        live.receive_rates.note(device.id, traffic.receive_rate // len(receiving))
    has_slow_downlink = device.note_traffic(traffic, min(live.usual_receive_rate(device) for live in receiving))
    for live in receiving:
        if has_slow_downlink:
            live.request_replan(f"the downlink of {device.id} is slow")
        if traffic.is_choked:
            live.relieve(device, f"the uplink of {device.id} is choked")
