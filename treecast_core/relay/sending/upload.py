"""Decides which child gets what, and offers each newly verified chunk to those that wait for it."""

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding, Place
from treecast_core.relay.content.share import Piece, Share
from treecast_core.relay.host import Absent, Host
from treecast_core.relay.sending.cache import PieceCache
from treecast_core.relay.sending.loader import Loader
from treecast_core.relay.sending.outlet import Outlet
from treecast_core.relay.sending.turns import Turns
from treecast_core.relay.wire.frames import HEARTBEAT_SECONDS, Decline, Heartbeat, Subscribe
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now


class Upload:
    def __init__(self, host: Host, cache_bytes: int, limit: int) -> None:
        self._host = host
        self._outlets: dict[Link, Outlet] = {}
        self._cache = PieceCache(cache_bytes)
        self._loader = Loader(host, self._cache, self._outlets, self.review)
        self._turns = Turns(self._loader.next_piece, limit)

    async def run(self) -> None:
        await self._loader.run(self._turns.wake)

    @property
    def sent_bytes(self) -> int:
        return self._turns.sent_bytes

    @property
    def receivers(self) -> int:
        return len(self._outlets)

    def subscribe(self, link: Link, request: Subscribe) -> None:
        outlet = self._outlets.setdefault(link, Outlet(link))
        outlet.request = request
        if request.again:
            outlet.start_afresh()
        self._admit(outlet)

    def serves(self, link: Link) -> bool:
        return link in self._outlets

    def drop(self, link: Link) -> None:
        if outlet := self._outlets.pop(link, None):
            outlet.request = outlet.share = outlet.padding_left = None

    def review(self) -> None:
        """Decides every subscription again, after a change of round, key or revocations."""
        for outlet in list(self._outlets.values()):
            self._admit(outlet)
        self._cache.keep_only({each.share.config.round for each in self._outlets.values() if each.share and each.owed})

    def _admit(self, outlet: Outlet) -> None:
        if not (request := outlet.request):
            return
        before, outlet.share = outlet.share, None
        try:
            place = self._host.trust.check_ticket(request.ticket, outlet.link.certificate)
        except Untrusted:
            return  # It gets nothing. It may be honest, though, and ahead of us in a key rotation.
        share = self._host.share_for(place.round)
        if share is Absent.NOT_YET:
            return
        if not isinstance(share, Share) or not _may_serve(share, place):
            self.drop(outlet.link)
            outlet.link.send(Decline(place.round))
            return
        if share is not before:
            outlet.start_afresh()
        outlet.serve(share, place, self._choose_coding(share, place, request))
        self._turns.wake([outlet])

    def _choose_coding(self, share: Share, place: Place, request: Subscribe) -> Coding | None:
        for coding in place.codings if share.may_encode else ():
            if coding.tag in request.refused:
                self._host.doubt_base(coding.base)
            elif not coding.base or self._host.base_path(coding.base):
                return coding
        return None

    def offer(self, share: Share, index: int, piece: Piece) -> None:
        """A chunk has just been verified."""
        self._cache.put((share.config.round, index, piece.tag), piece)
        waiting = [outlet for outlet in self._outlets.values() if outlet.share is share and outlet.owed >> index & 1]
        for outlet in waiting:
            outlet.ready.append(index)
        self._turns.wake(waiting)

    def probe(self, links: list[Link]) -> None:
        """Fills these links for a moment, so that their far ends see what our uplink can do."""
        outlets = [self._outlets.setdefault(link, Outlet(link)) for link in links]
        for outlet in outlets:
            outlet.start_probe()
        self._turns.wake(outlets)

    def end_probe(self) -> None:
        for outlet in self._outlets.values():
            outlet.padding_until = 0

    def on_drained(self, link: Link) -> None:
        if outlet := self._outlets.get(link):
            self._turns.wake([outlet])

    def tick(self) -> bool:
        """Sends heartbeats. Returns whether any child is waiting."""
        waiting = [outlet.link for outlet in self._outlets.values() if outlet.is_waited_on]
        for link in waiting:
            if not link.blocked and now() - link.last_sent >= HEARTBEAT_SECONDS:
                link.send(Heartbeat())
        return bool(waiting)

    def forget_pieces(self) -> None:
        self._cache.keep_only(())


def _may_serve(share: Share, place: Place) -> bool:
    within_reach = share.lan_only is None or (place.site != "" and place.site == share.lan_only)
    return place.config_sha256 == share.config_sha256 and within_reach
