"""Takes in the addends of one attempt from a host's children, in step and within a window."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from treecast_core.errors import Untrusted
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.credit import ReceiveWindow
from treecast_core.relay.wire.link import Link

LEAST_WINDOW = 2  # Chunks.
SPARE_BYTES = 32  # An addend may be this much longer than its chunk.


@dataclass
class _Edge:
    window: ReceiveWindow = field(default_factory=lambda: ReceiveWindow(LEAST_WINDOW))
    waiting: deque[bytes] = field(default_factory=deque)


class Inlet:
    """Chunks are dealt round-robin into stripes, and a child sends those of each stripe in order."""

    def __init__(self, attempt: int, children: Sequence[Sequence[str]], chunk_size: int) -> None:
        """`children` are by stripe."""
        self.received_bytes = 0
        self._attempt, self._chunk_size = attempt, chunk_size
        self._edges = [{child: _Edge() for child in names} for names in children]
        self._links: dict[str, Link | None] = {child: None for names in children for child in names}

    def uses(self, link: Link) -> bool:
        return self._links.get(link.peer) is link

    def attach(self, link: Link) -> None:
        """A child keeps its first link, since what was lost with that cannot be sent again."""
        if link.peer in self._links and not self._links[link.peer]:
            self._links[link.peer] = link
            link.reader.allow(frames.MAX_DATA_FRAME)

    def grant(self, window_bytes: float) -> None:
        """Lets the children send so much that no more than that waits here."""
        each = max(LEAST_WINDOW, int(window_bytes / self._chunk_size / max(1, sum(map(len, self._edges)))))
        for stripe, edges in enumerate(self._edges):
            for child, edge in edges.items():
                edge.window.size = each
                if (link := self._links[child]) and edge.window.grant():
                    link.send(frames.Fetch(self._attempt, stripe, edge.window.granted))

    def on_addend(self, link: Link, addend: frames.Addend) -> None:
        edge = self._edges[addend.stripe].get(link.peer) if addend.stripe < len(self._edges) else None
        if (
            not (edge and self.uses(link) and edge.window.receive(1))
            or len(addend.data) > self._chunk_size + SPARE_BYTES
        ):
            raise Untrusted("it sent an addend that was not asked for")
        edge.waiting.append(addend.data)
        self.received_bytes += len(addend.data)

    def lagging(self, stripe: int) -> str:
        """A child whose next addend has yet to come, or nothing."""
        return next((child for child, edge in self._edges[stripe].items() if not edge.waiting), "")

    def take(self, stripe: int) -> list[bytes]:
        """The next addend of each child. None may be lagging."""
        edges = self._edges[stripe].values()
        for edge in edges:
            edge.window.consume(1)
        return [edge.waiting.popleft() for edge in edges]
