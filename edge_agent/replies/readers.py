"""Where a device's own addends come from: the encoder for a sum, and the reply's file for a copy."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from edge_agent.replies import folder
from edge_agent.replies.jobs import REPLACED, Encoder, Job, Request
from edge_agent.replies.keeper import Reply
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import Coding
from treecast_core.relay.content import alignment
from treecast_core.relay.content.packed import Packed
from treecast_core.relay.content.sources import OnDisk, OpenFile
from treecast_core.relay.summing import copies
from treecast_core.relay.wire import frames

SECRET_BYTES = 32
BATCH_BYTES = 4 * copies.CHUNK_BYTES


def get_ready(call: frames.RollCall, reply: Reply, model: Path | None) -> frames.Ready:
    """It blocks. The secret is new and is never stored, so no pad can be used twice, whatever is restored."""
    secret = os.urandom(SECRET_BYTES)
    if not call.is_sum:
        return frames.Ready(call.attempt, secret, coding=_best_coding(reply, model) if call.may_code else None)
    if not model:
        raise TreecastError("it no longer has the round's model")
    if not (note := folder.read_note(reply.path)) or note.notice != reply.notice:
        raise TreecastError(REPLACED)
    return frames.Ready(call.attempt, secret, note.survey, note.layout if call.with_layout else b"")


def _best_coding(reply: Reply, model: Path | None) -> Coding | None:
    bases = {reply.notice.model: Packed(OnDisk(model), model.stat().st_size)} if model and model.is_file() else {}
    with folder.opened(reply.path) as fd:
        options = alignment.options(Packed(OpenFile(fd), reply.notice.size), bases)
    return options[0].coding if options else None


class SumReader:
    def __init__(self, encoder: Encoder, job: Job) -> None:
        self._encoder, self._attempt = encoder, job.order.attempt
        self._job: Job | None = job

    async def read(self) -> list[bytes]:
        request, self._job = Request(self._attempt, self._job), None
        if (batch := await self._encoder.ask(request)).failure:
            raise TreecastError(batch.failure)
        return batch.addends

    def close(self) -> None:
        self._encoder.ask(Request(self._attempt, is_end=True))


@dataclass
class CopyReader:
    reply: Reply
    model: Path | None
    coding: Coding | None
    offset: int

    async def read(self) -> list[bytes]:
        return await asyncio.to_thread(self._read)

    def _read(self) -> list[bytes]:
        size, model = self.reply.notice.size, OnDisk(self.model) if self.model else None
        starts = range(self.offset, min(size, self.offset + BATCH_BYTES), copies.CHUNK_BYTES)
        self.offset += BATCH_BYTES
        with folder.opened(self.reply.path) as fd:
            chunks = [os.pread(fd, min(copies.CHUNK_BYTES, size - start), start) for start in starts]
        return [copies.encode(chunk, start, self.coding, model) for chunk, start in zip(chunks, starts, strict=True)]

    def close(self) -> None:
        pass
