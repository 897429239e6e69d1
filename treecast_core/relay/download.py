"""The receiving side of one round: subscribes to parents, checks every chunk, and leaves parents that fail."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Addresses, Coding, Flow, Kind, Peer
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Target
from treecast_core.relay import chunks, coding, patience
from treecast_core.relay.frames import MAX_DATA_FRAME, Chunk, Hashes, Subscribe, Unsubscribe
from treecast_core.relay.link import Link
from treecast_core.relay.patience import Verdict, Watch
from treecast_core.relay.share import Piece, Share
from treecast_core.system.daemon import now

if TYPE_CHECKING:
    from treecast_core.relay.node import Relay

PARENT_DIAL_SECONDS = 1.0  # How long a parent gets to dial us before we dial it.
UNKNOWN_ROUND_TRIP = 0.25
REST_SECONDS = 2.0
READ_AHEAD_BYTES = 2 << 20


class Sink(Protocol):
    """What the receiving side needs of its host."""

    def report(self, kind: Kind, chunk: int | None = None, sender: str | None = None, detail: str = "") -> None: ...

    def base_path(self, sha256: bytes) -> Path | None: ...

    def doubt_base(self, sha256: bytes) -> None: ...

    def root_addresses(self) -> Addresses: ...


@dataclass
class Feed:
    """One parent, and the stripes that we take from it."""

    peer: Peer
    watch: Watch
    dial_at: float
    wanted: int = 0
    depth: int = 0
    link: Link | None = None
    answered: bool = False


class Download:
    def __init__(self, relay: "Relay", sink: Sink, share: Share, target: Target, found: bytes | None) -> None:
        """`found` holds the hashes of what an earlier run left on disk."""
        self.wire_bytes = 0
        self._relay, self._sink, self._share, self._found = relay, sink, share, found
        self._feeds: dict[str, Feed] = {}
        self._codings: dict[bytes, Coding] = {}
        self._bases: dict[bytes, int] = {}
        self._refused: dict[bytes, None] = {}
        self._liars: set[str] = set()
        self._resting: dict[str, float] = {}
        self._best_rate = 0
        self._paused = False
        self.follow(target)

    def follow(self, target: Target) -> None:
        """Takes up a new place, which overrides the fallbacks that we chose ourselves."""
        self._target = target
        self._choices = [0] * len(target.place.routes)
        for offered in target.place.codings:
            self._codings[offered.tag] = offered
            if offered.base and not self._open_base(offered.base):
                self._refused[offered.tag] = None
        self.subscribe()

    def _open_base(self, sha256: bytes) -> bool:
        if sha256 not in self._bases and (path := self._sink.base_path(sha256)):
            try:
                self._bases[sha256] = os.open(path, os.O_RDONLY)
            except OSError:
                self._sink.doubt_base(sha256)
        return sha256 in self._bases

    def close(self) -> None:
        self.set_paused(False)
        for feed in self._feeds.values():
            self._leave(feed)
        for fd in self._bases.values():
            os.close(fd)

    def _parent_of(self, stripe: int) -> Peer:
        honest = [peer for peer in self._target.place.routes[stripe].parents if peer.id not in self._liars]
        return honest[self._choices[stripe] % len(honest)] if honest else Peer(ROOT)

    def subscribe(self, *, again: bool = False) -> None:
        """Asks each stripe's present parent for what we lack of it."""
        place, before, self._feeds = self._target.place, self._feeds, {}
        for stripe, route in enumerate(place.routes):
            peer = self._parent_of(stripe)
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
            self._leave(feed)
        for feed in self._feeds.values():
            if feed.link:
                self._ask(feed, feed.link, again=again)
            else:
                self._connect(feed)

    def _expects(self, feed: Feed) -> bool:
        return bool(feed.wanted & self._share.missing)

    def _connect(self, feed: Feed) -> None:
        if not self._expects(feed) or now() < self._resting.get(feed.peer.id, 0):
            return
        if link := self._relay.link_to(feed.peer.id):
            link.meter.restart()
            self._ask(feed, link, again=True)
        elif now() >= feed.dial_at:
            self._relay.dial(feed.peer.id, self._sink.root_addresses() if feed.peer.id == ROOT else feed.peer.addresses)

    def _ask(self, feed: Feed, link: Link, *, again: bool) -> None:
        feed.link, link.reader.limit = link, MAX_DATA_FRAME
        link.set_reading(not self._paused)
        link.meter.expect(now())
        wanted = 0 if self._found is not None else feed.wanted & self._share.missing
        bitmap = wanted.to_bytes((wanted.bit_length() + 7) // 8, "little")
        refused = tuple(offered.tag for offered in self._target.place.codings if offered.tag in self._refused)
        link.send(Subscribe(self._target.assignment.place, bitmap, self._share.hashes is None, again, refused))

    def _leave(self, feed: Feed) -> None:
        if feed.link:
            feed.link.set_reading(True)
            feed.link.send(Unsubscribe())

    def _move_on(self, peer: str, kind: Kind | None, chunk: int | None = None, detail: str = "") -> None:
        """Gives up on a parent, for the next fallback of each of its stripes."""
        if kind:
            self._sink.report(kind, chunk, peer, detail)
        stripes = [stripe for stripe in range(len(self._choices)) if self._parent_of(stripe).id == peer]
        if kind in (Kind.BAD_CHUNK, Kind.BAD_FRAME) and peer != ROOT:
            self._liars.add(peer)
        else:
            for stripe in stripes:
                self._choices[stripe] += 1
        self._resting[peer] = now() + REST_SECONDS
        if feed := self._feeds.pop(peer, None):
            self._leave(feed)
            self.subscribe()

    def on_open(self, link: Link) -> None:
        feed = self._feeds.get(link.peer)
        # A link that has never answered may be left over from before the parent rebooted.
        if feed and not feed.answered:
            if feed.link:
                self._leave(feed)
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
        if frame.round != share.config.round or share.hashes is None or link.peer in self._liars:
            return
        feed = self._feed_on(link)
        self.wire_bytes += len(frame.data)
        if index >= share.config.chunks:
            raise Untrusted(f"chunk {index} is past the end of the file")
        if share.have >> index & 1 or frame.coding in self._refused or (share.congested and not feed):
            return
        data = self._decoded(frame) if frame.coding else frame.data
        if data is not None and share.is_genuine(index, data):
            share.add(index, data)
            self._relay.upload.offer(share, index, Piece(frame.coding, frame.data))
            if feed:
                feed.watch.progress(len(data), self._target.place.rate or self._best_rate, now())
            if share.congested:
                self.set_paused(True)
        elif not feed:
            return
        elif used := self._codings.get(frame.coding):  # A damaged base, here or there, is nobody's lie.
            self._refused[frame.coding] = None
            self._sink.report(Kind.BAD_CODING, index, detail=f"a coded chunk from {link.peer} did not verify")
            self._sink.doubt_base(used.base)
            self.subscribe(again=True)
        else:
            self._move_on(link.peer, Kind.BAD_CHUNK, index, "it does not match its signed hash")

    def _decoded(self, frame: Chunk) -> bytes | None:
        if not (used := self._codings.get(frame.coding)):
            return None
        config = self._share.config
        offset, length = frame.index * config.chunk_size, config.chunk_length(frame.index)
        try:
            base = None
            if used.base:
                # The kernel reads ahead, so that this read finds its bytes in memory and the loop does not wait.
                os.posix_fadvise(self._bases[used.base], offset, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
                base = coding.read_base(self._bases[used.base], used, offset, length)
            return coding.decode(frame.data, length, used.width, base)
        except (Untrusted, OSError):
            return None

    def set_paused(self, paused: bool) -> None:
        """Stops reading while the disk is behind, so that TCP slows our parents and memory stays flat."""
        if paused != self._paused:
            self._paused = paused
            for feed in self._feeds.values():
                feed.watch.last_heard = now()
                if feed.link:
                    feed.link.meter.expect(now())
                    feed.link.set_reading(not paused)

    def tick(self, *, we_were_late: bool) -> bool:
        """Judges the parents. Returns whether anything is still expected of them."""
        for feed in list(self._feeds.values()):
            if self._feeds.get(feed.peer.id) is not feed or not self._expects(feed):
                continue
            if we_were_late or self._paused:
                feed.watch.excuse(now())
            self._judge(feed)
        return bool(self._share.missing)

    def overdue_after(self) -> dict[Link, float]:
        return {feed.link: self._path(feed).overdue for feed in self._waiting() if feed.link}

    def unlinked(self) -> list[Flow]:
        """Parents that cannot even finish a handshake have sent us nothing, which also says something."""
        return [
            Flow(feed.peer.id, 0, int(waited * 1e6), limited=True)
            for feed in self._waiting()
            if not feed.link
            and (waited := now() - feed.watch.last_heard) > PARENT_DIAL_SECONDS + self._path(feed).overdue
        ]

    def _waiting(self) -> list[Feed]:
        return [feed for feed in self._feeds.values() if self._expects(feed) and not self._paused]

    def _path(self, feed: Feed) -> patience.Path:
        link, planned = feed.link, self._target.place.rate or self._best_rate
        rate, round_trip = (
            (link.meter.recent_rate or planned, link.round_trip) if link else (planned, UNKNOWN_ROUND_TRIP)
        )
        return patience.Path(rate, round_trip, feed.depth, self._share.config.chunk_size, feed.peer.id == ROOT)

    def _judge(self, feed: Feed) -> None:
        if link := feed.link:
            feed.watch.last_heard = max(feed.watch.last_heard, link.last_heard)
            self._best_rate = max(self._best_rate, link.meter.recent_rate)
        verdict = feed.watch.judge(self._path(feed), now())
        if verdict is Verdict.SILENT:
            self._move_on(feed.peer.id, Kind.PARENT_LOST if link else Kind.PARENT_UNREACHABLE, detail="it is silent")
            if link:
                link.close()
        elif verdict is Verdict.STALLED:
            self._move_on(feed.peer.id, Kind.PARENT_STALLED, detail="it is alive but sends too little")
        elif not link:
            self._connect(feed)
