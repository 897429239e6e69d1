"""One `average` or `collect`: starts groups as devices become ready, and again when one fails."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator.control import Gather, Gathered, GatherProgress
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.network import network_of
from coordinator.gathering.attempt import Attempt
from coordinator.gathering.method import Method, Notices, Send
from coordinator.gathering.reception import Reception
from coordinator.planning.model import Job, Network
from coordinator.records import GatheringRecord
from coordinator.replies import grouping, prospects
from coordinator.replies.grouping import Group
from coordinator.replies.prospects import Prospect
from coordinator.replies.roster import Roster, Setback
from coordinator.replies.timing import YOUNG_SHARE, Census, Timing
from coordinator.replies.watch import answer_seconds
from coordinator.rounds.round import Round
from treecast_core.relay.content.chunks import choose_chunk_size
from treecast_core.relay.wire.frames import Notice
from treecast_core.system.daemon import now, wait_for

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
DEVICES_PER_SECOND = 50_000  # Each step looks at every device, so a large fleet takes them less often.
ANSWERS_PER_SECOND = 1000
MAX_RUNNING = 256
WINDOW_BYTES, MAX_GROUP_WINDOW = 32 << 20, 4 << 20
MODELS_PER_REPLY, SPARE_REPLY_BYTES = 4, 64 << 20
SLOW_FACTOR, SLOW_SECONDS = 4, 3
MAX_SLOW_DROPS = 3  # No more slow members are taken out, since the root's own downlink may be the cause.
KEPT_NOTES = 20


@dataclass(frozen=True)
class _Running:
    attempt: Attempt
    notices: Notices
    task: asyncio.Task[Setback | None]


@dataclass
class _Stock:
    """All who neither count nor are on their way, at one moment."""

    waiting: dict[str, Notice] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    awaited: int = 0
    absent: list[str] = field(default_factory=list)


class Gathering:
    def __init__(
        self,
        request: Gather,
        live: Round,
        fleet: Fleet,
        reception: Reception,
        method: Method,
        send: Send,
        why_stuck: Callable[[], str],
    ) -> None:
        self.record = GatheringRecord(request.is_sum, request.bits, live.age(now()))
        self.round, self.setback_count, self._why_stuck = live, 0, why_stuck
        self._fleet, self._reception, self._method, self._send = fleet, reception, method, send
        self._only, self._done_before = request.only, request.done & live.outcomes.keys()
        self._max_bytes = request.max_bytes or MODELS_PER_REPLY * live.config.size + SPARE_REPLY_BYTES
        self._roster, self._timing = Roster(), Timing(request.needed, request.grace, request.timeout, now())
        for name, why in request.refused.items():
            self._roster.leave_out(name, why)
        self._counted: dict[str, Notice] = {}
        self._devices: dict[str, Device] = {}  # Those that have replied. They may be forgotten while they send.
        self._queued: deque[tuple[Group, Notices]] = deque()
        self._running: list[_Running] = []
        self._waiting_since: float | None = None
        self._absent_since: dict[str, float] = {}
        self._reply_seconds = self._told_at = 0.0
        self._drops_left = MAX_SLOW_DROPS
        self._woken = asyncio.Event()

    async def run(self) -> Gathered:
        with self._reception.listening(self._woken.set):
            try:
                while not self._timing.is_over(census := self._census(stock := await self._take_stock()), now()):
                    await self._start_wave(stock.waiting, census)
                    self._start_queued()
                    self._drop_slow_members(census)
                    await self._tell_progress(census)
                    await wait_for(self._woken, min(TICK_SECONDS, max(0, self._timing.deadline - now())))
                    await asyncio.sleep(len(self.round.outcomes) / DEVICES_PER_SECOND)
                missing = stock.missing | self._why_late(stock)
            finally:
                await self._stop(self._running)
        await self._method.finish(self._counted)
        self.record.seconds = self.round.age(now()) - self.record.at
        self.record.counted = len({*self._counted, *self._done_before})
        self.record.missing = dict(sorted(missing.items())[:KEPT_NOTES])
        self.round.note_gathering(self.record)
        return Gathered(self.round.number, missing, self.record.wire_bytes)

    # Who is where

    async def _take_stock(self) -> _Stock:
        for each in [each for each in self._running if each.task.done()]:
            await self._settle(each, counts=not each.task.result())
        stock, notices = _Stock(), dict(self._counted)
        under_way, stuck = self._under_way(), self._why_stuck()
        for name in self._only or self.round.outcomes:
            if name not in self.round.outcomes:
                stock.missing[name] = "the round did not name it"
            elif name not in notices and name not in self._done_before:
                notice = under_way.get(name) or self._reception.notice(name, self.round.number)
                if why := self._objection(name, notice):
                    stock.missing[name] = why
                elif notice and name not in under_way and self._is_away(name):
                    self._note(stock, name, Prospect.ABSENT, "it has replied, but is offline or does not answer")
                elif notice:
                    notices[name], self._devices[name] = notice, self._fleet.devices[name]
                else:
                    self._note(stock, name, *prospects.prospect(self.round, self._fleet.devices[name], stuck, now()))
        if self._method.review(notices):
            await self._stop(self._running)
            self._counted, self._queued, under_way = {}, deque(), {}
        for name, notice in notices.items():
            if why := self._method.objection(notice):
                stock.missing[name] = why
            elif name not in self._counted and name not in under_way:
                stock.waiting[name] = notice
        self._absent_since = {name: self._absent_since.get(name, now()) for name in stock.absent}
        return stock

    def _under_way(self) -> dict[str, Notice]:
        groups = [*(each.notices for each in self._running), *(notices for _, notices in self._queued)]
        return {name: notice for notices in groups for name, notice in notices.items()}

    def _objection(self, name: str, notice: Notice | None) -> str:
        if notice and notice.size > self._max_bytes:
            return f"its reply of {notice.size} bytes is over the limit of {self._max_bytes}; raise --max-bytes"
        return prospects.objection(self.round, self._fleet.devices.get(name)) or self._roster.left_out.get(name, "")

    def _is_away(self, name: str) -> bool:
        link = self._reception.link(name)
        return link.closed or self._roster.is_lost(name, link.last_heard)

    def _note(self, stock: _Stock, name: str, prospect: Prospect, why: str) -> None:
        stock.missing[name] = why
        stock.awaited += prospect is Prospect.AWAITED
        stock.absent += [name] * (prospect is Prospect.ABSENT)

    def _census(self, stock: _Stock) -> Census:
        counted, absent_since = (
            len(self._counted) + len(self._done_before),
            max(self._absent_since.values(), default=None),
        )
        return Census(counted, len(self._under_way()), len(stock.waiting), stock.awaited, absent_since)

    def _why_late(self, stock: _Stock) -> dict[str, str]:
        late = dict.fromkeys([*stock.waiting, *self._under_way()], "its reply had yet to be fetched")
        for each in self._running:
            late |= dict.fromkeys(each.notices, f"its reply was on its way, at {each.attempt.share_done:.0%}")
        return late

    async def _tell_progress(self, census: Census) -> None:
        if now() - self._told_at >= TICK_SECONDS:
            self._told_at = now()
            arrived = census.counted + sum(each.attempt.share_done * len(each.notices) for each in self._running)
            replied = census.counted + census.running + census.waiting
            await self._send(
                GatherProgress(replied, census.counted, arrived / max(1, len(self._only or self.round.outcomes)))
            )

    # Groups

    async def _start_wave(self, waiting: dict[str, Notice], census: Census) -> None:
        roster, most = self._roster, self._method.largest_group
        for name in [name for name in waiting if min(most, roster.largest_group(name)) == 1]:
            self._queued.append((grouping.alone(name), {name: waiting.pop(name)}))
        if not waiting:
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or now()
        size, network = self._method.wire_bytes(next(iter(waiting.values()))), self._network(waiting)
        self._reply_seconds = size / grouping.usual_uplink(network)
        is_retry = any(map(roster.has_had_setback, waiting))
        if not (is_retry or self._timing.is_wave_due(census, now() - self._waiting_since, self._reply_seconds, now())):
            return
        if self._timing.is_last_wave(census) and (
            young := [each for each in self._running if self._may_rejoin(each, waiting)]
        ):
            await self._stop(young)
            waiting |= {name: notice for each in young for name, notice in each.notices.items()}
            network = self._network(waiting)
        job, largest = Job(size, choose_chunk_size(int(size))), {name: roster.largest_group(name) for name in waiting}
        for group in await asyncio.to_thread(grouping.form_groups, network, job, largest):
            self._queued.append((group, {name: waiting[name] for name in group.members}))
        self._waiting_since = None

    def _network(self, notices: Notices) -> Network:
        devices, live = list(filter(None, map(self._fleet.devices.get, notices))), self.round
        return network_of(self._fleet, devices, live.channel, live.number, b"", now())

    def _may_rejoin(self, running: _Running, waiting: Notices) -> bool:
        """Whether starting again with those that wait is likely to save the root a copy, and costs little."""
        if (
            now() - running.attempt.began > YOUNG_SHARE * self._reply_seconds
            or running.attempt.share_done > YOUNG_SHARE
        ):
            return False
        if len(running.notices) + len(waiting) > grouping.MAX_GROUP or any(
            map(self._roster.has_had_setback, running.notices)
        ):
            return False
        first, others = self._devices[next(iter(running.notices))], map(self._devices.__getitem__, waiting)
        return len(running.notices) > 1 or any(
            first.as_peer_of(each).addresses or each.as_peer_of(first).addresses for each in others
        )

    def _start_queued(self) -> None:
        while self._queued and len(self._running) < MAX_RUNNING:
            group, notices = self._queued[0]
            if self._method.reserve(notices):
                self._start(group, notices)
            elif self._running:
                return
            else:
                for name in notices:
                    self._roster.leave_out(name, f"there is no room for its reply {self._method.where}")
            self._queued.popleft()

    def _start(self, group: Group, notices: Notices) -> None:
        links = {name: self._reception.link(name) for name in notices}
        patience = max(answer_seconds(link.round_trip, self._roster.losses(name)) for name, link in links.items())
        patience += len(self._under_way()) / ANSWERS_PER_SECOND if len(links) > 1 else 0
        attempt = Attempt(group, links, patience, self._devices, self._window_bytes)
        self._running.append(_Running(attempt, notices, task := asyncio.create_task(self._carry(attempt, notices))))
        task.add_done_callback(lambda _: self._woken.set())

    def _window_bytes(self) -> float:
        return min(MAX_GROUP_WINDOW, WINDOW_BYTES / max(1, self._reception.attempt_count))

    async def _carry(self, attempt: Attempt, notices: Notices) -> Setback | None:
        try:
            with self._reception.running(attempt):
                await self._method.carry(attempt, notices)
        except Setback as setback:
            self._roster.on_setback(notices.keys(), setback, now())
            self.setback_count += 1
            named = ", ".join([*setback.lost, *filter(None, [setback.at_fault])][:KEPT_NOTES])
            text = f"a group of {len(notices)} failed: {f'{named}: ' * bool(named)}{setback}"
            log.info("Round %d: %s", self.round.number, text)
            self.record.setbacks = [*self.record.setbacks, (self.round.age(now()), text)][:KEPT_NOTES]
            return setback
        return None

    def _drop_slow_members(self, census: Census) -> None:
        """A member that is far slower than was known goes on alone, if the others have a reason not to wait."""
        for each in self._running:
            spent = now() - each.attempt.began
            if len(each.notices) > 1 and spent > SLOW_SECONDS and each.attempt.share_done:
                total = spent / each.attempt.share_done
                is_slow = total - spent > SLOW_FACTOR * self._reply_seconds + SLOW_SECONDS
                if is_slow and self._drops_left and self._timing.can_do_without_one(census, each.attempt.began + total):
                    self._drops_left -= each.attempt.drop_slowest()

    async def _stop(self, groups: list[_Running]) -> None:
        for each in (groups := list(groups)):
            each.task.cancel()
        await asyncio.gather(*(each.task for each in groups), return_exceptions=True)
        for each in groups:
            await self._settle(each, counts=False)

    async def _settle(self, running: _Running, *, counts: bool) -> None:
        self._running.remove(running)
        self.record.wire_bytes += running.attempt.received_bytes
        await self._method.settle(running.attempt, running.notices, counts=counts)
        if counts:
            self._counted |= running.notices
            self.record.groups += 1
