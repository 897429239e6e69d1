"""Starts the encoder when it is needed, and ends it soon after."""

import asyncio
import math
import os
import socket
import sys
from collections import deque
from contextlib import closing, suppress

import msgspec

from edge_agent.replies.jobs import MAX_MESSAGE_BYTES, Batch, Request
from treecast_core.errors import Untrusted
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.framing import framed, read_message

WARM_SECONDS = 60  # Loading NumPy takes a small device longer than a small reply takes to travel.
LINGER_SECONDS = 10


class EncoderProcess:
    def __init__(self) -> None:
        self._unsent: list[Request] = []
        self._answers: deque[asyncio.Future[Batch]] = deque()
        self._jobs: set[int] = set()
        self._needed_until, self._asked_at = 0.0, -math.inf
        self._woken = asyncio.Event()

    def warm_up(self) -> None:
        self._needed_until = now() + WARM_SECONDS
        self._woken.set()

    def on_new_round(self) -> None:
        if now() < self._asked_at + LINGER_SECONDS:
            self.warm_up()

    def ask(self, request: Request) -> asyncio.Future[Batch]:
        self._jobs = self._jobs - {request.attempt} if request.is_end else self._jobs | {request.attempt}
        self._unsent.append(request)
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._needed_until, self._asked_at = now() + LINGER_SECONDS, now()
        self._woken.set()
        return answer

    async def run(self) -> None:
        while True:
            await self._woken.wait()
            try:
                await self._run_process()
            except* (OSError, EOFError, Untrusted, msgspec.DecodeError):
                self._unsent.clear()
                self._woken.clear()
                while self._answers:
                    self._answer(Batch(failure="its encoder has failed; the agent's log may tell why"))

    async def _run_process(self) -> None:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_MESSAGE_BYTES)
        with closing(writer), theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-Pm", "edge_agent.replies.encoder"),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the agent, which then ends it.
            )
            theirs.close()
            try:
                async with asyncio.TaskGroup() as tasks:
                    reading = tasks.create_task(self._read_answers(reader))
                    await self._send_requests(writer)
                    reading.cancel()
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _send_requests(self, writer: asyncio.StreamWriter) -> None:
        while self._jobs or self._answers or now() < self._needed_until:
            await wait_for(self._woken, LINGER_SECONDS / 10)
            while self._unsent:
                writer.write(framed(msgspec.msgpack.encode(self._unsent.pop(0))))

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        while True:
            self._answer(msgspec.msgpack.decode(await read_message(reader, MAX_MESSAGE_BYTES), type=Batch))

    def _answer(self, batch: Batch) -> None:
        if not (answer := self._answers.popleft()).cancelled():
            answer.set_result(batch)
