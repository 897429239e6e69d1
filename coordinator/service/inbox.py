"""Decodes what devices say, and hands each message to the parts that it concerns."""

import logging
from collections.abc import Callable

from coordinator.fleet.blame import BLAMING
from coordinator.fleet.device import Accusation, Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.views import problem_of
from coordinator.rounds.rounds import Rounds
from coordinator.service.matchmaker import Matchmaker
from coordinator.service.presence import Presence
from coordinator.service.reachability import Reachability
from coordinator.service.recovery import Recovery
from treecast_core.errors import OtherFormat, TreecastError, Untrusted
from treecast_core.protocol.messages import ErrorReport, Kind, Status, decode
from treecast_core.protocol.names import Topics
from treecast_core.system.daemon import now

log = logging.getLogger(__name__)


class Inbox:
    def __init__(
        self,
        fleet: Fleet,
        rounds: Rounds,
        presence: Presence,
        recovery: Recovery,
        reachability: Reachability,
        matchmaker: Matchmaker,
        record_error: Callable[[str, ErrorReport], None],
        on_delivery: Callable[[], None],
    ) -> None:
        self._fleet, self._rounds, self._matchmaker = fleet, rounds, matchmaker
        self._presence, self._recovery, self._reachability = presence, recovery, reachability
        self._record_error, self._on_delivery = record_error, on_delivery

    def on_connect(self) -> None:
        self._presence.call_the_roll()

    def on_message(self, topic: str, payload: bytes) -> None:
        self._presence.on_traffic()
        device = self._fleet.devices.get(Topics.device_of(topic))
        if not device or not payload or device.enrolment.revoked:
            return
        try:
            if topic.endswith("/status"):
                self._on_status(device, decode(payload, Status))
            elif topic.endswith("/errors"):
                self._on_error(device, decode(payload, ErrorReport))
        except OtherFormat:
            self._presence.on_other_format(device)
        except Untrusted as error:
            log.debug("Ignored a message from %s: %s", device.id, error)
        except TreecastError as error:  # Its round could not be read from the registry.
            log.error("%s", error)

    def _on_status(self, device: Device, status: Status) -> None:
        facts = device.facts
        was_cloned = device.is_cloned(now())
        is_new = (status.instance, status.addresses) != (facts.instance, facts.addresses)
        self._recovery.on_status(device, status)
        if not self._presence.on_status(device, status):
            return
        if device.is_cloned(now()) and not was_cloned:
            report = ErrorReport(
                0, max(device.channels.targets, default=0), Kind.CLONED, detail=problem_of(device, (), now()) or ""
            )
            self._record_error(device.id, report)
        if is_new or facts.reachable is None:
            self._reachability.check(device)
        self._matchmaker.on_status(device, status)
        if self._rounds.hear(device, status):
            self._on_delivery()
        if status.traffic:
            self._look_for_silent_parents(device, status.traffic.silent_parents)

    def _look_for_silent_parents(self, device: Device, suspects: tuple[str, ...]) -> None:
        for name in suspects:
            shared = [live for live in self._rounds.targets_of(device) if name in live.members and live.is_active]
            if shared and (sender := shared[0].members[name]).suspect_silence(device.id, now()):
                self._rounds.replan_for(sender, f"{name} fell silent")
                # The repair comes before the child would report it.
                self._record_error(
                    device.id, ErrorReport(0, shared[0].number, Kind.PARENT_LOST, None, name, "it is silent")
                )

    def _on_error(self, device: Device, report: ErrorReport) -> None:
        self._record_error(device.id, report)
        live = self._rounds.get(report.round)
        if report.kind is Kind.BAD_KEY:
            self._presence.on_key_refused(device)
        elif report.kind in (Kind.OLD_ROUND, Kind.BAD_CONFIG):  # The broker may retain a config that is not ours.
            for channel in device.facts.channels:
                self._rounds.ensure_place(device, channel)
        elif report.kind in BLAMING and live and device.id in live.members and not live.is_done(device):
            accused = live.members.get(report.sender or "")
            if accused and accused is not device:
                accused.note_accusation(Accusation(device.id, live.channel, report.kind, live.number, now()))
                live.request_replan(f"{device.id} reported {report.kind} of {accused.id}")
