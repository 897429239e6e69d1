"""One round's way in: carries out what `subscriptions` and `pulls` decide, and checks every chunk that comes of it."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Addresses, Kind, Peer
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Target
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk
from treecast_core.relay.content.sources import FindBase
from treecast_core.relay.events import BaseSuspected, Fault, ParentFellSilent, RelayEvent
from treecast_core.relay.links import LinkPool
from treecast_core.relay.receiving.decoder import Decoder, Failure
from treecast_core.relay.receiving.intake import WINDOW_BYTES, Intake
from treecast_core.relay.receiving.pulls import Pulls
from treecast_core.relay.receiving.subscriptions import Action, Ask, Dial, Leave, Subscriptions
from treecast_core.relay.tempo import Tempo
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.batching import ReadBatch
from treecast_core.relay.wire.credit import ReceiveWindow
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now
from treecast_core.system.worker import Worker

# Waking another thread costs half as much as decoding a chunk, so those that no child waits for go in batches.
DECODE_BATCH_BYTES = 512 << 10
NEIGHBOUR_SHARE = 1 / 16  # Of the download's credit, for a source that pushes nothing.
MAX_NEIGHBOUR_STREAMS = 32
LAST_TICKS = 4  # This near the end, every packet is read at once.


class Sender(Protocol):
    """The upload, as a download sees it."""

    def is_awaited(self, file: ChunkFile, index: int) -> bool: ...

    def forward(self, file: ChunkFile, index: int, chunk: CodedChunk, *, is_unplanned: bool) -> None: ...

    def review(self) -> None: ...

    def receivers(self, file: ChunkFile, *, only_local: bool) -> list[str]: ...

    def passed_on(self, file: ChunkFile) -> int: ...


@dataclass(frozen=True)
class DownloadContext:
    """What all of a relay's downloads share."""

    links: LinkPool
    stream_ids: Iterator[int]
    find_base: FindBase
    worker: Worker
    upload: Sender
    tempo: Tempo
    intake: Intake
    emit: Callable[[RelayEvent], None]


@dataclass(eq=False)
class _Stream:
    id: int
    link: Link
    window: ReceiveWindow
    share: float = NEIGHBOUR_SHARE
    is_open: bool = True
    batch: ReadBatch = field(default_factory=ReadBatch)


class Download:
    def __init__(
        self, context: DownloadContext, file: ChunkFile, target: Target, root: Callable[[], Addresses]
    ) -> None:
        self.wire_bytes = 0
        self.silent_parents: list[str] = []
        self._links, self._stream_ids, self._emit = context.links, context.stream_ids, context.emit
        self._upload, self._tempo, self._intake = context.upload, context.tempo, context.intake
        self._file, self._target, self._root_addresses = file, target, root
        self._subscriptions = Subscriptions(file, self._links, target.place)
        self._began = now()
        max_pulled, rng = WINDOW_BYTES // file.config.chunk_size, random.Random(random.random())
        self._pulls = Pulls(file, max_pulled, context.tempo, self._began, rng)
        self._verified_bytes = self._verified_at_tick = 0
        self._decoder = Decoder(file, context.find_base, context.worker)
        self._streams: dict[str, _Stream] = {}  # By source.
        self._former: dict[str, _Stream] = {}  # What was already on its way when we left a parent is still of use.
        self._undecoded: deque[tuple[_Stream, frames.Chunk]] = deque()
        self._batch_chunks = max(1, DECODE_BATCH_BYTES // file.config.chunk_size)
        self._decoding = 0  # How many chunks the worker has.
        self._is_decode_urgent = False
        self._is_closed = False
        self._intake.add(file)

    async def run(self) -> None:
        """Returns when every chunk is verified and written. Raises OSError if the disk fails."""
        self.follow(self._target)
        await self._file.write_until_whole(self._on_written)

    def follow(self, target: Target) -> None:
        self._target = target
        if not target.place.neighbours:  # No news will come any more, so nothing may depend on an answer.
            self._pulls.forget_pulls()
        refused, was_asking = len(self._decoder.refused), bool(self._streams)
        for offered in target.place.codings:
            self._decoder.allow(offered)
        self._apply(self._subscriptions.follow(target.place, now()))
        if was_asking and len(self._decoder.refused) > refused:  # Chunks in that coding may be on their way.
            self.ask_again()

    def ask_again(self) -> None:
        """Some chunks that our sources have sent are missing after all."""
        self._apply(self._subscriptions.subscribe(now(), again=True))

    def close(self) -> None:
        self._is_closed = True
        self._intake.remove(self._file)
        self._apply([Leave(peer) for peer in self._streams])

    # Acting

    def _apply(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case Ask():
                    self._ask(action)
                case Leave():
                    self._leave(action)
                case Dial(peer):
                    self._links.dial(Peer(ROOT, self._root_addresses()) if peer.id == ROOT else peer)
                case Fault():
                    self._emit(action)

    def _ask(self, ask: Ask) -> None:
        if not (stream := self._streams.get(ask.peer)):
            if not (link := self._links.get(ask.peer)):
                return
            longest = frames.MAX_FOLDER_FRAME if self._file.config.manifest_sha256 else frames.MAX_DATA_FRAME
            link.reader.allow(longest)
            stream = self._streams[ask.peer] = _Stream(next(self._stream_ids), link, ReceiveWindow(0))
        file, place = self._file, self._target.place
        stream.share = max(NEIGHBOUR_SHARE, ask.chunks.bit_count() / file.config.chunks)
        self._widen_credit(stream)
        wanted = self._pulls.subscribe(ask.peer, ask.chunks & file.wanted, stream.link.round_trip, again=ask.again)
        request = frames.Subscribe(
            stream.id,
            self._target.assignment.place,
            chunks.to_bitmap(wanted),
            stream.window.granted,
            hashes=file.hashes is None,
            again=ask.again,
            refused=tuple(offered.tag for offered in place.codings if offered.tag in self._decoder.refused),
        )
        stream.link.send(request)

    def _leave(self, leave: Leave) -> None:
        if stream := self._streams.pop(leave.peer, None):
            stream.is_open = False
            stream.link.wake_after(0)
            self._pulls.remove(leave.peer)
            self._former[leave.peer] = stream
            stream.link.send(frames.Unsubscribe(stream.id))
            if leave.close_link:
                stream.link.close()

    @property
    def _is_backed_up(self) -> bool:
        return self._intake.is_held_back(self._file, now()) or len(self._undecoded) > self._batch_chunks

    @property
    def _may_pull(self) -> bool:
        return bool(self._target.place.neighbours) and self._file.hashes is not None and not self._is_backed_up

    def _send_requests(self) -> None:
        for peer, pull in self._pulls.take().items():
            stream, sets = self._streams[peer], (pull.pulled, pull.claimed, pull.passed_on)
            stream.link.send(frames.Request(stream.id, pull.need, *map(chunks.to_bitmap, sets)))

    # What the links tell us

    def on_open(self, link: Link) -> None:
        self._apply(self._subscriptions.on_linked(link.peer, now()))

    def on_close(self, link: Link, offence: str) -> None:
        if (stream := self._streams.get(link.peer)) and stream.link is link:
            self._apply(self._subscriptions.on_link_closed(link.peer, offence, now()))

    def on_dial_failed(self, peer: str, why: str) -> None:
        self._apply(self._subscriptions.on_dial_failed(peer, why, now()))

    def on_frame(self, link: Link, frame: frames.ToReceiver) -> None:
        stream = self._streams.get(link.peer)
        if not stream or stream.id != frame.stream:
            stream = self._former.get(link.peer)
        if not stream or stream.id != frame.stream:
            return
        if stream.is_open:
            self._subscriptions.on_answer(link.peer)
        match frame:
            case frames.Chunk():
                self._on_chunk(stream, frame)
            case frames.News() if stream.is_open:
                self._on_news(link.peer, frame)
            case frames.Hashes() if stream.is_open and self._file.hashes is None:
                self._on_hashes(link.peer, frame)
            case frames.Decline() if stream.is_open:
                self._apply(self._subscriptions.give_up(link.peer, now()))

    def _on_news(self, peer: str, news: frames.News) -> None:
        offered = chunks.from_bitmap(news.offered) & self._file.everything
        self._pulls.on_news(peer, offered, chunks.from_bitmap(news.shed), now())
        if self._may_pull:
            if news.shed:
                self._pulls.pull_from_all(now())
            else:
                self._pulls.pull_from(peer, now())
            self._send_requests()

    def _on_hashes(self, peer: str, frame: frames.Hashes) -> None:
        self._count(len(frame.hashes) + len(frame.manifest))
        wanted = self._file.wanted
        if not (self._file.accept_manifest(frame.manifest) and self._file.accept_hashes(frame.hashes)):
            detail = "its hash list or manifest is not the signed one"
            self._apply(self._subscriptions.give_up(peer, now(), Kind.BAD_CHUNK, detail))
            return
        self._subscriptions.forgive_delay(now())
        if self._file.wanted != wanted:  # Now we know which of the chunks on disk are good.
            self._apply(self._subscriptions.subscribe(now()))
        self._upload.review()

    def _on_chunk(self, stream: _Stream, frame: frames.Chunk) -> None:
        if frame.index >= self._file.config.chunks:
            raise Untrusted(f"chunk {frame.index} is past the end of the file")
        if not stream.window.receive(frame.cost):
            if stream.is_open:
                raise Untrusted("it sent more than its credit")
            return
        self._count(len(frame.data))
        peer = stream.link.peer
        was_pulled = self._pulls.on_chunk(peer, frame.index, now())
        if not self._is_of_use(stream, frame):
            self._consume(stream, frame)
        elif frame.coding:
            self._undecoded.append((stream, frame))
            self._decode(is_urgent=self._upload.is_awaited(self._file, frame.index))
        else:
            is_genuine = self._file.is_genuine(frame.index, frame.data)
            self._on_checked(stream, frame, frame.data if is_genuine else Failure.BAD_CHUNK)
            self._decode()  # What waits for its batch may now be all that is missing.
        if was_pulled and self._may_pull:
            self._pulls.pull_from(peer, now())
            self._send_requests()

    def _count(self, size: int) -> None:
        self.wire_bytes += size
        self._intake.on_received(size, now())

    def _is_of_use(self, stream: _Stream, frame: frames.Chunk) -> bool:
        file = self._file
        if file.hashes is None or file.has(frame.index) or frame.coding in self._decoder.refused:
            return False
        return stream.is_open or not (
            self._intake.is_congested(self._file) or stream.link.peer in self._subscriptions.liars
        )

    def _decode(self, *, is_urgent: bool = False) -> None:
        """A chunk may decode to a thousand times its size, so one batch runs at a time, and none if the disk lags."""
        self._is_decode_urgent |= is_urgent and bool(self._undecoded)
        if self._decoding or not self._undecoded or self._intake.is_congested(self._file):
            return
        if self._is_decode_urgent or len(self._undecoded) >= min(self._batch_chunks, self._file.missing.bit_count()):
            self._decoding = min(self._batch_chunks, len(self._undecoded))
            batch = [self._undecoded.popleft() for _ in range(self._decoding)]
            self._is_decode_urgent &= bool(self._undecoded)
            self._decoder.submit([frame for _, frame in batch], partial(self._on_decoded, batch))

    def _on_decoded(self, batch: list[tuple[_Stream, frames.Chunk]], results: list[bytes | Failure]) -> None:
        if not self._is_closed:
            for (stream, frame), result in zip(batch, results, strict=True):
                self._on_checked(stream, frame, result)
            self._decoding = 0
            self._decode()

    def _on_checked(self, stream: _Stream, frame: frames.Chunk, result: bytes | Failure) -> None:
        peer, index = stream.link.peer, frame.index
        if isinstance(result, bytes):
            if not self._file.has(index):
                self._file.add(index, result)
                self._verified_bytes += len(result)
                chunk, is_unplanned = CodedChunk(frame.coding, frame.data), bool(self._pulls.unplanned >> index & 1)
                self._upload.forward(self._file, index, chunk, is_unplanned=is_unplanned)
        elif stream.is_open and result is Failure.BAD_CHUNK:
            detail = "it does not match its signed hash"
            self._apply(self._subscriptions.give_up(peer, now(), Kind.BAD_CHUNK, detail, index))
        elif stream.is_open and frame.coding not in self._decoder.refused:
            self._emit(BaseSuspected(self._decoder.refuse(frame.coding).base))
            detail = f"a coded chunk from {peer} did not verify"
            self._emit(Fault(self._file.config.round, Kind.BAD_CODING, detail, chunk=index))
            self.ask_again()
        self._consume(stream, frame)

    # Credit

    def _consume(self, stream: _Stream, frame: frames.Chunk) -> None:
        self._pulls.on_checked(frame.index)
        stream.window.consume(frame.cost)
        self._grant(stream)

    def _widen_credit(self, stream: _Stream) -> bool:
        stream.window.size = max(1, int(stream.share * self._intake.window(stream.link.round_trip)))
        return stream.window.grant()

    def _grant(self, stream: _Stream) -> None:
        """While the disk is behind, sources get no new credit, and so our memory stays flat."""
        if stream.is_open and not self._intake.is_held_back(self._file, now()) and self._widen_credit(stream):
            stream.link.send(frames.Credit(stream.id, stream.window.granted))

    def _on_written(self) -> None:
        self._decode()
        for stream in self._streams.values():
            self._grant(stream)

    # Keeping time

    def tick(self, *, we_were_late: bool) -> None:
        file, subscriptions, time = self._file, self._subscriptions, now()
        self._decode(is_urgent=True)  # No chunk waits for its batch for longer than a tick.
        lately, self._verified_at_tick = self._verified_bytes - self._verified_at_tick, self._verified_bytes
        is_ending = file.config.size - file.verified_bytes < LAST_TICKS * lately
        for peer, stream in self._streams.items():
            self._grant(stream)
            subscriptions.on_heard(peer, stream.link.last_heard, stream.link.round_trip)
            if stream.batch.tick(stream.window.received, is_urgent=is_ending):
                stream.link.wake_after(stream.batch.size)
        if lately:
            subscriptions.on_progress(lately / self._intake.share, int(self._verified_bytes / self._seconds), time)
        if we_were_late or self._is_backed_up:
            subscriptions.forgive_delay(time)
        self._apply(subscriptions.tick(time))
        known, self.silent_parents = self.silent_parents, subscriptions.silent_parents(time)
        if any(name not in known for name in self.silent_parents):
            self._emit(ParentFellSilent())
        if self._target.place.neighbours:
            self._turn_to_neighbours(time)

    def _turn_to_neighbours(self, time: float) -> None:
        """While the trees keep up, only the root gets a stream besides the parents, so that it can seed through us."""
        file, place, subscriptions, pulls = self._file, self._target.place, self._subscriptions, self._pulls
        is_held_up = subscriptions.is_held_up(time)
        if self._may_pull:
            depths = [route.depth for route in place.routes]
            lag_chunks = (max(depths) - min(depths)) * len(depths)
            pulls.tick(self._upload.passed_on(file), lag_chunks, time, is_held_up=is_held_up)
        names = [peer.id for peer in place.neighbours if peer.id == ROOT]
        if pulls.is_hungry or is_held_up:
            names += [*(peer.id for peer in place.neighbours), *self._upload.receivers(file, only_local=place.inside)]
        # Each new source sends the hash list if we lack it, so until then there is one more every second.
        most = min(MAX_NEIGHBOUR_STREAMS, math.inf if file.hashes else time - self._began)
        self._apply(subscriptions.greet(names, int(most), time))
        self._send_requests()
        if (pulls.is_starved or is_held_up) and not self._tempo.is_overloaded:
            self._apply(subscriptions.widen())

    @property
    def _seconds(self) -> float:
        return max(1, now() - self._began)  # A first burst says little.

    @property
    def rate(self) -> float:
        return self.wire_bytes / self._seconds
