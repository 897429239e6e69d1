"""A thread for small jobs that come by the thousand.

`asyncio.to_thread` takes two futures, a task's wake-up and three turns of the loop for each job. This takes one turn.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Worker(Protocol):
    def submit(self, job: Callable[[], T], on_done: Callable[[T], None]) -> None:
        """Jobs run in order, and must not raise. `on_done` is called on the loop."""


class WorkerThread:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], T], on_done: Callable[[T], None]) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        self._jobs.put((job, on_done))

    def _work(self) -> None:
        while True:
            job, on_done = self._jobs.get()
            result = job()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(on_done, result)
            del job, on_done, result  # An idle worker must keep no download alive.
