"""To whom the root gives each chunk's first copy. Pure: time is an argument.

Until one copy is out, every other uplink waits for the root's. So a first copy goes to its planned child only while
that child passes them on promptly, and otherwise to any neighbour that does. Nothing is offered for pulling until
there is no first copy to place.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treecast_core.protocol.messages import Place
from treecast_core.relay.content import chunks
from treecast_core.relay.tempo import History, Tempo

PROMPT_BEATS = 4
SILENT_BEATS = 3
REPLAN_SECONDS = 1  # The stripe of a silent child waits this long for a new one, since a tree spreads it best.
TOLERATED = 2  # Even a good relay sheds a chunk now and then.
LEAD_BEATS = 1  # TCP favours near children, so a stripe that is this far ahead waits for the others.
LAG_BEATS = 4  # If one still falls this far behind, its child is too slow to wait for.


@dataclass(eq=False)
class Taker:
    """A device that the root may give first copies."""

    round_trip: float
    may_relay: bool = True
    relays: int = 0  # The chunks that the plan has it pass on.
    sole: dict[int, float] = field(default_factory=dict)  # When it got each first copy that it has yet to pass on.
    is_prompt: bool = True
    lags_until: float = -math.inf  # Until then, others may take what is planned for it.
    heard_at: float = math.inf  # Once it has spoken, it does so at every tick while it has such copies.
    fell_silent_at: float = -math.inf

    def follow(self, place: Place, count: int) -> None:
        self.may_relay, stripes = not place.metered, len(place.routes)
        self.relays = sum(chunks.stripe(at, stripes, count) for at, route in enumerate(place.routes) if route.children)


class Seeding:
    def __init__(self, count: int, tempo: Tempo, now: float, on_released: Callable[[], None]) -> None:
        """`on_released` is called when chunks that were held back may go."""
        self.offered = 0
        self._redirected = 0  # These went to someone else than their planned child, which must pull them.
        self._everything = self._unsent = chunks.everything(count)
        self._tempo, self._began, self._on_released = tempo, now, on_released
        self._orphans = 0  # Any prompt taker may have these.
        self._taken_back = 0
        self._lagging = 0  # No first copy may pass the frontier until these have gone.
        self._has_takers = False
        self._sent = 0
        self._awaited_at = now
        self._frontier = 0  # No later chunk than this has been sent.
        self._lead_frontier, self._lag_frontier = History(), History()

    def choices(self, taker: Taker, planned: int) -> int:
        """What it may be sent now, given the chunks that the plan has us push to it."""
        if self._has_takers and not taker.is_prompt:
            return 0
        orphans = self._orphans if taker.may_relay and taker.is_prompt else 0
        first_copies = self._unsent & (planned | orphans)
        if self._lagging:
            first_copies &= chunks.everything(self._frontier)
        return first_copies | planned & ~self._unsent & ~self._redirected

    def withheld(self, taker: Taker) -> int:
        """What it must pull, even if the plan has us push it."""
        return self._redirected if taker.is_prompt else self._redirected | self.offered

    def on_sent(self, taker: Taker, index: int, now: float, *, as_planned: bool, was_pulled: bool = False) -> None:
        bit = 1 << index
        self._sent += 1
        if not self._unsent & bit:
            return
        self._unsent ^= bit
        self._frontier = max(self._frontier, index)
        if not as_planned:
            self._redirected |= bit
        must_pass_on = taker.relays & bit if as_planned else not was_pulled
        if must_pass_on:
            taker.sole[index] = now
        if self._lagging & bit:
            self._lagging ^= bit
            if not self._lagging:
                self._on_released()

    def on_passed_on(self, taker: Taker, passed_on: int, now: float) -> None:
        taker.heard_at = now
        for index in [index for index in taker.sole if passed_on >> index & 1]:
            del taker.sole[index]
        self._unsent &= ~(passed_on & self._taken_back)
        self._lagging &= self._unsent

    def tick(self, planned: Mapping[Taker, int], now: float) -> None:
        """`planned` has every taker, with the chunks that the plan has yet to push to it."""
        self._tempo.note_chunks(self, self._sent, now - self._began)
        beat = self._tempo.beat
        for history in (self._lead_frontier, self._lag_frontier):
            history.note(self._frontier, now)
        behind = chunks.everything(self._lead_frontier.at(now - LEAD_BEATS * beat))
        far_behind = chunks.everything(self._lag_frontier.at(now - LAG_BEATS * beat))
        awaited, in_good_hands, reserved = self._taken_back, 0, 0
        for taker, owed in planned.items():
            self._judge(taker, now - PROMPT_BEATS * beat - taker.round_trip, PROMPT_BEATS * beat)
            if owed & far_behind & self._unsent & ~self._taken_back:
                taker.lags_until = now + PROMPT_BEATS * beat
            awaited |= owed
            if taker.is_prompt and now >= taker.lags_until:
                in_good_hands |= owed
            elif now - taker.fell_silent_at < REPLAN_SECONDS:
                reserved |= owed
        awaited &= self._unsent
        self._has_takers = any(taker.is_prompt and taker.may_relay for taker in planned)
        self._orphans = awaited & ~(in_good_hands | reserved)
        self._lagging = awaited & (in_good_hands | self._orphans) & behind & ~far_behind if self._has_takers else 0
        if awaited:
            self._awaited_at = now
        if now - self._awaited_at > PROMPT_BEATS * beat:  # No planned child is about to ask for the rest.
            self.offered = self._everything
        elif not (awaited and self._has_takers):
            self.offered |= self._everything & ~self._unsent

    def take_stalled(self, taker: Taker, now: float, link_heard_at: float = -math.inf) -> bool:
        """Whether a relay has fallen silent with first copies, in its other rounds too. It says so once."""
        patience = SILENT_BEATS * self._tempo.beat + taker.round_trip
        if self.offered or now - max(taker.heard_at, link_heard_at, next(iter(taker.sole.values()), now)) < patience:
            return False
        taker.heard_at, taker.fell_silent_at = math.inf, now
        return True

    def _judge(self, taker: Taker, due: float, grace: float) -> None:
        """A copy that is long overdue counts as never sent."""
        taker.is_prompt = sum(at < due for at in taker.sole.values()) <= TOLERATED
        overdue = chunks.set_of(index for index, at in taker.sole.items() if at < due - grace)
        again = overdue & ~self._taken_back & ~self.offered
        self._taken_back |= again
        self._unsent |= again
