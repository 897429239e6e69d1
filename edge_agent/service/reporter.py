"""Tells the coordinator what a device holds, sees and suffers."""

import asyncio
import logging
import os
import random
from collections import deque
from collections.abc import Callable, Container

from msgspec.structs import replace

from edge_agent.storage.state import StateFile
from treecast_core.errors import printable
from treecast_core.protocol.messages import MAX_PUNCHES, MAX_TEXT, ErrorReport, Punch, Status, encode
from treecast_core.protocol.mqtt import Broker, Session
from treecast_core.protocol.names import Topics
from treecast_core.relay.events import Fault, Knocking, Punched
from treecast_core.system.daemon import wait_for

log = logging.getLogger(__name__)

MAX_OUTBOX = 200
MIN_STATUS_SECONDS = 0.02
MAX_ROLL_CALL_SECONDS = 0.2
# A broker may drop any message. So the last status is repeated once soon, and then now and then.
FIRST_REPEAT_SECONDS = 3.0
REPEAT_SECONDS = 900.0


class Reporter:
    def __init__(self, broker: Broker, state_file: StateFile) -> None:
        self.instance = os.urandom(8)
        self.epoch = b""
        self.owes_proof = True
        self._broker, self._state_file = broker, state_file
        self._topics, self._device = Topics(state_file.settings.fleet), state_file.settings.id
        self._confirmed = 0
        self._knocks: deque[str] = deque(maxlen=MAX_PUNCHES)
        self._punches: deque[Punch] = deque(maxlen=MAX_PUNCHES)
        self._has_news = False
        self._repeat_after: float | None = None
        self._woken = asyncio.Event()

    @property
    def session(self) -> Session:
        will = (self._topics.status(self._device), encode(Status(self.instance)))
        return Session(self._device, [self._topics.key, self._topics.config(self._device)], will)

    def report_soon(self, *, with_proof: bool = False) -> None:
        self.owes_proof |= with_proof
        self._has_news = True
        self._woken.set()

    def report_punching(self, event: Knocking | Punched) -> None:
        if isinstance(event, Knocking):
            self._knocks.append(event.peer)
        else:
            self._punches.append(Punch(event.peer, event.ip_version))
        self.report_soon()

    def restart_timer(self) -> None:
        """The next status is due an interval from now, or as a first repeat."""
        self._repeat_after = FIRST_REPEAT_SECONDS
        self._woken.set()

    def on_connect(self) -> None:
        """A broker may fail to hand over the retained key. A status with no epoch makes the coordinator resend it."""
        self.epoch = b""
        self.restart_timer()

    def answer_roll_call(self, epoch: bytes) -> None:
        """The coordinator is listening now, and may have missed everything."""
        if epoch == self.epoch:
            return
        # When the whole fleet hears a new epoch at once, its answers are spread out.
        delay = random.uniform(0, MAX_ROLL_CALL_SECONDS) if self.epoch else 0
        asyncio.get_running_loop().call_later(delay, self.report_soon)
        self.epoch, self.owes_proof = epoch, True
        self.resend_errors()

    async def run(self, describe: Callable[[bool], Status], interval: Callable[[], float | None]) -> None:
        """`interval` gives the time between reports of progress, while there is any. Those are partial."""
        while True:
            if await wait_for(self._woken, interval() or self._repeat_after) and not self._has_news:
                continue
            if self._has_news or interval():
                self._repeat_after = FIRST_REPEAT_SECONDS
            elif self.epoch:
                self._repeat_after = REPEAT_SECONDS
            else:  # Until the key has come, nobody knows that we are here.
                self._repeat_after = min(REPEAT_SECONDS, 2 * (self._repeat_after or 0))
            status = describe(bool(interval()) and not (self._has_news or self.owes_proof))
            status = replace(status, knocks=tuple(self._knocks), punches=tuple(self._punches))
            self._knocks.clear()
            self._punches.clear()
            self._has_news = False
            # Progress is soon outdated, and not worth an acknowledgement on the coordinator's uplink.
            qos = 0 if status.is_partial else 1
            self._broker.publish(self._topics.status(self._device), encode(status), retain=True, qos=qos)
            self.owes_proof = False
            await asyncio.sleep(MIN_STATUS_SECONDS)

    # Errors

    def report_error(self, fault: Fault) -> None:
        """It stays in the outbox until a place confirms it."""
        outbox = self._state_file.state.outbox
        subject = (fault.round, fault.kind, fault.chunk, fault.sender)
        if any((old.round, old.kind, old.chunk, old.sender) == subject for old in outbox):
            return
        sequence = max(self._confirmed, outbox[-1].sequence if outbox else 0) + 1
        report = ErrorReport(sequence, *subject, printable(fault.detail)[:MAX_TEXT])
        where = f" in chunk {fault.chunk}" if fault.chunk is not None else ""
        source = f" from {fault.sender}" if fault.sender else ""
        log.warning("Round %d: %s%s%s: %s", fault.round, fault.kind, where, source, report.detail)
        self._state_file.update(outbox=(*outbox, report)[-MAX_OUTBOX:])
        self._send_error(report)

    def confirm_errors(self, sequence: int, current_rounds: Container[int]) -> None:
        """Reports of current rounds stay, so that a lasting fault is not reported again and again."""
        self._confirmed = max(self._confirmed, sequence)
        outbox = self._state_file.state.outbox
        kept = (report for report in outbox if report.sequence > sequence or report.round in current_rounds)
        self._state_file.update(outbox=tuple(kept))

    def resend_errors(self) -> None:
        for report in self._state_file.state.outbox:
            self._send_error(report)

    def _send_error(self, report: ErrorReport) -> None:
        self._broker.publish(self._topics.errors(self._device), encode(report), retain=False)
