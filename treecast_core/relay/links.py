"""Keeps a host's links: dials them, admits them and closes them. What flows on them is not its concern."""

import asyncio
import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from treecast_core.errors import reason
from treecast_core.protocol.messages import Peer
from treecast_core.relay.events import Knocking, Punched, RelayEvent
from treecast_core.relay.wire.frames import Checkup, Frame, Heartbeat
from treecast_core.relay.wire.link import Link, LinkEvents, Transport
from treecast_core.system.daemon import now
from treecast_core.system.sockets import ip_version

IDLE_LINK_SECONDS = 120  # A NAT remembers a quiet connection for longer than this, so links need no keep-alives.
LINKS_PER_PEER = 4
ROUND_TRIP_SAMPLES = 8  # `usual_round_trip` is a moving average over about this many new links.
MIN_REDIAL_SECONDS = 1.0
MAX_REDIAL_SECONDS = 20.0
KNOCK_SECONDS = 0.05  # A punch that has not connected by then asks the root to have the peer dial us.
CROSSING_SECONDS = 1.0  # If the peer's dial already holds this pair of ports, its handshake gets this long.
KEEP_DIALLING_SECONDS = 12.0  # A link to an address that has gone takes most of this to end.


class LinkUser(LinkEvents, Protocol):
    def on_dial_failed(self, peer: str, why: str) -> None: ...


@dataclass
class _Backoff:
    is_dialling: bool = False
    is_answering: bool = False
    next_at: float = 0
    pause: float = MIN_REDIAL_SECONDS


class LinkPool:
    def __init__(
        self,
        transport: Transport,
        is_revoked: Callable[[bytes], bool],
        user: LinkUser,
        emit: Callable[[RelayEvent], None],
    ) -> None:
        self._emit = emit
        self._transport, self._is_revoked, self._user = transport, is_revoked, user
        self._links: dict[str, list[Link]] = {}
        self._incompatible: dict[str, list[Link]] = {}
        self.usual_round_trip = 0.0
        self._backoffs: dict[str, _Backoff] = {}
        self._to_dial: asyncio.Queue[tuple[Peer, _Backoff]] = asyncio.Queue()
        self._ensured: dict[Peer, float] = {}  # Until when each is dialled again if it has no link.

    def __contains__(self, peer: object) -> bool:
        return peer in self._links

    def __len__(self) -> int:
        return len(self._links)

    def get(self, peer: str) -> Link | None:
        links = self._links.get(peer)
        return links[-1] if links else None

    def all_to(self, peer: str) -> list[Link]:
        return list(self._links.get(peer, ()))

    def all(self) -> list[Link]:
        return [link for table in (self._links, self._incompatible) for links in table.values() for link in links]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._transport.serve(self))
                while True:
                    tasks.create_task(self._dial_for_user(*await self._to_dial.get()))
        finally:
            for link in self.all():
                link.close()

    async def connect(self, peer: Peer, ip_version: int = 0) -> Link:
        """Opens a new link, or raises OSError."""
        return await self._transport.dial(self, peer, ip_version)

    def dial(self, peer: Peer) -> None:
        """Opens a link in the background, unless that was tried a moment ago."""
        backoff = self._backoffs.setdefault(peer.id, _Backoff())
        if peer.addresses and not backoff.is_dialling and now() >= backoff.next_at:
            backoff.is_dialling = True
            self._to_dial.put_nowait((peer, backoff))

    def answer(self, peer: Peer) -> None:
        """The peer is dialling us through our router. If we are dialling it already, that is enough."""
        if not (backoff := self._backoffs.setdefault(peer.id, _Backoff())).is_dialling:
            backoff.is_dialling = backoff.is_answering = True
            self._to_dial.put_nowait((peer, backoff))

    def forget_failures(self, peer: str) -> None:
        """It is known to be back, so the next dial need not wait."""
        if backoff := self._backoffs.get(peer):
            backoff.next_at, backoff.pause = 0, MIN_REDIAL_SECONDS

    async def _dial_for_user(self, peer: Peer, backoff: _Backoff) -> None:
        try:
            await (self._punch(peer, knock=not backoff.is_answering) if peer.punch else self.connect(peer))
            backoff.pause = MIN_REDIAL_SECONDS
        except OSError as error:
            backoff.pause = min(MAX_REDIAL_SECONDS, 1.5 * backoff.pause)
            if not backoff.is_answering:
                self._user.on_dial_failed(peer.id, reason(error))
        finally:
            backoff.is_dialling = backoff.is_answering = False
            backoff.next_at = now() + backoff.pause

    async def _punch(self, peer: Peer, *, knock: bool) -> Link:
        """Both ends of a planned edge dial unasked, so a knock waits a moment. The peer's dial may also be the one that
        makes the link."""
        timer = asyncio.get_running_loop().call_later(KNOCK_SECONDS, self._emit, Knocking(peer.id)) if knock else None
        try:
            link = await self.connect(peer)
        except OSError as error:
            await asyncio.sleep(CROSSING_SECONDS if error.errno == errno.EADDRNOTAVAIL else 0)
            if not (other := self.get(peer.id)):
                self._emit(Punched(peer.id, 0))
                raise
            link = other
        finally:
            if timer:
                timer.cancel()
        if link.remote in peer.addresses:
            self._emit(Punched(peer.id, ip_version(link.remote[0])))
        return link

    def ensure(self, peers: Iterable[Peer]) -> None:
        """Makes sure that those of these peers that can be dialled have a working link to us."""
        for peer in peers:
            if not peer.addresses:
                continue
            self._ensured[peer] = max(now(), self._backoffs.get(peer.id, _Backoff()).next_at) + KEEP_DIALLING_SECONDS
            if link := self.get(peer.id):
                link.send(Heartbeat())  # If the peer has rebooted, this resets the link and we dial again.
            else:
                self.dial(peer)

    def close_revoked(self) -> None:
        for link in self.all():
            if self._is_revoked(link.certificate):
                link.close()

    def tick(self) -> bool:
        """Returns whether a peer may still have to be dialled."""
        self._ensured = {peer: until for peer, until in self._ensured.items() if now() < until}
        for peer in self._ensured:
            if peer.id not in self:
                self.dial(peer)
        self._backoffs = {
            peer: backoff
            for peer, backoff in self._backoffs.items()
            if backoff.is_dialling or now() < backoff.next_at + MAX_REDIAL_SECONDS
        }
        for link in self.all():
            if now() - _last_used(link) > IDLE_LINK_SECONDS:
                link.close()
        return bool(self._ensured)

    # What the transport tells us

    def _table_for(self, link: Link) -> dict[str, list[Link]]:
        return self._links if link.is_compatible else self._incompatible

    def on_open(self, link: Link) -> None:
        links = self._table_for(link).setdefault(link.peer, [])
        links.append(link)
        if self._is_revoked(link.certificate):
            link.close()
            return
        if len(links) > LINKS_PER_PEER:
            min(links[:-1], key=_last_used).close()
        if not link.is_compatible:
            return
        self.usual_round_trip += (link.round_trip - self.usual_round_trip) / min(len(self._links), ROUND_TRIP_SAMPLES)
        for older in links:
            if older.remote[0] != link.remote[0] and not older.blocked:
                older.send(Heartbeat())  # If the peer has left that address, this goes unanswered and ends the link.
        self._user.on_open(link)

    def on_frame(self, link: Link, frame: Frame) -> None:
        if link.is_compatible or isinstance(frame, Checkup):
            self._user.on_frame(link, frame)
        else:
            link.close()

    def on_drained(self, link: Link) -> None:
        self._user.on_drained(link)

    def on_close(self, link: Link, offence: str) -> None:
        table = self._table_for(link)
        table[link.peer].remove(link)
        if not table[link.peer]:
            del table[link.peer]
        self._user.on_close(link, offence)


def _last_used(link: Link) -> float:
    return max(link.last_heard, link.last_sent)
