"""`average`: each group's sum arrives on disk, and joins the tally once all of it has checked out."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from typing import BinaryIO

from coordinator.control import Piece
from coordinator.gathering.attempt import Attempt
from coordinator.gathering.method import Notices, Send, counted
from coordinator.replies import tally
from coordinator.replies.grouping import MAX_GROUP
from coordinator.replies.roster import Setback
from coordinator.rounds.snapshots import Snapshots
from treecast_core.arrays import lanes, pads, scale, tensors
from treecast_core.errors import TreecastError, Untrusted
from treecast_core.protocol.messages import RoundConfig
from treecast_core.relay.content import chunks
from treecast_core.relay.content.manifest import model_sha256
from treecast_core.relay.content.packed import Packed
from treecast_core.relay.content.sources import Stream
from treecast_core.relay.wire import frames
from treecast_core.system.daemon import in_thread

USUAL_BITS = 25
LEAST_CHUNK_BYTES = 16 << 10  # Smaller ones cost a relay more time than they save on the way.
SPARE_BYTES = 64 << 20  # Replies must leave room for the registry and the next model.


@dataclass(frozen=True)
class _Sum:
    stream: BinaryIO
    rows: scale.Rows
    is_negative: scale.Rows


class Averaging(ExitStack):
    largest_group = MAX_GROUP
    where = "on the coordinator's disk"

    def __init__(self, config: RoundConfig, model: Packed, bits: int | None, snapshots: Snapshots, send: Send) -> None:
        super().__init__()
        self._config, self._model, self._bits, self._snapshots, self._send = config, model, bits, snapshots, send
        self._index = tensors.model_index(model, model.manifest)
        self._model_layout = [each.tensor for each in self._index.values()]
        self._model_digest = tensors.layout_digest(self._model_layout)
        self._digest: bytes | None = None  # Of the layout that most replies have.
        self._layout: tensors.Layout | None = None  # That layout, once it is known.
        self._tally: tally.Tally | None = None
        self._sums: dict[Attempt, _Sum] = {}
        self._running_count = 0

    def _is_model_intact(self) -> bool:
        """The mean is a change from the model, so damage to it would go unnoticed."""
        digest = sha256()
        for block in Stream(self._model).blocks(0, self._model.size):
            digest.update(block)
        return model_sha256(digest.digest(), self._model.manifest) == self._config.sha256

    def review(self, notices: Notices) -> bool:
        votes, before = Counter(notice.layout for notice in notices.values() if notice.layout), self._digest
        self._digest = max(
            votes, key=lambda each: (votes[each], each == self._model_digest, each == before), default=before
        )
        if self._digest != before:
            self.close()
            self._layout = self._model_layout if self._digest == self._model_digest else None
            self._tally = None
        return before not in (None, self._digest)

    def objection(self, notice: frames.Notice) -> str:
        if not notice.layout:
            return "its reply is not a safetensors file of types that can be averaged"
        return "" if notice.layout == self._digest else "its tensors differ from the others' in name, shape or type"

    def wire_bytes(self, notice: frames.Notice) -> float:
        return notice.size * (self._bits or USUAL_BITS) / 32

    def reserve(self, notices: Notices) -> bool:
        """Until a reply has described its tensors their size is not known, so one group goes ahead to ask."""
        fits = (
            not self._running_count if self._layout is None else self._has_room(self._layout, self._running_count + 1)
        )
        self._running_count += fits
        return fits

    def _has_room(self, layout: tensors.Layout, groups: int) -> bool:
        """For the tally, and for each group's sum with the widest lanes."""
        return self._snapshots.has_room((1 + groups) * tally.bytes_for(layout) + SPARE_BYTES)

    async def carry(self, attempt: Attempt, notices: Notices) -> None:
        total = await self._find_tally(attempt, *next(iter(notices.items())))
        survey, secrets = scale.GroupSurvey(total.by_name), []

        def on_ready(name: str, ready: frames.Ready) -> None:
            survey.add(ready.survey, notices[name].weight)
            secrets.append(ready.secret)

        await attempt.call_roll(frames.RollCall(0, self._config.round, is_sum=True), on_ready)
        rows = survey.scale(self._bits)
        size = sum(part.size for part in lanes.parts(total.by_name, rows))
        chunk_size = max(LEAST_CHUNK_BYTES, chunks.choose_chunk_size(size))
        order = frames.Order(0, (), max(1, -(-size // chunk_size)), chunk_size, rows.tobytes(), self._bits is not None)
        unpadder, stream = pads.Unpadder(secrets, size, chunk_size), self._snapshots.temporary_file()
        self._sums[attempt] = _Sum(stream, rows, survey.is_negative)
        try:
            async for batch in attempt.chunks(order):
                await in_thread(_spool, unpadder, batch, stream)
            await in_thread(total.check, stream, rows)
        except Untrusted as error:
            raise Setback(f"what it sent was damaged: {error}") from None

    async def _find_tally(self, attempt: Attempt, name: str, notice: frames.Notice) -> tally.Tally:
        """Replies that are laid out as the model is need not describe themselves."""

        def on_ready(_name: str, ready: frames.Ready) -> None:
            layout = tensors.decode_layout(ready.layout, notice.layout or b"", notice.size)
            if notice.layout == self._digest:
                self._layout = layout

        if self._layout is None:
            call = frames.RollCall(0, notice.round, is_sum=True, with_layout=True)
            await attempt.call_roll(call, on_ready, only=name)
        if not self._tally:
            if self._layout is None or not self._has_room(self._layout, 1):
                raise Setback(f"there is no room for its reply {self.where}")
            self._tally = tally.Tally(self._layout, self.enter_context(self._snapshots.temporary_file()))
        return self._tally

    async def settle(self, attempt: Attempt, notices: Notices, *, counts: bool) -> None:
        self._running_count -= 1
        if arrived := self._sums.pop(attempt, None):
            with arrived.stream:
                if counts and self._tally:
                    await in_thread(self._tally.add, arrived.stream, arrived.rows, arrived.is_negative)

    async def finish(self, notices: Notices) -> None:
        if not (notices and self._tally):
            return
        if self._index and not await in_thread(self._is_model_intact):
            raise TreecastError("The coordinator's copy of the round's model is damaged. `collect` does not need it.")
        pieces = self._tally.mean(self._index, math.fsum(notice.weight for notice in notices.values()))
        offset = 0
        while piece := await in_thread(next, pieces, b""):
            await self._send(Piece("", offset, piece))
            offset += len(piece)
        for name, notice in notices.items():
            await self._send(counted(name, notice))


def _spool(unpadder: pads.Unpadder, batch: list[list[bytes]], stream: BinaryIO) -> None:
    stream.write(unpadder.open(batch))
