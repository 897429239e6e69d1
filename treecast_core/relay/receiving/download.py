"""One round: subscribes to parents, checks every chunk, and leaves parents that fail."""

from typing import TYPE_CHECKING

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Flow, Kind
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Target
from treecast_core.relay.content import chunks
from treecast_core.relay.content.share import Piece, Share
from treecast_core.relay.host import ReceivingHost
from treecast_core.relay.receiving.decoder import Decoder
from treecast_core.relay.receiving.feed import Feed
from treecast_core.relay.receiving.parents import Parents
from treecast_core.relay.receiving.patience import Verdict, Watch, Way
from treecast_core.relay.wire.frames import MAX_DATA_FRAME, Chunk, Hashes, Subscribe
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now

if TYPE_CHECKING:
    from treecast_core.relay.node import Relay

PARENT_DIAL_SECONDS = 1.0  # How long a parent gets to dial us before we dial it.


class Download:
    def __init__(self, relay: "Relay", host: ReceivingHost, share: Share, target: Target, found: bytes | None) -> None:
        """`found` holds the hashes of what an earlier run left on disk."""
        self.wire_bytes = 0
        self._relay, self._host, self._share, self._found = relay, host, share, found
        self._parents, self._decoder = Parents(), Decoder(host, share.config)
        self._feeds: dict[str, Feed] = {}
        self._best_rate = 0
        self._paused = False
        self.follow(target)

    # Asking

    def follow(self, target: Target) -> None:
        self._target = target
        self._parents.follow(target.place.routes)
        for offered in target.place.codings:
            self._decoder.allow(offered)
        self.subscribe()

    def close(self) -> None:
        self.set_paused(False)
        for feed in self._feeds.values():
            feed.leave()
        self._decoder.close()

    def subscribe(self, *, again: bool = False) -> None:
        """Asks each stripe's present parent for what we lack of it."""
        place, before, self._feeds = self._target.place, self._feeds, {}
        for stripe, route in enumerate(place.routes):
            peer = self._parents.of(stripe)
            if peer.id not in self._feeds:
                will_dial_us = place.reachable and peer.id == route.parents[0].id
                fresh = Feed(peer, Watch(now(), now()), now() + will_dial_us * PARENT_DIAL_SECONDS)
                feed = self._feeds[peer.id] = before.pop(peer.id, fresh)
                if again or not self._expects(feed):
                    feed.watch.excuse(now())
                feed.peer, feed.wanted, feed.depth = peer, 0, 0
            feed = self._feeds[peer.id]
            feed.wanted |= chunks.stripe(stripe, len(place.routes), self._share.config.chunks)
            feed.depth = max(feed.depth, route.depth)
        for feed in before.values():
            feed.leave()
        for feed in self._feeds.values():
            if feed.link:
                self._ask(feed, feed.link, again=again)
            else:
                self._connect(feed)

    def _expects(self, feed: Feed) -> bool:
        return bool(feed.wanted & self._share.missing)

    def _connect(self, feed: Feed) -> None:
        if not self._expects(feed) or self._parents.is_resting(feed.peer.id, now()):
            return
        if link := self._relay.link_to(feed.peer.id):
            link.meter.restart()
            self._ask(feed, link, again=True)
        elif now() >= feed.dial_at:
            self._relay.dial(feed.peer.id, self._host.root_addresses() if feed.peer.id == ROOT else feed.peer.addresses)

    def _ask(self, feed: Feed, link: Link, *, again: bool) -> None:
        feed.link, link.reader.limit = link, MAX_DATA_FRAME
        link.set_reading(not self._paused)
        link.meter.expect(now())
        wanted = 0 if self._found is not None else feed.wanted & self._share.missing
        bitmap = wanted.to_bytes((wanted.bit_length() + 7) // 8, "little")
        refused = tuple(offered.tag for offered in self._target.place.codings if offered.tag in self._decoder.refused)
        link.send(Subscribe(self._target.assignment.place, bitmap, self._share.hashes is None, again, refused))

    def _move_on(self, peer: str, kind: Kind | None, chunk: int | None = None, detail: str = "") -> None:
        """Gives up on a parent, for the next fallback of each of its stripes."""
        if kind:
            self._host.report(kind, chunk, peer, detail)
        self._parents.give_up(peer, now(), lied=kind in (Kind.BAD_CHUNK, Kind.BAD_FRAME))
        if feed := self._feeds.pop(peer, None):
            feed.leave()
            self.subscribe()

    # What comes back

    def on_open(self, link: Link) -> None:
        feed = self._feeds.get(link.peer)
        # A link that has never answered may be left over from before the parent rebooted.
        if feed and not feed.answered:
            if feed.link:
                feed.leave()
            feed.link = None
            feed.watch.last_heard = now()
            self._connect(feed)

    def on_close(self, link: Link, offence: str) -> None:
        feed = self._feeds.get(link.peer)
        if not feed or feed.link is not link:
            return
        feed.link, feed.dial_at = None, now()
        if offence:
            self._move_on(link.peer, Kind.BAD_FRAME, detail=offence)
        elif feed.answered and self._expects(feed):
            self._move_on(link.peer, Kind.PARENT_LOST, detail="it closed the link")
        else:
            feed.answered = False

    def on_dial_failed(self, peer: str, why: str) -> None:
        feed = self._feeds.get(peer)
        if feed and not feed.link and self._expects(feed):
            self._move_on(peer, Kind.PARENT_UNREACHABLE, detail=why)

    def on_decline(self, link: Link, round_number: int) -> None:
        if round_number == self._share.config.round and self._feed_on(link):
            self._move_on(link.peer, None)

    def _feed_on(self, link: Link) -> Feed | None:
        feed = self._feeds.get(link.peer)
        if feed and feed.link is link:
            feed.answered = True
            return feed
        return None

    def on_hashes(self, link: Link, frame: Hashes) -> None:
        share = self._share
        if frame.round != share.config.round or not (feed := self._feed_on(link)) or share.hashes is not None:
            return
        self.wire_bytes += len(frame.hashes)
        if not share.accept_hashes(frame.hashes):
            self._move_on(link.peer, Kind.BAD_CHUNK, detail="its hash list is not the signed one")
            return
        feed.watch.excuse(now())
        if self._found is not None:
            share.keep_matching(self._found)
            self._found = None
            self.subscribe()
        self._relay.upload.review()

    def on_chunk(self, link: Link, frame: Chunk) -> None:
        share, index = self._share, frame.index
        if frame.round != share.config.round or share.hashes is None or link.peer in self._parents.liars:
            return
        feed = self._feed_on(link)
        self.wire_bytes += len(frame.data)
        if index >= share.config.chunks:
            raise Untrusted(f"chunk {index} is past the end of the file")
        if share.have >> index & 1 or frame.coding in self._decoder.refused or (share.congested and not feed):
            return
        data = self._decoder.decode(frame)
        if data is not None and share.is_genuine(index, data):
            share.add(index, data)
            self._relay.upload.offer(share, index, Piece(frame.coding, frame.data))
            if feed:
                feed.watch.progress(len(data), self._expected_rate, now())
            if share.congested:
                self.set_paused(True)
        elif not feed:
            return
        elif self._decoder.give_up(frame.coding):  # A damaged base, here or there, is nobody's lie.
            self._host.report(Kind.BAD_CODING, index, detail=f"a coded chunk from {link.peer} did not verify")
            self.subscribe(again=True)
        else:
            self._move_on(link.peer, Kind.BAD_CHUNK, index, "it does not match its signed hash")

    def set_paused(self, paused: bool) -> None:
        """Stops reading while the disk is behind, so that TCP slows our parents and memory stays flat."""
        if paused != self._paused:
            self._paused = paused
            for feed in self._feeds.values():
                feed.watch.last_heard = now()
                if feed.link:
                    feed.link.meter.expect(now())
                    feed.link.set_reading(not paused)

    # Judging the parents

    def tick(self, *, we_were_late: bool) -> bool:
        """Returns whether anything is still expected of them."""
        for feed in list(self._feeds.values()):
            if self._feeds.get(feed.peer.id) is not feed or not self._expects(feed):
                continue
            if we_were_late or self._paused:
                feed.watch.excuse(now())
            self._judge(feed)
        return bool(self._share.missing)

    def overdue_after(self) -> dict[Link, float]:
        return {feed.link: self._way(feed).overdue for feed in self._waiting() if feed.link}

    def unlinked(self) -> list[Flow]:
        """Parents that cannot even finish a handshake have sent us nothing, which also says something."""
        return [
            Flow(feed.peer.id, 0, int(waited * 1e6), limited=True)
            for feed in self._waiting()
            if not feed.link
            and (waited := now() - feed.watch.last_heard) > PARENT_DIAL_SECONDS + self._way(feed).overdue
        ]

    def _waiting(self) -> list[Feed]:
        return [feed for feed in self._feeds.values() if self._expects(feed) and not self._paused]

    @property
    def _expected_rate(self) -> int:
        return self._target.place.rate or self._best_rate

    def _way(self, feed: Feed) -> Way:
        return feed.way(self._expected_rate, self._share.config.chunk_size)

    def _judge(self, feed: Feed) -> None:
        if link := feed.link:
            feed.watch.last_heard = max(feed.watch.last_heard, link.last_heard)
            self._best_rate = max(self._best_rate, link.meter.recent_rate)
        verdict = feed.watch.judge(self._way(feed), now())
        if verdict is Verdict.SILENT:
            self._move_on(feed.peer.id, Kind.PARENT_LOST if link else Kind.PARENT_UNREACHABLE, detail="it is silent")
            if link:
                link.close()
        elif verdict is Verdict.STALLED:
            self._move_on(feed.peer.id, Kind.PARENT_STALLED, detail="it is alive but sends too little")
        elif not link:
            self._connect(feed)
