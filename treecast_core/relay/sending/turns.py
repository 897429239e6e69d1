"""Shares the uplink: each outlet sends one frame in turn, within the upload limit and the plan's rates."""

import asyncio
from collections.abc import Callable, Iterable

from treecast_core.relay.content.share import Piece
from treecast_core.relay.sending.outlet import Outlet
from treecast_core.relay.wire.frames import pack
from treecast_core.system.daemon import now

LIMIT_SLACK_SECONDS = 0.02  # Timers fire late; this much of the lost time is made up.
LEAD_SECONDS = 0.05
LAG_SECONDS = 0.2


class Turns:
    def __init__(self, next_piece: Callable[[Outlet], Piece | None], limit: int) -> None:
        self.sent_bytes = 0
        self._next_piece, self._limit = next_piece, limit
        self._queue: dict[Outlet, None] = {}
        self._free_at = self._contended_until = 0.0
        self._throttles = 0  # How often the limit has held us up.
        self._timer: asyncio.TimerHandle | None = None

    def wake(self, outlets: Iterable[Outlet]) -> None:
        """These may have something to send."""
        for outlet in outlets:
            self._enqueue(outlet)
        while self._queue and not self._timer:
            if self._free_at > now():
                self._throttles += 1
                self._timer = asyncio.get_running_loop().call_at(self._free_at + 1e-6, self._on_timer)
            else:
                del self._queue[outlet := next(iter(self._queue))]
                self._take_turn(outlet)

    def _enqueue(self, outlet: Outlet) -> None:
        if outlet not in self._queue:
            self._queue[outlet], outlet.throttles = None, self._throttles

    def _on_timer(self) -> None:
        self._timer = None
        self.wake(())

    def _take_turn(self, outlet: Outlet) -> None:
        outlet.backlog |= outlet.link.blocked or outlet.throttles != self._throttles
        if not self._may_send(outlet):
            return
        if not (frame := outlet.next_frame(self._next_piece(outlet))):
            outlet.backlog, outlet.due = False, max(outlet.due, now())
            return
        outlet.link.write(data := pack(frame))
        self.sent_bytes += len(data)
        if outlet.rate:
            outlet.due = min(max(outlet.due, now() - 2 * LAG_SECONDS), now() + LEAD_SECONDS) + len(data) / outlet.rate
        if self._limit:
            self._free_at = max(self._free_at, now() - LIMIT_SLACK_SECONDS) + len(data) / self._limit
        self._enqueue(outlet)

    def _may_send(self, outlet: Outlet) -> bool:
        """TCP favours near children, and counts a link with two stripes as one. So while one child is behind its
        planned rate, the others keep to theirs."""
        if outlet.rate and outlet.backlog and outlet.due < now() - LAG_SECONDS:
            self._contended_until = now() + LAG_SECONDS
        if outlet.link.blocked or outlet.yielding:
            return False
        if outlet.rate and now() < self._contended_until and outlet.due > now() + LEAD_SECONDS:
            outlet.yielding = True
            asyncio.get_running_loop().call_at(outlet.due - LEAD_SECONDS / 2, self._stop_yielding, outlet)
        return not outlet.yielding

    def _stop_yielding(self, outlet: Outlet) -> None:
        outlet.yielding = False
        self.wake([outlet])
