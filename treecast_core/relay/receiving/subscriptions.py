"""Which parent pushes each stripe, and which neighbours have a stream. Pure: events go in, and actions come out."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from treecast_core.protocol.messages import Kind, Peer, Place
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content import chunks
from treecast_core.relay.events import Fault
from treecast_core.relay.receiving.patience import PathEstimate, Timers, Verdict
from treecast_core.relay.receiving.pulls import Progress

PARENT_DIAL_SECONDS = 1.0  # How long a parent gets to dial us before we dial it.
RETRY_PARENT_SECONDS = 2.0
UNKNOWN_ROUND_TRIP = 0.25


@dataclass(frozen=True)
class Ask:
    """Ask this peer to push what we lack of these chunks, on a new stream if we have none with it."""

    peer: str
    chunks: int
    again: bool  # Even those that it has already sent.


@dataclass(frozen=True)
class Leave:
    peer: str
    close_link: bool = False


@dataclass(frozen=True)
class Dial:
    peer: Peer


Action = Ask | Leave | Dial | Fault


@dataclass
class _Parent:
    peer: Peer
    timers: Timers
    dial_at: float
    chunks: int = 0  # All chunks of the stripes that we take from it.
    depth: int = 0
    is_subscribed: bool = False
    has_answered: bool = False
    round_trip: float = UNKNOWN_ROUND_TRIP


class Subscriptions:
    """Each stripe is taken from its planned parent, and then from its fallbacks in turn."""

    def __init__(self, progress: Progress, linked: Container[str], place: Place) -> None:
        self.liars: set[str] = set()
        self._progress, self._linked, self._place = progress, linked, place
        self._parents: dict[str, _Parent] = {}
        self._neighbours: dict[str, None] = {}  # Those that have a stream, and push nothing.
        self._fallbacks = [0] * len(place.routes)  # For each stripe, how many parents we have given up on.
        self._retry_at: dict[str, float] = {}
        self._rate = self._best_rate = 0

    def follow(self, place: Place, now: float) -> list[Action]:
        """A new place overrides the fallbacks that we chose ourselves."""
        left = []
        if not place.neighbours or place.inside != self._place.inside:
            left, self._neighbours = [Leave(name) for name in self._neighbours], {}
        self._place = place
        self._fallbacks = [0] * len(place.routes)
        return [*left, *self.subscribe(now)]

    def subscribe(self, now: float, *, again: bool = False) -> list[Action]:
        """Asks each stripe's present parent for it."""
        routes, former = self._place.routes, self._parents
        self._parents = {}
        for stripe, route in enumerate(routes):
            peer = self._choose(stripe)
            if not (parent := self._parents.get(peer.id)):
                will_dial_us = self._place.reachable and peer.id == route.parents[0].id
                dial_at = now + PARENT_DIAL_SECONDS if will_dial_us else now
                parent = former.pop(peer.id, None) or _Parent(peer, Timers(now, now), dial_at)
                if again or not self._owes_us(parent):
                    parent.timers.reset(now)
                parent.peer, parent.chunks, parent.depth = peer, 0, 0
                self._parents[peer.id] = parent
            parent.chunks |= chunks.stripe(stripe, len(routes), self._progress.config.chunks)
            parent.depth = max(parent.depth, route.depth)
        self._neighbours = {name: None for name in self._neighbours if name not in self._parents}
        actions: list[Action] = [Leave(name) for name in former]
        actions += [Ask(name, 0, again) for name in self._neighbours]
        for name, parent in self._parents.items():
            actions += [Ask(name, parent.chunks, again)] if parent.is_subscribed else self._connect(parent, now)
        return actions

    def _choose(self, stripe: int) -> Peer:
        honest = [peer for peer in self._place.routes[stripe].parents if peer.id not in self.liars]
        return honest[self._fallbacks[stripe] % len(honest)] if honest else Peer(ROOT)

    def _owes_us(self, parent: _Parent) -> bool:
        return bool(parent.chunks & self._progress.missing)

    def _connect(self, parent: _Parent, now: float) -> list[Action]:
        name = parent.peer.id
        if not self._owes_us(parent) or now < self._retry_at.get(name, 0):
            return []
        if name in self._linked:
            parent.is_subscribed = True
            return [Ask(name, parent.chunks, again=True)]
        return [Dial(parent.peer)] if now >= parent.dial_at else []

    def greet(self, names: Iterable[str], most: int, now: float) -> list[Action]:
        """Opens streams to those of these peers that are linked, until `most` neighbours have one."""
        actions: list[Action] = []
        for name in names:
            if name in self._neighbours or name in self._parents or len(self._neighbours) >= most:
                continue
            if name in self._linked and name not in self.liars and now >= self._retry_at.get(name, 0):
                self._neighbours[name] = None
                actions.append(Ask(name, 0, again=True))
        return actions

    def widen(self) -> list[Action]:
        """Dials the neighbours. Handshakes are dear, so this waits until the trees have fallen behind."""
        return [
            Dial(peer) for peer in self._place.neighbours if peer.id not in self._linked and peer.id not in self.liars
        ]

    def give_up(
        self, name: str, now: float, kind: Kind | None = None, detail: str = "", chunk: int | None = None
    ) -> list[Action]:
        """Moves each of this parent's stripes to its next fallback. With a `kind`, the parent is blamed."""
        actions: list[Action] = [Fault(self._progress.config.round, kind, detail, name, chunk)] if kind else []
        self._retry_at[name] = now + RETRY_PARENT_SECONDS
        if kind in (Kind.BAD_CHUNK, Kind.BAD_FRAME) and name != ROOT:
            self.liars.add(name)
        else:
            for stripe in range(len(self._fallbacks)):
                self._fallbacks[stripe] += self._choose(stripe).id == name
        if self._parents.pop(name, None):
            # A silent link may be dead without our kernel knowing it.
            actions += [Leave(name, close_link=kind is Kind.PARENT_LOST), *self.subscribe(now)]
        elif name in self._neighbours:
            del self._neighbours[name]
            actions.append(Leave(name))
        return actions

    # Events

    def on_linked(self, name: str, now: float) -> list[Action]:
        """An older link that has never answered may be left over from before the parent rebooted."""
        parent = self._parents.get(name)
        if not parent or parent.has_answered:
            return []
        parent.is_subscribed = False
        parent.timers.last_heard = now
        return [Leave(name), *self._connect(parent, now)]

    def on_link_closed(self, name: str, offence: str, now: float) -> list[Action]:
        if offence:
            return self.give_up(name, now, Kind.BAD_FRAME, offence)
        if not (parent := self._parents.get(name)):
            self._neighbours.pop(name, None)
            return [Leave(name)]
        if parent.has_answered and self._owes_us(parent):
            return self.give_up(name, now, Kind.PARENT_LOST, "it closed the link")
        parent.is_subscribed = parent.has_answered = False
        parent.dial_at = now
        return [Leave(name)]

    def on_dial_failed(self, name: str, why: str, now: float) -> list[Action]:
        parent = self._parents.get(name)
        if parent and not parent.is_subscribed and self._owes_us(parent):
            return self.give_up(name, now, Kind.PARENT_UNREACHABLE, why)
        return []

    def on_answer(self, name: str) -> None:
        if parent := self._parents.get(name):
            parent.has_answered = True

    def on_progress(self, size: float, rate: int, now: float) -> None:
        """While chunks come from anywhere, no parent has stalled us. `rate` is the download's so far.

        A plan counts on whole links, so `size` is what would have come if no other download shared them.
        """
        self._rate, self._best_rate = rate, max(self._best_rate, rate)
        for parent in self._parents.values():
            parent.timers.progress(size, self._place.rate or self._best_rate, now)

    def on_heard(self, name: str, last_heard: float, round_trip: float) -> None:
        if parent := self._parents.get(name):
            parent.timers.last_heard = max(parent.timers.last_heard, last_heard)
            parent.round_trip = round_trip

    def forgive_delay(self, now: float) -> None:
        """The wait so far was our own doing."""
        for parent in self._parents.values():
            parent.timers.reset(now)

    def tick(self, now: float) -> list[Action]:
        actions: list[Action] = []
        for name, parent in self._awaited().items():
            if self._parents.get(name) is not parent:  # Giving up on another one has replaced it.
                continue
            verdict = parent.timers.judge(self._path(parent), now)
            if verdict is Verdict.SILENT:
                kind = Kind.PARENT_LOST if parent.is_subscribed else Kind.PARENT_UNREACHABLE
                actions += self.give_up(name, now, kind, "it is silent")
            elif verdict is Verdict.STALLED:
                actions += self.give_up(name, now, Kind.PARENT_STALLED, "it is alive but sends too little")
            elif not parent.is_subscribed:
                actions += self._connect(parent, now)
        return actions

    def silent_parents(self, now: float) -> list[str]:
        """Those that the coordinator should hear of, although it is too soon to leave them."""
        silent = []
        for name, parent in self._awaited().items():
            patience = self._path(parent).overdue + (0 if parent.is_subscribed else PARENT_DIAL_SECONDS)
            if now - parent.timers.last_heard > patience:
                silent.append(name)
        return silent

    def is_held_up(self, now: float) -> bool:
        """Whether a parent is silent, or alive while next to nothing arrives."""
        waits = ((now - parent.timers.paid_until, self._path(parent)) for parent in self._awaited().values())
        return any(waited > path.hold_up for waited, path in waits) or bool(self.silent_parents(now))

    def _awaited(self) -> dict[str, _Parent]:
        return {name: parent for name, parent in self._parents.items() if self._owes_us(parent)}

    def _path(self, parent: _Parent) -> PathEstimate:
        rate, chunk_size = self._rate / len(self._parents) or self._place.rate, self._progress.config.chunk_size
        return PathEstimate(
            rate, parent.round_trip, parent.depth, chunk_size, parent.peer.id == ROOT, bool(self._place.neighbours)
        )
