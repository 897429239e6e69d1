"""One round's way in: carries out what `subscriptions` decides, and checks every chunk that comes of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Addresses, Flow, Kind, Peer
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Target
from treecast_core.relay.content.chunk_file import ChunkFile, CodedChunk, FindBase
from treecast_core.relay.events import BaseSuspected, Fault, RelayEvent
from treecast_core.relay.links import LinkPool
from treecast_core.relay.receiving.decoder import Decoder, Failure
from treecast_core.relay.receiving.subscriptions import Action, Ask, Dial, Leave, Subscriptions
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.credit import ReceiveWindow
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now
from treecast_core.system.worker import Worker

WINDOW_BYTES = 8 << 20  # For all stripes together. It fills 500 Mbit/s at a round trip of 100 ms.
# Waking another thread costs half as much as decoding a chunk, so those that no child waits for go in batches.
DECODE_BATCH_BYTES = 512 << 10


@dataclass(frozen=True)
class DownloadContext:
    """What all of a relay's downloads share."""

    links: LinkPool
    stream_ids: Iterator[int]
    find_base: FindBase
    worker: Worker
    is_awaited: Callable[[ChunkFile, int], bool]
    forward_chunk: Callable[[ChunkFile, int, CodedChunk], None]
    forward_hashes: Callable[[], None]
    emit: Callable[[RelayEvent], None]


@dataclass(eq=False)
class _Stream:
    id: int
    link: Link
    window: ReceiveWindow
    is_open: bool = True


class Download:
    def __init__(
        self, context: DownloadContext, file: ChunkFile, target: Target, root: Callable[[], Addresses]
    ) -> None:
        self.wire_bytes = 0
        self._links, self._stream_ids, self._emit = context.links, context.stream_ids, context.emit
        self._forward_chunk, self._forward_hashes = context.forward_chunk, context.forward_hashes
        self._is_awaited = context.is_awaited
        self._file, self._target, self._root_addresses = file, target, root
        self._subscriptions = Subscriptions(file, self._links, target.place)
        self._decoder = Decoder(file.config, file.is_genuine, context.find_base, context.worker)
        self._streams: dict[str, _Stream] = {}  # By parent.
        self._former: dict[str, _Stream] = {}  # What was already on its way when we left a parent is still of use.
        self._undecoded: deque[tuple[_Stream, frames.Chunk]] = deque()
        self._batch_chunks = max(1, DECODE_BATCH_BYTES // file.config.chunk_size)
        self._decoding = 0  # How many chunks the worker has.
        self._is_decode_urgent = False
        self._is_closed = False

    async def run(self) -> None:
        """Returns when every chunk is verified and written. Raises OSError if the disk fails."""
        self.follow(self._target)
        await self._file.write_until_whole(self._on_written)

    def follow(self, target: Target) -> None:
        self._target = target
        refused, was_asking = len(self._decoder.refused), bool(self._streams)
        for offered in target.place.codings:
            self._decoder.allow(offered)
        self._apply(self._subscriptions.follow(target.place, now()))
        if was_asking and len(self._decoder.refused) > refused:  # Chunks in that coding may be on their way.
            self.ask_again()

    def ask_again(self) -> None:
        """Some chunks that our parents have sent are missing after all."""
        self._apply(self._subscriptions.subscribe(now(), again=True))

    def close(self) -> None:
        self._is_closed = True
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
            link.meter.restart()
            link.reader.limit = frames.MAX_DATA_FRAME
            stream = self._streams[ask.peer] = _Stream(next(self._stream_ids), link, ReceiveWindow(0))
        file, place = self._file, self._target.place
        stream.link.meter.expect(now())
        stream.window.size = WINDOW_BYTES * max(1, ask.chunks.bit_count()) // file.config.chunks
        stream.window.grant()
        wanted = ask.chunks & file.wanted
        request = frames.Subscribe(
            stream.id,
            self._target.assignment.place,
            wanted.to_bytes((wanted.bit_length() + 7) // 8, "little"),
            stream.window.granted,
            hashes=file.hashes is None,
            again=ask.again,
            refused=tuple(offered.tag for offered in place.codings if offered.tag in self._decoder.refused),
        )
        stream.link.send(request)

    def _leave(self, leave: Leave) -> None:
        if stream := self._streams.pop(leave.peer, None):
            stream.is_open = False
            self._former[leave.peer] = stream
            stream.link.send(frames.Unsubscribe(stream.id))
            if leave.close_link:
                stream.link.close()

    # What the links tell us

    def on_open(self, link: Link) -> None:
        self._apply(self._subscriptions.on_linked(link.peer, now()))

    def on_close(self, link: Link, offence: str) -> None:
        if (stream := self._streams.get(link.peer)) and stream.link is link:
            self._apply(self._subscriptions.on_link_closed(link.peer, offence, now()))

    def on_dial_failed(self, peer: str, why: str) -> None:
        self._apply(self._subscriptions.on_dial_failed(peer, why, now()))

    def on_frame(self, link: Link, frame: frames.Chunk | frames.Hashes | frames.Decline) -> None:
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
            case frames.Hashes() if stream.is_open and self._file.hashes is None:
                self._on_hashes(link.peer, frame.hashes)
            case frames.Decline() if stream.is_open:
                self._apply(self._subscriptions.give_up(link.peer, now()))

    def _on_hashes(self, peer: str, hashes: bytes) -> None:
        self.wire_bytes += len(hashes)
        wanted = self._file.wanted
        if not self._file.accept_hashes(hashes):
            self._apply(self._subscriptions.give_up(peer, now(), Kind.BAD_CHUNK, "its hash list is not the signed one"))
            return
        self._subscriptions.forgive_delay(now())
        if self._file.wanted != wanted:  # Now we know which of the chunks on disk are good.
            self._apply(self._subscriptions.subscribe(now()))
        self._forward_hashes()

    def _on_chunk(self, stream: _Stream, frame: frames.Chunk) -> None:
        if frame.index >= self._file.config.chunks:
            raise Untrusted(f"chunk {frame.index} is past the end of the file")
        if not stream.window.receive(frame.cost):
            if stream.is_open:
                raise Untrusted("it sent more than its credit")
            return
        self.wire_bytes += len(frame.data)
        if not self._is_of_use(stream, frame):
            self._consume(stream, frame)
        elif frame.coding:
            self._undecoded.append((stream, frame))
            self._decode(is_urgent=self._is_awaited(self._file, frame.index))
        else:
            is_genuine = self._file.is_genuine(frame.index, frame.data)
            self._on_checked(stream, frame, frame.data if is_genuine else Failure.BAD_CHUNK)
            self._decode()  # What waits for its batch may now be all that is missing.

    def _is_of_use(self, stream: _Stream, frame: frames.Chunk) -> bool:
        file = self._file
        if file.hashes is None or file.has(frame.index) or frame.coding in self._decoder.refused:
            return False
        return stream.is_open or not (file.is_congested or stream.link.peer in self._subscriptions.liars)

    def _decode(self, *, is_urgent: bool = False) -> None:
        """A chunk may decode to a thousand times its size, so one batch runs at a time, and none if the disk lags."""
        self._is_decode_urgent |= is_urgent and bool(self._undecoded)
        if self._decoding or not self._undecoded or self._file.is_congested:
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
                self._forward_chunk(self._file, index, CodedChunk(frame.coding, frame.data))
                if stream.is_open:
                    self._subscriptions.on_verified(peer, len(result), now())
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
        stream.window.consume(frame.cost)
        self._grant(stream)

    def _grant(self, stream: _Stream) -> None:
        """While the disk is behind, parents get no new credit, and so our memory stays flat."""
        if stream.is_open and not self._file.is_congested and stream.window.grant():
            stream.link.send(frames.Credit(stream.id, stream.window.granted))

    def _on_written(self) -> None:
        self._decode()
        for stream in self._streams.values():
            self._grant(stream)

    # Judging the parents

    def tick(self, *, we_were_late: bool) -> None:
        self._decode(is_urgent=True)  # No chunk waits for its batch for longer than a tick.
        for peer, stream in self._streams.items():
            link = stream.link
            self._subscriptions.on_measured(peer, link.last_heard, link.meter.recent_rate, link.round_trip)
        if we_were_late or self._file.is_congested or len(self._undecoded) > self._batch_chunks:
            self._subscriptions.forgive_delay(now())
        self._apply(self._subscriptions.tick(now()))

    def overdue_after(self) -> dict[Link, float]:
        overdue = self._subscriptions.overdue_after()
        return {stream.link: overdue[peer] for peer, stream in self._streams.items() if peer in overdue}

    def unlinked_flows(self) -> list[Flow]:
        return self._subscriptions.unlinked_flows(now())
