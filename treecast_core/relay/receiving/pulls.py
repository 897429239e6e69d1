"""Which late chunks to pull, and from whom. Pure: events and the time go in, and requests come out.

A chunk is expected from one source at a time: from its parent, until that sheds it, and then from whoever was asked. To
take a chunk from a source we claim it and wait for the answer, so that it does not come twice.
"""

import random
from dataclasses import dataclass
from typing import Protocol

from treecast_core.protocol.messages import RoundConfig
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content import chunks
from treecast_core.relay.receiving.source import Source
from treecast_core.relay.tempo import History, Tempo

OVERTAKEN_BEATS = 3  # The root sends in order. So a chunk is late this long after a later one was pushed,
LATE_BEATS = 4  # or this long after another source offered it.
QUICK_BEATS = 2
MOST_BEHIND = 3  # One that is behind a source keeps up to this many times the queue there, so that it catches up.
DEAF_BEATS = 6  # A source that has not answered a claim by then is not waited for.
LAST_CHUNKS = 8  # Near the end uplinks idle, and a chunk that comes twice costs less than waiting for it.
HUNGRY_BEATS = 8  # We ask for news until our parents have kept up for this long.
STARVED_CHUNKS = 8
REFILL_SHARE = 1 / 3


class Progress(Protocol):
    config: RoundConfig

    @property
    def missing(self) -> int: ...


@dataclass
class Pull:
    """What to tell one source. See `frames.Request`."""

    need: int = 0
    pulled: int = 0
    claimed: int = 0
    passed_on: int = 0


class Pulls:
    def __init__(self, progress: Progress, max_chunks: int, tempo: Tempo, now: float, rng: random.Random) -> None:
        """About `max_chunks` are asked for at a time, over all sources."""
        self.is_hungry = False  # Our parents do not keep up, so we want news.
        self.is_starved = False  # They are so far behind that more links would pay.
        self._hungry_until = 0.0
        self.unplanned = 0  # First copies that the root gave us in place of their planned child.
        self._progress, self._max_chunks, self._tempo, self._began, self._rng = progress, max_chunks, tempo, now, rng
        self._sources: dict[str, Source] = {}
        self._arrived = 0  # Not yet verified.
        self._first_copies = 0  # The root has yet to hear that we passed these on.
        self._rarities = (-1, -1, -1)  # What at most one source offers, at most two, and any number.
        self._frontier = 0  # The latest chunk that has been pushed.
        self._frontiers = History()
        self._decided: dict[str, Pull] = {}

    def take(self) -> dict[str, Pull]:
        """What has been decided since the last call, by source."""
        decided, self._decided = self._decided, {}
        for name, pull in decided.items():
            pull.need = self._progress.missing.bit_count() if self.is_hungry else 0
            self._sources[name].knows_need = self.is_hungry
        return decided

    def _tell(self, name: str) -> Pull:
        return self._decided.setdefault(name, Pull())

    @property
    def _lacking(self) -> int:
        return self._progress.missing & ~self._arrived

    # Events

    def subscribe(self, name: str, wanted: int, round_trip: float, *, again: bool) -> int:
        """Returns those of the wanted chunks that it should push: the ones that are not on their way already."""
        source = self._sources.setdefault(name, Source(round_trip, quick_seconds=QUICK_BEATS * self._tempo.beat))
        if again:
            source.forget_pulls()
        for other in self._sources.values():
            wanted &= ~other.to_send
        source.to_push, source.claimed, source.overdue = wanted, 0, 0
        if source.knows_need != self.is_hungry:
            self._tell(name)
        return wanted

    def forget_pulls(self) -> None:
        for source in self._sources.values():
            source.forget_pulls()

    def remove(self, name: str) -> None:
        del self._sources[name]
        self._decided.pop(name, None)

    def on_news(self, name: str, offered: int, shed: int, now: float) -> None:
        self._sources[name].on_news(offered, shed, now)

    def on_chunk(self, name: str, index: int, now: float) -> bool:
        """Returns whether it was pulled."""
        bit = 1 << index
        self._arrived |= bit
        if not (source := self._sources.get(name)):
            return False
        was_planned, was_pulled = source.to_push & bit, source.on_chunk(index, now)
        if was_planned:
            self._frontier = max(self._frontier, index)
        if name == ROOT and not was_pulled:
            self._first_copies |= bit
            self.unplanned |= bit & ~was_planned
        return was_pulled

    def on_checked(self, index: int) -> None:
        self._arrived &= ~(1 << index)

    def tick(self, sent_on: int, lag_chunks: int, now: float, *, is_held_up: bool) -> None:
        """`sent_on` is what we have sent to anyone. By `lag_chunks` our deepest stripe trails even if all is well."""
        self._review_sources(now)
        self._frontiers.note(self._frontier, now)
        overtaken = chunks.everything(self._frontiers.at(now - OVERTAKEN_BEATS * self._tempo.beat)) >> lag_chunks
        self.pull_from_all(now)
        self._claim_late(overtaken, now)
        self._judge_hunger(overtaken, now, is_held_up=is_held_up)
        self._report_first_copies(sent_on)

    def _review_sources(self, now: float) -> None:
        missing, count, beat = self._progress.missing, self._progress.config.chunks, self._tempo.beat
        held, is_ending = count - missing.bit_count() + 1, missing.bit_count() <= LAST_CHUNKS
        once = twice = thrice = 0
        for source in self._sources.values():
            thrice |= twice & source.offered
            twice |= once & source.offered
            once |= source.offered
            source.offers.note(source.offered, now)
            source.quick_seconds = QUICK_BEATS * beat * min(MOST_BEHIND, max(1, source.offered.bit_count() / held) ** 2)
            if source.claimed and now - source.claimed_at > DEAF_BEATS * beat + source.round_trip:
                source.overdue = -1
            else:
                source.overdue = source.asked_before(now - QUICK_BEATS * beat) if is_ending else 0
        self._rarities = ~twice, ~thrice, -1
        self._tempo.note_chunks(self, max(self._frontier, count - (missing & ~once).bit_count()), now - self._began)

    def _judge_hunger(self, overtaken: int, now: float, *, is_held_up: bool) -> None:
        on_time = 0
        for source in self._sources.values():
            on_time |= source.to_push & ~overtaken
        backlog = (self._lacking & ~on_time).bit_count()
        if backlog or is_held_up:
            self._hungry_until = now + HUNGRY_BEATS * self._tempo.beat
        self.is_hungry, self.is_starved = now < self._hungry_until, backlog > STARVED_CHUNKS
        for name, source in self._sources.items():
            if source.knows_need != self.is_hungry:
                self._tell(name)

    def _report_first_copies(self, sent_on: int) -> None:
        """While the root is seeding, it hears from us at every tick, and so can tell a slow relay from a lost one."""
        if not (self._first_copies and (root := self._sources.get(ROOT))):
            return
        for source in self._sources.values():
            sent_on |= source.offered if source is not root else 0
        if (passed_on := self._first_copies & sent_on) or not root.offered:
            self._tell(ROOT).passed_on |= passed_on
            self._first_copies ^= passed_on

    # Pulling

    def pull_from_all(self, now: float) -> None:
        """The quickest sources choose first."""
        self._pull(sorted(self._sources, key=lambda name: -self._sources[name].window), now)

    def pull_from(self, name: str, now: float) -> None:
        """Fewer requests cost less, so this waits until a good part of its window is free."""
        if (source := self._sources.get(name)) and source.room >= REFILL_SHARE * source.window:
            self._pull([name], now)

    def _pull(self, names: list[str], now: float) -> None:
        lacking = free = self._lacking
        overdue, allowed = 0, self._max_chunks
        for source in self._sources.values():
            expected = source.expected
            free &= ~expected
            overdue |= expected & source.overdue & lacking
            allowed -= len(source.asked)
        for name in names if free | overdue else ():
            source = self._sources[name]
            if not source.offered & (free | overdue):
                continue
            room = min(source.room, allowed if source.asked else max(1, allowed))
            picks = self._rarest(source.offered & free, room)
            if not source.overdue and (taken := self._rarest(source.offered & overdue, room - picks.bit_count())):
                self._take_away(taken)
                picks |= taken
            if picks:
                free, overdue, allowed = free & ~picks, overdue & ~picks, allowed - picks.bit_count()
                source.pull(picks, now)
                self._tell(name).pulled |= picks

    def _take_away(self, overdue: int) -> None:
        for name, source in self._sources.items():
            if taken := source.expected & overdue:
                source.release(taken)
                self._tell(name).claimed |= taken

    def _claim_late(self, overtaken: int, now: float) -> None:
        """An offer counts only while its source has room. So one that never answers takes little from the others."""
        lacking, long_ago = self._lacking, now - LATE_BEATS * self._tempo.beat
        late = awaited = 0
        for source in self._sources.values():
            late |= source.to_push & ~lacking  # What has come another way must not be pushed too.
            awaited |= (source.to_push | source.asked_before(long_ago)) & ~source.claimed & lacking
        for source in self._sources.values():
            offered = source.offers.at(long_ago) | source.offered & overtaken
            if candidates := offered & awaited & ~late & ~source.expected:
                late |= self._rarest(candidates, 2 * source.room)
        for name, source in self._sources.items() if late else ():
            if claimed := source.expected & late & ~source.claimed:
                source.claim(claimed, now)
                self._tell(name).claimed |= claimed

    def _rarest(self, candidates: int, count: int) -> int:
        """Ties are broken at random, so that neighbours fetch different chunks and can trade them."""
        picks = 0
        for rarity in self._rarities:
            while count > 0 and (left := candidates & rarity & ~picks):
                start = self._rng.randrange(left.bit_length())
                picks |= 1 << (start + next(chunks.members(left >> start)))
                count -= 1
        return picks
