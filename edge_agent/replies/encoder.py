"""Turns replies into padded addends. It needs NumPy, so it is a process of its own, which ends with its input."""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from edge_agent.replies import folder
from edge_agent.replies.jobs import BATCH_BYTES, REPLACED, Batch, Job, Request
from treecast_core.arrays import pads, replies, scale, tensors
from treecast_core.errors import Untrusted, reason
from treecast_core.relay.content import folders, sources
from treecast_core.system.framing import framed, read_block
from treecast_core.system.libc import reuse_freed_memory


class Jobs:
    def __init__(self) -> None:
        self._batches: dict[int, Iterator[list[bytes]]] = {}

    def answer(self, request: Request) -> Batch:
        if request.job:
            self._batches[request.attempt] = _batches(request.job)
        if request.is_end or request.attempt not in self._batches:
            self._batches.pop(request.attempt, None)
            return Batch(failure="its encoder was restarted")
        try:
            return Batch(next(self._batches[request.attempt]))
        except (OSError, Untrusted) as error:
            return Batch(failure=f"it cannot read its reply: {reason(error)}")
        except (ValueError, LookupError, StopIteration):
            return Batch(failure="its reply does not match its own description")


def _batches(job: Job) -> Iterator[list[bytes]]:
    path, model_path, order = Path(os.fsdecode(job.reply)), Path(os.fsdecode(job.model)), job.order
    if not (note := folder.read_note(path)) or note.notice != job.notice:
        raise Untrusted(REPLACED)
    model = tensors.model_index(sources.OnDisk(model_path), folders.manifest_of(model_path))
    with folder.opened(path) as fd:
        reply, rows = tensors.read_index(sources.OpenFile(fd)), np.frombuffer(order.scale, scale.SCALE)
        stream = replies.stream(
            reply, model, note.checksums, note.notice.weight, rows, is_stochastic=order.is_stochastic
        )
        addends = pads.addends(stream, order.chunk_size, job.secret)
        while batch := list(islice(addends, max(1, BATCH_BYTES // order.chunk_size))):
            yield batch


def main() -> None:
    reuse_freed_memory()
    jobs, requests, answers = Jobs(), sys.stdin.buffer, sys.stdout.buffer
    while request := read_block(requests.read):
        data = msgspec.msgpack.encode(jobs.answer(msgspec.msgpack.decode(request, type=Request)))
        answers.write(framed(data))
        answers.flush()


if __name__ == "__main__":
    main()
