"""Which parent a child asks for each stripe: the planned one, then its fallbacks in turn. Pure."""

from collections.abc import Sequence

from treecast_core.protocol.messages import Peer, Route
from treecast_core.protocol.names import ROOT

REST_SECONDS = 2.0


class Parents:
    def __init__(self) -> None:
        self.liars: set[str] = set()
        self._routes: Sequence[Route] = ()
        self._choices: list[int] = []
        self._resting: dict[str, float] = {}

    def follow(self, routes: Sequence[Route]) -> None:
        """A new place overrides the fallbacks that we chose ourselves."""
        self._routes, self._choices = routes, [0] * len(routes)

    def of(self, stripe: int) -> Peer:
        honest = [peer for peer in self._routes[stripe].parents if peer.id not in self.liars]
        return honest[self._choices[stripe] % len(honest)] if honest else Peer(ROOT)

    def give_up(self, peer: str, now: float, *, lied: bool) -> None:
        self._resting[peer] = now + REST_SECONDS
        if lied and peer != ROOT:
            self.liars.add(peer)
        else:
            self._choices = [choice + (self.of(stripe).id == peer) for stripe, choice in enumerate(self._choices)]

    def is_resting(self, peer: str, now: float) -> bool:
        return now < self._resting.get(peer, 0)
