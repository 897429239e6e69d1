"""Acts on what devices say. All of it is a claim, except what carries our own signature."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import TYPE_CHECKING

from coordinator.fleet.device import Accusation, Device
from coordinator.fleet.views import problem_of
from coordinator.records import ErrorRecord
from coordinator.rounds.round import Round
from coordinator.rounds.steering import RATES_MOVED
from treecast_core.errors import TreecastError, Untrusted, printable
from treecast_core.protocol.messages import Assignment, ErrorReport, Flow, Kind, Status, decode
from treecast_core.protocol.names import ROOT, Topics
from treecast_core.protocol.trust import open_assignment
from treecast_core.system.daemon import now

if TYPE_CHECKING:
    from coordinator.service.service import Service

log = logging.getLogger(__name__)

OVERDUE_REPORTS = 2.5
BLAMING = (Kind.BAD_CHUNK, Kind.BAD_FRAME, Kind.PARENT_UNREACHABLE, Kind.PARENT_LOST, Kind.PARENT_STALLED)


class Inbox:
    def __init__(self, service: "Service") -> None:
        self.error_counts: Counter[str] = Counter()
        self._service, self._fleet, self._rounds, self._ledger = service, service.fleet, service.rounds, service.ledger
        self._unsettle = service.rounds.steering.unsettle

    def on_connect(self) -> None:
        self._service.announcer.call_the_roll()

    def on_message(self, topic: str, payload: bytes) -> None:
        device, self._service.announcer.last_heard = self._fleet.devices.get(Topics.device_of(topic)), now()
        if device and payload and topic != self._service.topics.key and not device.enrolment.revoked:
            try:
                if topic.endswith("/status"):
                    self._on_status(device, decode(payload, Status))
                else:
                    self._on_error(device, decode(payload, ErrorReport))
            except Untrusted as error:
                log.debug("Ignored a message from %s: %s", device.id, error)

    def _on_status(self, device: Device, status: Status) -> None:
        facts = device.facts
        if status.proof:
            self._consider_proof(device, status.proof)
        if not status.online and status.instance == facts.instance:
            self._service.went_offline(device)
        if not status.online or not self._service.announcer.is_in_step(device, status):
            return
        was_cloned = device.is_cloned(now())
        is_new = (status.instance, status.addresses) != (facts.instance, facts.addresses)
        if self._fleet.hear(device, status, now()):
            self._service.on_device_changed(
                device, f"{device.id} {'failed' if device.failure else 'is back or has changed'}"
            )
        if device.is_cloned(now()) and not was_cloned:
            self._record(device, ErrorReport(0, facts.target, Kind.CLONED, detail=problem_of(device, now()) or ""))
        if is_new or facts.reachable is None:
            self._service.survey.check(device)
        for number in {facts.target, *(held.round for held in status.held)}:
            if live := self._rounds.find(number):
                delivered = live.delivered
                live.hear(device, status)
                if live.delivered < delivered:
                    self._unsettle(live, f"{device.id} lost the file")
                elif live.delivered > delivered:
                    self._service.survey.consider_probing()
                self._ledger.save_soon([live] if live.unsaved else [])
        target = self._rounds.live.get(facts.target)
        is_receiving = (
            target
            and status.round == target.number
            and not (target.is_done(device) or device.failure or target.record.cancelled)
        )
        device.report_due = now() + OVERDUE_REPORTS * target.report_seconds if target and is_receiving else math.inf
        if status.flows:
            self.learn(device.id, status.flows)
        self._ledger.save_soon()

    def _consider_proof(self, device: Device, proof: Assignment) -> None:
        """A config with our own signature is the only way that a device can move our counters."""
        if proof.place.payload in device.assignment:
            return
        with suppress(Untrusted):
            theirs = open_assignment(self._service.signer.public_key, proof)
            totals, live = self._fleet.totals, self._rounds.live.get(device.facts.target)
            if theirs.config.round > totals.last_round:
                log.warning("%s holds round %d, which we had lost track of", device.id, theirs.config.round)
                totals.last_round = theirs.config.round
                self._ledger.save_soon()
            if not live or theirs.config.round < live.number:
                return
            if theirs.config != live.config and theirs.config.created_ms < live.config.created_ms:
                self._service.tasks.spawn(self._reissue(live))
            elif theirs.config == live.config and theirs.place.revision >= self._revision_of(live, device):
                live.record.revision = max(live.record.revision, theirs.place.revision)
                live.places.pop(device.id, None)
                self._unsettle(live, f"{device.id} had a later place")

    @staticmethod
    def _revision_of(live: Round, device: Device) -> int:
        return live.places[device.id].revision if device.id in live.places else 0

    async def _reissue(self, live: Round) -> None:
        try:
            await self._rounds.reissue(live)
        except TreecastError as error:
            log.error("%s", error)

    def _on_error(self, device: Device, report: ErrorReport) -> None:
        self._record(device, report)
        if report.kind is Kind.BAD_KEY and not device.answered:
            device.refuses_key = True
            self._service.went_offline(device)
        live, accused = self._rounds.live.get(device.facts.target), self._fleet.devices.get(report.sender or "")
        if not live or report.round != live.number or live.is_done(device) or report.kind not in BLAMING:
            return
        if accused and accused is not device and accused.id in live.members:
            accused.accusers[device.id] = Accusation(report.kind, live.number, now())
            self._suspect(accused, live)
            self._unsettle(live, f"{device.id} reported {report.kind} of {accused.id}")

    def _suspect(self, sender: Device, live: Round) -> bool:
        """A child gets nothing from it. If neither do we, it is gone. Returns whether that is news."""
        if is_gone := now() > sender.report_due and not sender.silent:
            sender.silent = True
            self._unsettle(live, f"{sender.id} fell silent")
        return is_gone

    def _record(self, device: Device, report: ErrorReport) -> None:
        self.error_counts[report.kind] += 1
        details = report.chunk, report.sender, printable(report.detail), time.time(), report.sequence
        self._ledger.add_error(ErrorRecord(report.round, device.id, report.kind.value, *details))

    def learn(self, receiver: str, flows: Sequence[Flow]) -> None:
        if self._service.survey.hear(receiver, flows):
            return
        speaker = self._fleet.devices.get(flows[0].sender if receiver == ROOT else receiver)
        live = self._rounds.live.get(speaker.facts.target) if speaker else None

        for flow in flows:
            sender = live.members.get(flow.sender) if live and not flow.size else None
            if live and speaker and sender and self._suspect(sender, live):  # The repair forestalls the child's report.
                self._record(speaker, ErrorReport(0, live.number, Kind.PARENT_LOST, None, sender.id, "it is silent"))

        def audience(sender: str, lan: bool) -> Set[str]:
            return live.audience(sender, lan, now()) if live else set()

        if self._service.rates.learn(receiver, flows, audience):
            self._unsettle(live, RATES_MOVED)
