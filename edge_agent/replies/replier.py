"""Takes part in the attempts that the root opens, and passes each frame of the way up to the one that it concerns."""

import asyncio
import os
from contextlib import closing
from dataclasses import dataclass, field

from edge_agent.replies import readers
from edge_agent.replies.contribution import Contribution
from edge_agent.replies.jobs import Encoder, Job
from edge_agent.replies.keeper import Keeper
from treecast_core.errors import TreecastError, printable, reason
from treecast_core.protocol.messages import MAX_TEXT
from treecast_core.protocol.names import ROOT
from treecast_core.relay.node import Relay
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.link import Link
from treecast_core.system.libc import return_free_memory


@dataclass
class _Attempt:
    id: int
    root: Link
    order: asyncio.Future[frames.Order]
    task: asyncio.Task[None] = field(init=False)
    contribution: Contribution | None = None
    # A parent may have its order before we have ours.
    early: dict[tuple[str, int], tuple[Link, frames.Fetch]] = field(default_factory=dict)

    def complain(self, peer: str, why: str) -> None:
        self.root.send(frames.Trouble(self.id, peer, printable(why)[:MAX_TEXT]))


class Replier:
    def __init__(self, keeper: Keeper, relay: Relay, encoder: Encoder, tasks: asyncio.TaskGroup) -> None:
        self._keeper, self._relay, self._encoder, self._tasks = keeper, relay, encoder, tasks
        self._attempts: dict[int, _Attempt] = {}

    def on_frame(self, link: Link, frame: frames.Frame) -> None:
        attempt = self._attempts.get(getattr(frame, "attempt", -1))
        contribution = attempt.contribution if attempt else None
        match frame:
            case frames.Addend() if contribution:
                contribution.on_addend(link, frame)
            case frames.Fetch() if contribution:
                contribution.on_fetch(link, frame)
            case frames.Fetch() if attempt:
                attempt.early[link.peer, frame.stripe] = link, frame
            case _ if link.peer != ROOT:
                pass
            case frames.Receipt():
                self._keeper.on_receipt(frame)
            case frames.RollCall():
                self._open(link, frame)
            case frames.Order() if attempt and not attempt.order.done():
                attempt.order.set_result(frame)
            case frames.Poll():
                link.send(frames.Lag(frame.attempt, contribution.lagging() if contribution else ()))
            case frames.Dismissal():
                self._end(frame.attempt)

    def _open(self, root: Link, call: frames.RollCall) -> None:
        self._end(call.attempt)
        root.reader.allow(frames.MAX_DATA_FRAME)
        attempt = self._attempts[call.attempt] = _Attempt(call.attempt, root, asyncio.Future())
        attempt.task = self._tasks.create_task(self._take_part(attempt, call))

    def _end(self, number: int) -> None:
        if attempt := self._attempts.pop(number, None):
            attempt.task.cancel()
            if attempt.contribution:
                attempt.contribution.close()
                asyncio.get_running_loop().call_later(1, return_free_memory)

    async def _take_part(self, attempt: _Attempt, call: frames.RollCall) -> None:
        try:
            if not (reply := self._keeper.find(call.round)):
                raise TreecastError("its reply has been deleted")
            model = self._keeper.model_path(reply) if call.is_sum or call.has_base else None
            attempt.root.send(ready := await asyncio.to_thread(readers.get_ready, call, reply, model))
            order = await attempt.order
            reader: readers.SumReader | readers.CopyReader
            if call.is_sum and model:
                reader = readers.SumReader(
                    self._encoder, Job(os.fsencode(reply.path), os.fsencode(model), reply.notice, order, ready.secret)
                )
            else:
                reader = readers.CopyReader(reply, model, ready.coding, order.offset)
            with closing(reader):
                await self._contribute(attempt, order).feed(reader.read)
        except TreecastError as error:
            attempt.complain("", str(error))
        except OSError as error:
            attempt.complain("", f"it cannot read its reply: {reason(error)}")

    def _contribute(self, attempt: _Attempt, order: frames.Order) -> Contribution:
        relay = self._relay
        contribution = attempt.contribution = Contribution(order, relay.send_limit, relay.intake)
        peers = {peer for route in order.routes for peer in (*route.parents, *route.children)}
        relay.ensure_links(peers)
        for link in filter(None, (relay.links.get(peer.id) for peer in peers)):
            contribution.inlet.attach(link)
        while attempt.early:
            contribution.on_fetch(*attempt.early.popitem()[1])
        contribution.pump()
        return contribution

    # What the links tell us

    def _under_way(self) -> list[tuple[_Attempt, Contribution]]:
        return [
            (each, each.contribution)
            for each in self._attempts.values()
            if each.contribution and not each.contribution.is_sent
        ]

    def on_open(self, link: Link) -> None:
        if link.peer == ROOT:
            self._keeper.on_root_link_changed()
        for _, contribution in self._under_way():
            contribution.inlet.attach(link)
            contribution.pump()

    def on_drained(self, link: Link) -> None:
        for _, contribution in self._under_way():
            contribution.pump()

    def on_dial_failed(self, peer: str, why: str) -> None:
        for attempt, _ in self._under_way():
            routes = attempt.order.result().routes
            if peer not in self._relay.links and any(
                peer == each.id for route in routes for each in (*route.parents, *route.children)
            ):
                attempt.complain(peer, f"it cannot dial {peer}: {why}")

    def on_close(self, link: Link, offence: str) -> None:
        for attempt in [each for each in self._attempts.values() if each.root is link]:
            self._end(attempt.id)
        for attempt, contribution in self._under_way():
            if contribution.uses(link):
                attempt.complain(link.peer, f"its link to {link.peer} ended" + f": {offence}" * bool(offence))
        if link.peer == ROOT:
            self._keeper.on_root_link_changed()
