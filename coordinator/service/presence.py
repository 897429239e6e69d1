"""Finds out who is really there. Only a status that answers the present roll call counts."""

import asyncio
import time
from collections.abc import Callable

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.rounds.round import ANSWERS_PER_SECOND
from coordinator.service.announcer import Announcer
from treecast_core.protocol.messages import PROTOCOL, Status
from treecast_core.protocol.mqtt import MAX_RETRY_SECONDS
from treecast_core.system.daemon import now

ROLL_CALL_SECONDS = 5
REPEAT_SECONDS = 1

OnDeviceChanged = Callable[[Device, str], None]  # The text says what has changed, for the log.


class Presence:
    def __init__(
        self, fleet: Fleet, announcer: Announcer, is_connected: Callable[[], bool], on_changed: OnDeviceChanged
    ) -> None:
        self._fleet, self._announcer, self._is_connected, self._on_changed = fleet, announcer, is_connected, on_changed
        self._last_heard = now() - max(0, time.time() - fleet.record.last_active)
        self._roll_call: list[asyncio.TimerHandle] = []
        self._repeat: asyncio.TimerHandle | None = None
        self._out_of_step: set[str] = set()

    def call_the_roll(self) -> None:
        self._announcer.start_epoch()
        for device in self._fleet.devices.values():
            device.await_roll_call()
        for timer in self._roll_call:
            timer.cancel()
        # Devices try again more slowly the longer an outage lasts.
        patience = ROLL_CALL_SECONDS + min(MAX_RETRY_SECONDS, (now() - self._last_heard) / 3)
        patience += len(self._fleet.devices) / ANSWERS_PER_SECOND
        call_later = asyncio.get_running_loop().call_later
        self._roll_call = [call_later(patience / 2, self._remind), call_later(patience, self._end_roll_call)]

    def unanswered(self) -> list[Device]:
        """Those that were online before the roll call, and have yet to answer it."""
        return [device for device in self._fleet.enrolled() if device.facts.online and not device.answered]

    def _remind(self) -> None:
        if self.unanswered():  # The broker may have dropped the key on its way to them.
            self._announcer.send_key()

    def _end_roll_call(self) -> None:
        for device in self.unanswered() if self._is_connected() else ():
            self._set_offline(device)

    def on_traffic(self) -> None:
        self._last_heard = now()

    def on_status(self, device: Device, status: Status) -> bool:
        """Returns whether it is a live status, and not a will or an old retained one."""
        if not status.online:
            if status.instance == device.facts.instance:
                self._set_offline(device, last_seen=time.time())
            return False
        if status.epoch != self._announcer.epoch:
            self._repeat_key_for(device)
            return False
        self._out_of_step.discard(device.id)
        if status.protocol == PROTOCOL and status.key_digest != self._announcer.key_digest:
            self._repeat_key_for(device)
        if device.hear(status, now(), time.time()):
            has_failed = any(map(device.channels.has_failed, device.channels.names))
            self._on_changed(device, f"{device.id} {'failed' if has_failed else 'is back or has changed'}")
        return True

    def on_other_format(self, device: Device) -> None:
        if device.note_other_format():
            self._on_changed(device, f"{device.id} runs another release")

    def on_key_refused(self, device: Device) -> None:
        if not device.answered:
            device.note_refused_key()
            self._set_offline(device)

    def _set_offline(self, device: Device, last_seen: float | None = None) -> None:
        if device.go_offline(last_seen):
            self._on_changed(device, f"{device.id} went offline")

    def _repeat_key_for(self, device: Device) -> None:
        """A broker may drop a message, and a cluster that has lost a node may hand out stale retained ones."""

        def repeat() -> None:
            if self._out_of_step:
                self._announcer.send_key()
            self._out_of_step, self._repeat = set(), None

        self._out_of_step.add(device.id)
        pause = REPEAT_SECONDS + len(self._fleet.devices) / ANSWERS_PER_SECOND
        self._repeat = self._repeat or asyncio.get_running_loop().call_later(pause, repeat)
