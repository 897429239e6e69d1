"""Tells the coordinator what a device holds, sees and suffers."""

import asyncio
import logging
import os
import random
from collections.abc import Callable

from edge_agent.storage.state import State
from treecast_core.errors import printable
from treecast_core.protocol.messages import MAX_TEXT, ErrorReport, Kind, Status, encode
from treecast_core.protocol.mqtt import Broker, Session
from treecast_core.protocol.names import Topics
from treecast_core.system.daemon import wait_for

log = logging.getLogger(__name__)

MAX_OUTBOX = 200
RETAINED_SECONDS = 3
MIN_STATUS_SECONDS = 0.02
MAX_ROLL_CALL_SECONDS = 0.2


class Reporter:
    def __init__(self, broker: Broker, topics: Topics, device: str, state: State) -> None:
        self.instance = os.urandom(8)
        self.epoch = b""
        self.owes_proof = True
        self._broker, self._topics, self._device, self._state = broker, topics, device, state
        self._confirmed = 0
        self._urgent = False
        self._woken = asyncio.Event()

    @property
    def session(self) -> Session:
        will = (self._topics.status(self._device), encode(Status(self.instance)))
        return Session(self._device, [self._topics.key, self._topics.config(self._device)], will)

    def soon(self) -> None:
        self._urgent = True
        self._woken.set()

    def start_timer(self) -> None:
        """Progress reports are due from now on."""
        self._woken.set()

    def on_connect(self) -> None:
        """A broker may fail to hand over the retained key. A status with no epoch makes the coordinator resend it."""
        self.epoch = b""
        asyncio.get_running_loop().call_later(RETAINED_SECONDS, self._ask_if_unanswered)

    def _ask_if_unanswered(self) -> None:
        if not self.epoch:
            self.soon()

    def roll_call(self, epoch: bytes) -> None:
        """The coordinator is listening now, and may have missed everything."""
        self.owes_proof = True
        if self.epoch:
            asyncio.get_running_loop().call_later(random.uniform(0, MAX_ROLL_CALL_SECONDS), self.soon)
        else:
            self.soon()
        self.epoch = epoch
        self.resend_errors()

    def resend_errors(self) -> None:
        for report in self._state.outbox:
            self._send_error(report)

    def error(self, round_number: int, kind: Kind, chunk: int | None, sender: str | None, detail: str) -> bool:
        """Returns whether it is news. It stays in the outbox until a place confirms it."""
        outbox, detail = self._state.outbox, printable(detail)[:MAX_TEXT]
        sequence = max(self._confirmed, outbox[-1].sequence if outbox else 0) + 1
        report = ErrorReport(sequence, round_number, kind, chunk, sender, detail)
        if any((old.round, old.kind, old.chunk, old.sender) == (round_number, kind, chunk, sender) for old in outbox):
            return False
        about = (f" in chunk {chunk}" if chunk is not None else "") + (f" from {sender}" if sender else "")
        log.warning("Round %d: %s%s: %s", round_number, kind, about, detail)
        outbox[:] = [*outbox, report][-MAX_OUTBOX:]
        self._send_error(report)
        return True

    def confirm(self, sequence: int, current_round: int) -> None:
        """Reports of the current round stay, so that a lasting fault is not reported again and again."""
        self._confirmed = max(self._confirmed, sequence)
        self._state.outbox[:] = [
            report for report in self._state.outbox if report.sequence > sequence or report.round == current_round
        ]

    def _send_error(self, report: ErrorReport) -> None:
        self._broker.publish(self._topics.errors(self._device), encode(report), retain=False)

    async def run(self, describe: Callable[[], Status], interval: Callable[[], float | None]) -> None:
        while True:
            if await wait_for(self._woken, interval()) and not self._urgent:
                continue
            self._urgent = False
            status = describe()
            # Progress is soon outdated, and not worth an acknowledgement on the coordinator's uplink.
            qos = 1 if status.answers or interval() is None else 0
            self._broker.publish(self._topics.status(self._device), encode(status), retain=True, qos=qos)
            self.owes_proof = False
            await asyncio.sleep(MIN_STATUS_SECONDS)
