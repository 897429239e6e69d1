"""Knows which devices have a reply ready, and passes the other frames of the way up to their attempts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

from coordinator.fleet.fleet import Fleet
from coordinator.gathering.attempt import Attempt
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from treecast_core.errors import TreecastError
from treecast_core.protocol import attachments
from treecast_core.protocol.messages import MAX_CHANNELS
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now

MAX_REPLIES = 2 * MAX_CHANNELS  # Of one device.


@dataclass
class _Caller:
    link: Link
    notices: dict[int, frames.Notice]  # By round.


class Reception:
    def __init__(self, fleet: Fleet, rounds: Rounds) -> None:
        self.received_bytes = 0
        self._fleet, self._rounds = fleet, rounds
        self._callers: dict[str, _Caller] = {}
        self._attempts: dict[int, Attempt] = {}
        self._listeners: list[Callable[[], None]] = []

    def notice(self, name: str, number: int) -> frames.Notice | None:
        caller = self._callers.get(name)
        return caller.notices.get(number) if caller and self._fleet.holder_of(name, caller.link.certificate) else None

    def link(self, name: str) -> Link:
        """Of a device that has a notice. It may be closed."""
        return self._callers[name].link

    def needs(self, link: Link) -> bool:
        caller = self._callers.get(link.peer)
        return caller is not None and caller.link is link and bool(caller.notices)

    @property
    def attempt_count(self) -> int:
        return len(self._attempts)

    @contextmanager
    def listening(self, on_change: Callable[[], None]) -> Iterator[None]:
        self._listeners.append(on_change)
        try:
            yield
        finally:
            self._listeners.remove(on_change)

    @contextmanager
    def running(self, attempt: Attempt) -> Iterator[None]:
        self._attempts[attempt.id] = attempt
        try:
            yield
        finally:
            del self._attempts[attempt.id]
            attempt.dismiss()

    def acknowledge(self, live: Round, names: Iterable[str]) -> None:
        live.note_taken(taken := [name for name in names if name in live.outcomes and live.outcomes[name].reply])
        for caller in filter(None, map(self._callers.get, taken)):
            caller.link.send(frames.Receipt(live.number, is_refused=False))

    def on_frame(self, link: Link, frame: frames.Frame) -> None:
        match frame:
            case frames.Notice():
                with suppress(TreecastError):  # The round is not known, or the metrics are malformed.
                    self._on_notice(link, frame)
            case frames.Withdrawal() if self.notice(link.peer, frame.round):
                del self._callers[link.peer].notices[frame.round]
                with suppress(TreecastError):
                    self._rounds.load(frame.round).note_withdrawal(link.peer)
            case frames.Addend() | frames.Ready() | frames.Lag() | frames.Trouble():
                self.received_bytes += len(frame.data) if isinstance(frame, frames.Addend) else 0
                if attempt := self._attempts.get(frame.attempt):
                    attempt.on_frame(link, frame)

    def _on_notice(self, link: Link, notice: frames.Notice) -> None:
        if not (device := self._fleet.holder_of(link.peer, link.certificate)):
            return
        attachments.decode(notice.metrics)
        if (live := self._rounds.load(notice.round)).config.sha256 != notice.model:
            return  # After a restored backup, the number may have been another round's.
        if not live.accept_reply(device, sha256(frames.pack(notice)).digest()[:16], now()):
            link.send(frames.Receipt(notice.round, is_refused=True))
            return
        caller = self._callers.get(device.id)
        if not caller or caller.link.certificate != link.certificate:
            caller = self._callers[device.id] = _Caller(link, {})
        caller.link, caller.notices[notice.round] = link, notice
        if len(caller.notices) > MAX_REPLIES:
            del caller.notices[min(caller.notices)]
        if live.outcomes[device.id].counted:
            self.acknowledge(live, [device.id])
        for on_change in self._listeners:
            on_change()

    def on_close(self, link: Link, offence: str) -> None:
        if link.peer in self._callers:
            for attempt in self._attempts.values():
                attempt.on_close(link, offence)

    def on_open(self, link: Link) -> None:
        pass

    def on_drained(self, link: Link) -> None:
        pass

    def on_dial_failed(self, peer: str, why: str) -> None:
        pass
