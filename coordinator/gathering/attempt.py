"""One try at bringing a group's addends to the root. Its methods raise Setback when that has failed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping

from msgspec.structs import replace

from coordinator.fleet.device import Device
from coordinator.planning.model import children_of
from coordinator.replies.grouping import Group
from coordinator.replies.roster import Setback
from coordinator.replies.watch import STALL_SECONDS, Watch, trace
from treecast_core.errors import Untrusted, printable
from treecast_core.protocol.messages import Peer, Route
from treecast_core.protocol.names import ROOT
from treecast_core.relay.summing.inlet import Inlet
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now, wait_for

TICK_SECONDS = 0.1
BATCH_BYTES = 256 << 10


class Attempt:
    def __init__(
        self,
        group: Group,
        links: Mapping[str, Link],
        patience: float,
        devices: Mapping[str, Device],
        window_bytes: Callable[[], float],
    ) -> None:
        """A member has `patience` seconds to answer."""
        self.id, self.group = secrets.randbits(53), group
        self.began, self.share_done = now(), 0.0
        self._links, self._patience, self._devices, self._window_bytes = links, patience, devices, window_bytes
        self._inlet: Inlet | None = None
        self._watch = Watch(0, now())
        self._unready: set[str] = set()
        self._on_ready: Callable[[str, frames.Ready], None] = lambda _name, _ready: None
        self._lags: dict[str, tuple[str, ...]] = {}
        self._awaited_stripe, self._is_too_slow = 0, False
        self._setback: Setback | None = None
        self._woken = asyncio.Event()

    @property
    def received_bytes(self) -> int:
        return self._inlet.received_bytes if self._inlet else 0

    async def call_roll(
        self, call: frames.RollCall, on_ready: Callable[[str, frames.Ready], None], only: str = ""
    ) -> None:
        """`on_ready` may raise Untrusted."""
        self._unready, self._on_ready, began = {only} if only else set(self._links), on_ready, now()
        for link in (self._links[name] for name in self._unready):
            if link.closed:
                raise Setback("its link has ended", lost=[link.peer])
            link.reader.allow(frames.MAX_DATA_FRAME)
            link.send(replace(call, attempt=self.id))
        self._watch = Watch(0, now())
        while self._unready:
            await self._wait()
            if self._unready and now() - began > STALL_SECONDS:
                raise Setback("it does not answer", lost=self._unready)

    async def chunks(self, order: frames.Order) -> AsyncIterator[list[list[bytes]]]:
        """Gives every member the order, with its own routes. Yields each chunk's addends, in order and in batches."""
        children = [children_of(tree) for tree in self.group.trees]
        inlet = self._inlet = Inlet(self.id, [each[ROOT] for each in children], order.chunk_size)
        for name, link in self._links.items():
            routes = (
                self._route(name, tree[name], each.get(name, []))
                for tree, each in zip(self.group.trees, children, strict=True)
            )
            link.send(replace(order, attempt=self.id, routes=tuple(routes)))
            inlet.attach(link)
        self._watch, taken = Watch(order.chunk_size, now()), 0
        while taken < order.chunks:
            batch: list[list[bytes]] = []
            while (
                taken < order.chunks
                and len(batch) * order.chunk_size < BATCH_BYTES
                and not inlet.lagging(taken % len(children))
            ):
                batch.append(inlet.take(taken % len(children)))
                taken += 1
            self._awaited_stripe, self.share_done = taken % len(children), taken / order.chunks
            inlet.grant(self._window_bytes())
            if batch:
                yield batch
                self._watch.forgive(now())
            else:
                await self._wait()

    def _route(self, name: str, parent: str, children: list[str]) -> Route:
        device, above = self._devices[name], self._devices.get(parent)
        dial = device.as_child_of(above)
        peer = above.as_peer_of(device) if above and (dial.punch or not dial.addresses) else Peer(parent)
        return Route((peer,), tuple(self._devices[child].as_child_of(device) for child in children), 0)

    async def _wait(self) -> None:
        if not self._setback:
            await wait_for(self._woken, TICK_SECONDS)
        if self._setback:
            raise self._setback
        watch, time = self._watch, now()
        if self._inlet and watch.is_stalled(time):
            self._raise_if_silent()
            raise Setback("it has stopped sending", at_fault=self._cause(self._inlet))
        if self._is_too_slow and self._inlet and self._lags.keys() == self._links.keys():
            raise Setback("it holds its group up", at_fault=self._cause(self._inlet))
        if watch.is_poll_due(self._patience, time):
            if watch.is_polling and len(self._links) > 1:  # One that is alone holds nobody up.
                self._raise_if_silent()
            self._poll()

    def _poll(self) -> None:
        self._watch.polled_at, self._lags = now(), {}
        for link in self._links.values():
            if not link.blocked:
                link.send(frames.Poll(self.id))

    def _raise_if_silent(self) -> None:
        since = min(self._watch.polled_at, now() - self._patience)
        if silent := [name for name, link in self._links.items() if link.last_heard < since]:
            raise Setback("it has stopped answering", lost=silent)

    def _cause(self, inlet: Inlet) -> str:
        stripe = self._awaited_stripe
        return trace(inlet.lagging(stripe), stripe, self._lags, self.group.trees[stripe])

    def drop_slowest(self) -> bool:
        """It fails once the members have told who that is. Returns whether this is news."""
        if is_news := not self._is_too_slow:
            self._is_too_slow = True
            self._poll()
        return is_news

    def dismiss(self) -> None:
        for link in self._links.values():
            link.send(frames.Dismissal(self.id))

    def on_frame(self, link: Link, frame: frames.Addend | frames.Ready | frames.Lag | frames.Trouble) -> None:
        if self._links.get(name := link.peer) is not link:
            return
        try:
            match frame:
                case frames.Addend() if self._inlet:
                    self._inlet.on_addend(link, frame)
                    self._watch.on_addend(now())
                case frames.Ready() if name in self._unready:
                    self._on_ready(name, frame)
                    self._unready.remove(name)
                case frames.Lag():
                    self._lags[name] = frame.children
                case frames.Trouble() if frame.peer in self._links:
                    self._fail(Setback(f"{name}: {printable(frame.why)}", suspects={name, frame.peer}))
                case frames.Trouble():
                    self._fail(Setback(printable(frame.why), at_fault=name))
        except Untrusted as error:
            self._fail(Setback(str(error), at_fault=name))
        self._woken.set()

    def on_close(self, link: Link, offence: str) -> None:
        if self._links.get(link.peer) is link:
            self._fail(Setback(offence or "its link has ended", lost=[link.peer]))

    def _fail(self, setback: Setback) -> None:
        self._setback = self._setback or setback
        self._woken.set()
