"""A device's part in one attempt: adds its children's addends to its own, and sends the sums to its parents."""

import asyncio
from collections.abc import Awaitable, Callable

from treecast_core.relay.limit import RateLimit
from treecast_core.relay.receiving.intake import Intake
from treecast_core.relay.summing.addends import add
from treecast_core.relay.summing.inlet import Inlet
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now, wait_for

WINDOW_BYTES = 4 << 20  # For the children's addends, and as much again for our own.
READ_AHEAD_CHUNKS = 4

ReadOwn = Callable[[], Awaitable[list[bytes]]]


class Contribution:
    def __init__(self, order: frames.Order, send_limit: RateLimit, intake: Intake) -> None:
        self.inlet = Inlet(
            order.attempt, [[child.id for child in route.children] for route in order.routes], order.chunk_size
        )
        self._order, self._send_limit, self._intake = order, send_limit, intake
        self._stripes = range(len(order.routes))
        self._next = list(self._stripes)  # The index of each stripe's next chunk.
        self._credits: dict[int, tuple[Link, int]] = {}  # By stripe.
        self._own: dict[int, bytes] = {}
        self._read_count = 0
        self._wants_own = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_sent(self) -> bool:
        return min(self._next) >= self._order.chunks

    def uses(self, link: Link) -> bool:
        return self.inlet.uses(link) or any(link is parent for parent, _ in self._credits.values())

    def lagging(self) -> tuple[str, ...]:
        return tuple(self.inlet.lagging(stripe) for stripe in self._stripes)

    def on_fetch(self, link: Link, fetch: frames.Fetch) -> None:
        if fetch.stripe in self._stripes and link.peer == self._order.routes[fetch.stripe].parents[0].id:
            self._credits[fetch.stripe] = link, fetch.credit
            self.pump()

    def on_addend(self, link: Link, addend: frames.Addend) -> None:
        self.inlet.on_addend(link, addend)
        self._intake.on_received(len(addend.data), now())
        self.pump()

    async def feed(self, read_own: ReadOwn) -> None:
        while self._read_count < self._order.chunks:
            while not self._is_short_of_own():
                await wait_for(self._wants_own, None)
            for addend in await read_own():
                self._own[self._read_count] = addend
                self._read_count += 1
            self.pump()

    def _is_short_of_own(self) -> bool:
        has_room = len(self._own) * self._order.chunk_size < WINDOW_BYTES
        return has_room and self._read_count - max(self._next) <= READ_AHEAD_CHUNKS

    def close(self) -> None:
        self._credits.clear()
        if self._timer:
            self._timer.cancel()

    def pump(self) -> None:
        """The stripe that is furthest behind goes first."""
        time = now()
        while (ready := list(filter(self._can_send, self._stripes))) and self._send_limit.free_at <= time:
            stripe = min(ready, key=self._next.__getitem__)
            data = add([self._own.pop(self._next[stripe]), *self.inlet.take(stripe)])
            self._next[stripe] += len(self._stripes)
            self._send_limit.spend(len(data), time)
            self._credits[stripe][0].send(frames.Addend(self._order.attempt, stripe, data))
        if self._read_count < self._order.chunks and self._is_short_of_own():
            self._wants_own.set()
        if self._intake.free_at <= time:
            self.inlet.grant(min(WINDOW_BYTES, self._intake.window(0)))
        held_until = [at for at in (self._send_limit.free_at * bool(ready), self._intake.free_at) if at > time]
        if held_until and not (self._timer and self._timer.when() <= min(held_until) + 1e-6):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(min(held_until) + 1e-6, self._on_timer)

    def _can_send(self, stripe: int) -> bool:
        if self._next[stripe] not in self._own or stripe not in self._credits or self.inlet.lagging(stripe):
            return False
        link, credit = self._credits[stripe]
        return self._next[stripe] // len(self._stripes) < credit and not link.blocked

    def _on_timer(self) -> None:
        self._timer = None
        self.pump()
