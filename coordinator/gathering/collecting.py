"""`collect`: each reply comes straight from its device, and is passed on to the caller as it arrives."""

from collections.abc import Callable

from coordinator.control import Gather, Piece, part_name
from coordinator.gathering.attempt import Attempt
from coordinator.gathering.method import Notices, Send, counted
from coordinator.replies.roster import Setback
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Coding
from treecast_core.relay.content.sources import Source
from treecast_core.relay.summing import copies
from treecast_core.relay.wire import frames
from treecast_core.system.daemon import in_thread


class Collecting:
    largest_group = 1
    where = "in the folder that was given"

    def __init__(self, request: Gather, model: Source | None, may_code: Callable[[str], bool], send: Send) -> None:
        self._model, self._may_code, self._send = model, may_code, send
        self._held, self._room = dict(request.held), request.room
        self._admitted: set[str] = set()
        self._damaged: set[str] = set()  # A base may be the cause, so these go on with no coding.

    def review(self, notices: Notices) -> bool:
        return False

    def objection(self, notice: frames.Notice) -> str:
        return ""

    def wire_bytes(self, notice: frames.Notice) -> float:
        return notice.size

    def reserve(self, notices: Notices) -> bool:
        ((name, notice),) = notices.items()
        if name not in self._admitted:
            if (needed := notice.size - self._held.get(_part_of(name, notice), 0)) > max(0, self._room):
                return False
            self._room -= needed
            self._admitted.add(name)
        return True

    async def carry(self, attempt: Attempt, notices: Notices) -> None:
        ((name, notice),) = notices.items()
        part, codings = _part_of(name, notice), list[Coding | None]()
        if (offset := self._held.get(part, 0)) >= notice.size:
            return
        may_code = self._may_code(name) and name not in self._damaged
        call = frames.RollCall(0, notice.round, is_sum=False, may_code=may_code, has_base=self._model is not None)
        await attempt.call_roll(call, lambda _name, ready: codings.append(ready.coding))
        order = frames.Order(0, (), -((offset - notice.size) // copies.CHUNK_BYTES), copies.CHUNK_BYTES, offset=offset)
        async for batch in attempt.chunks(order):
            try:
                data = await in_thread(self._decode, batch, offset, notice.size, codings[0])
            except Untrusted as error:
                self._damaged.add(name)
                raise Setback(f"what it sent was damaged: {error}") from None
            await self._send(Piece(part, offset, data))
            offset = self._held[part] = offset + len(data)

    def _decode(self, batch: list[list[bytes]], offset: int, size: int, how: Coding | None) -> bytes:
        starts = range(offset, size, copies.CHUNK_BYTES)
        return b"".join(
            copies.decode(data, start, min(copies.CHUNK_BYTES, size - start), how, self._model)
            for (data,), start in zip(batch, starts, strict=False)
        )

    async def settle(self, attempt: Attempt, notices: Notices, *, counts: bool) -> None:
        for name, notice in notices.items() if counts else ():
            await self._send(counted(name, notice))

    async def finish(self, notices: Notices) -> None:
        pass


def _part_of(name: str, notice: frames.Notice) -> str:
    return part_name(counted(name, notice).file_name, notice.sha256)
