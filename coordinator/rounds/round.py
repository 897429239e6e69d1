"""One round: its members, how far each has come, and whether its plan needs another look. Time is an argument."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import sha256

from coordinator.fleet.device import Device
from coordinator.planning.model import Job, Plan, Topology
from coordinator.planning.rates import FleetRate
from coordinator.records import GatheringRecord, Outcome, Revision, RoundRecord
from coordinator.rounds.tracker import PlaceTracker, Sent
from treecast_core.errors import UsageError
from treecast_core.protocol.messages import Place, Position, Status
from treecast_core.relay.content.alignment import Option

TIMELINE_STEPS = 16
KEPT_REVISIONS = 100
KEPT_GATHERINGS = 5
OVERDUE_REPORTS = 2.5
MIN_RESEND_SECONDS = 3
ANSWERS_PER_SECOND = 200


def make_job(size: int, chunk_size: int, options: list[Option], topology: Topology) -> Job:
    """In bytes on the wire, supposing that the best coding serves everyone."""
    ratio = options[0].ratio if options else 1
    return Job(max(1, size * ratio), max(1, chunk_size * ratio), topology)


class Round:
    def __init__(
        self,
        record: RoundRecord,
        hashes: bytes,
        outcomes: dict[str, Outcome],
        began: float,
        on_replan_wanted: Callable[[], None],
    ) -> None:
        """`began` is by the monotonic clock, so that a step of the wall clock bends no timeline."""
        self.record, self.hashes, self.outcomes = record, hashes, outcomes
        self.config = record.config
        self.config_sha256 = sha256(record.signed.payload).digest()
        self.number, self.channel = self.config.round, self.config.channel
        self.delivered = sum(outcome.finished is not None for outcome in outcomes.values())
        self.outcome_changes = 0  # Outcomes change only when this does.
        self.report_seconds = 0.5
        self.receive_rates = FleetRate()
        self._began, self._on_replan_wanted = began, on_replan_wanted
        self._members: dict[str, Device] = {}
        self._tracker = PlaceTracker()
        self._replan_cause = ""

    # Members

    @property
    def members(self) -> Mapping[str, Device]:
        """The recipients whose target it still is."""
        return self._members

    def add_member(self, device: Device, *, needs_place: bool) -> None:
        self._members[device.id] = device
        if device.id not in self.outcomes:
            self.outcomes[device.id] = Outcome()
            self.outcome_changes += 1
        if needs_place:
            self._tracker.owe(device.id)

    def remove_member(self, name: str, cause: str) -> None:
        del self._members[name]
        self._tracker.forget(name)
        self.request_replan(cause)

    def is_done(self, device: Device) -> bool:
        """Whether it holds the file now. It may have lost what it once finished."""
        return any(
            held.round == self.number and held.sha256 == self.config.sha256
            for held in device.channels.held(self.channel)
        )

    def needs_place(self, device: Device) -> bool:
        return not self.is_done(device) or device.channels.is_leaving(self.channel)

    def check_channel(self, given: str | None) -> None:
        if given not in (None, self.channel):
            raise UsageError(
                f"Round {self.number} is in the channel {self.channel}. Give only the round or the channel."
            )

    def waiting(self) -> Iterator[Device]:
        """The members that still need the file."""
        return (device for device in self._members.values() if not (self.is_called_off(device) or self.is_done(device)))

    def is_called_off(self, device: Device) -> bool:
        return self.record.cancelled or device.channels.is_leaving(self.channel)

    @property
    def is_active(self) -> bool:
        return any(device.facts.online and not device.upgrade_advice for device in self.waiting())

    def cancel(self) -> None:
        self.record.cancelled = True
        for name, device in self._members.items():
            device.expect_report(math.inf)
            self._tracker.owe(name)

    # Progress

    def hear(self, device: Device, status: Status, position: Position | None, now: float) -> None:
        """`position` is the status's, in this round's channel."""
        if device.id in self.outcomes:
            self.outcome_changes += 1
            self._note_progress(device, position, now)
        if device.id in self._members and not device.upgrade_advice:
            self._note_place(device, position, now, has_just_connected=status.answers)

    def is_receiving(self, device: Device, position: Position | None) -> bool:
        if not position or position.round != self.number or position.failure or position.is_on_trial:
            return False
        return not (self.is_done(device) or self.is_called_off(device) or device.upgrade_advice)

    def usual_receive_rate(self, device: Device) -> int:
        """What it should be getting, or 0: without neighbours, a slow parent looks like a slow downlink."""
        place = self.last_place(device.id)
        return self.receive_rates.median if place and place.neighbours else 0

    def relieve(self, device: Device, cause: str) -> None:
        """It relays no more in this round."""
        if self.number not in device.stalled_in:
            device.note_stalled(self.number)
            self.request_replan(cause)

    def _note_progress(self, device: Device, position: Position | None, now: float) -> None:
        outcome, size = self.outcomes[device.id], self.config.size
        is_done, elapsed = self.is_done(device), self.age(now)
        if device.channels.is_leaving(self.channel):
            return
        if position and position.round == self.number:
            outcome.verified_bytes = min(size, position.verified_bytes)
            outcome.wire_bytes = max(outcome.wire_bytes, position.wire_bytes)
        if is_done:
            outcome.verified_bytes = size
        last_drawn = outcome.timeline[-1][1] if outcome.timeline else 0
        if is_done and outcome.finished is None:
            outcome.finished = elapsed
            self.delivered += 1
            device.channels.note_delivery(self.channel)
        elif not is_done and outcome.finished is not None and device.id in self._members:
            outcome.finished = None
            self.delivered -= 1
            self.request_replan(f"{device.id} lost the file")
        elif outcome.verified_bytes - last_drawn <= size / TIMELINE_STEPS:
            return
        outcome.timeline = [*outcome.timeline, (elapsed, outcome.verified_bytes)][-2 * TIMELINE_STEPS :]

    def _note_place(self, device: Device, position: Position | None, now: float, *, has_just_connected: bool) -> None:
        if not (place := self.last_place(device.id)):
            if self.needs_place(device):
                self.resend_place(device.id, f"{device.id} needs a place")
        elif not position or (position.round, position.revision) < (self.number, place.revision):
            if has_just_connected:  # The broker has not handed it the retained place.
                self._tracker.resend_soon(device.id, now, self._patience)
        elif self.is_receiving(device, position) or device.channels.is_trying(self.channel):
            self._tracker.expect_status(device.id, now, self._patience)
        else:
            self._tracker.expect_nothing(device.id)

    # Replies

    def age(self, now: float) -> float:
        return now - self._began

    def accept_reply(self, device: Device, digest: bytes, now: float) -> bool:
        """Only that of a device that the round named, and only its first."""
        if not (outcome := self.outcomes.get(device.id)) or outcome.reply not in (b"", digest):
            return False
        outcome.replied, outcome.reply, outcome.withdrawn = outcome.replied or self.age(now), digest, False
        self.outcome_changes += 1
        device.channels.note_reply(self.channel, self.number)
        return True

    def note_withdrawal(self, name: str) -> None:
        self.outcomes[name].withdrawn = True
        self.outcome_changes += 1

    def note_gathering(self, gathering: GatheringRecord) -> None:
        self.record.gatherings = [*self.record.gatherings, gathering][-KEPT_GATHERINGS:]

    def note_taken(self, names: Iterable[str]) -> None:
        for name in names:
            self.outcomes[name].counted = True
        self.outcome_changes += 1

    # Places

    @property
    def _patience(self) -> float:
        return max(
            MIN_RESEND_SECONDS, 2 * OVERDUE_REPORTS * self.report_seconds, len(self._members) / ANSWERS_PER_SECOND
        )

    @property
    def owes_places(self) -> bool:
        return self._tracker.owes_any

    def last_sent(self, name: str) -> Sent | None:
        return self._tracker.last_sent(name)

    def last_place(self, name: str) -> Place | None:
        return sent.place if (sent := self.last_sent(name)) else None

    def resend_place(self, name: str, cause: str) -> None:
        self._tracker.owe(name)
        self.request_replan(cause)

    def skip_revisions(self, revision: int) -> None:
        """A member has seen this revision, although our record does not know of it."""
        self.record.revision = max(self.record.revision, revision)

    def on_place_sent(self, name: str, sent: Sent, now: float) -> None:
        self._tracker.on_sent(name, sent)
        self._tracker.expect_status(name, now, self._patience)

    def take_overdue(self, now: float) -> list[str]:
        return self._tracker.take_overdue(now, lambda name: self._members[name].online)

    # Planning

    def request_replan(self, cause: str) -> None:
        """The cause is for the log and the report."""
        self._replan_cause = cause
        self._on_replan_wanted()

    def take_replan_cause(self) -> str:
        cause, self._replan_cause = self._replan_cause, ""
        return cause

    def remaining_job(self, receivers: list[str]) -> Job:
        record, config = self.record, self.config
        least = min((self.outcomes[name].verified_bytes for name in receivers), default=0)
        return make_job(max(config.chunk_size, config.size - least), config.chunk_size, record.options, record.topology)

    def adopt(self, plan: Plan, now: float) -> None:
        """Starts a new revision. Once nothing travels any more, the record keeps the trees that did the work."""
        present = (device for device in self._members.values() if device.is_present(self.channel, now))
        if any(not device.channels.can_serve(self.channel, self.config.sha256) for device in present):
            self.record.plan = plan
        self.record.revision += 1

    def note_revision(self, cause: str, places: int, report_seconds: float, now: float) -> None:
        self.report_seconds = report_seconds
        self.record.revisions = [*self.record.revisions, Revision(self.age(now), cause, places)][-KEPT_REVISIONS:]
