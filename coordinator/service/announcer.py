"""Keeps the broker's retained messages true, and finds out who is really there."""

import asyncio
import math
import os
import time
from typing import TYPE_CHECKING

from coordinator.fleet.device import Device
from treecast_core.protocol.messages import MAX_REVOKED, Bulletin, Status
from treecast_core.protocol.mqtt import MAX_RETRY_SECONDS
from treecast_core.system.daemon import now
from treecast_core.system.tls import fingerprint

if TYPE_CHECKING:
    from coordinator.service.service import Service

ROLL_CALL_SECONDS = 5
REPEAT_SECONDS = 1
ANSWERS_PER_SECOND = 200


class Announcer:
    def __init__(self, service: "Service") -> None:
        self.epoch = b""
        self.last_heard = now() - max(0, time.time() - service.fleet.totals.last_active)
        self._service, self._fleet, self._broker, self._topics = service, service.fleet, service.broker, service.topics
        self._roll_call: asyncio.TimerHandle | None = None
        self._repeat: asyncio.TimerHandle | None = None
        self._out_of_step: set[str] = set()

    def call_the_roll(self) -> None:
        """The broker may have lost everything, and what it retained may be stale. So we say it all again."""
        self.epoch = os.urandom(8)
        self.announce()
        for device in self._fleet.devices.values():
            device.answered, device.report_due = False, math.inf
            if device.assignment or device.enrolment.revoked:
                self.send_assignment(device)
        if self._roll_call:
            self._roll_call.cancel()
        # Devices try again more slowly the longer an outage lasts.
        patience = ROLL_CALL_SECONDS + min(MAX_RETRY_SECONDS, (now() - self.last_heard) / 3)
        patience += len(self._fleet.devices) / ANSWERS_PER_SECOND
        self._roll_call = asyncio.get_running_loop().call_later(patience, self._end_roll_call)

    def _end_roll_call(self) -> None:
        for device in self._fleet.devices.values():
            if self._broker.connected and not device.answered:
                self._service.went_offline(device)

    def is_in_step(self, device: Device, status: Status) -> bool:
        """Whether a status answers the present roll call.

        If not, it is an old retained one, or the device never got the retained key: a cluster that has lost a node
        passes on live messages, but may hand out stale retained ones or none. So we say again what it lacks.
        """
        if status.epoch != self.epoch:
            self._repeat_roll_call_for(device)
            return False
        self._out_of_step.discard(device.id)
        if status.answers and device.assignment and (status.round < device.facts.target or not status.proof):
            self.send_assignment(device)
        return True

    def _repeat_roll_call_for(self, device: Device) -> None:
        def repeat() -> None:
            if self._out_of_step:
                self.announce()
            self._out_of_step, self._repeat = set(), None

        self._out_of_step.add(device.id)
        pause = REPEAT_SECONDS + len(self._fleet.devices) / ANSWERS_PER_SECOND
        self._repeat = self._repeat or asyncio.get_running_loop().call_later(pause, repeat)

    def announce(self) -> None:
        oldest = min(self._service.rounds.live, default=self._fleet.totals.last_round + 1)
        revoked = [fingerprint(der) for der, last_round in self._service.revocations.items() if last_round >= oldest]
        bulletin = Bulletin(
            self._service.settings.fleet, self.epoch, (self._service.settings.host,), tuple(revoked[-MAX_REVOKED:])
        )
        self._broker.publish(self._topics.key, self._service.signer.key_message(bulletin), retain=True)

    def send_assignment(self, device: Device) -> None:
        if device.enrolment.revoked:
            device.assignment = b""
            self._broker.publish(self._topics.status(device.id), b"", retain=True)
        self._broker.publish(self._topics.config(device.id), device.assignment, retain=True)
