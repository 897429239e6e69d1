"""One thread for a disk's work, so that it happens in order and never holds up the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Disk(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(max_workers=1)

    def run(self, job: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T]:
        """The job takes its turn from this call on, awaited or not. Cancelling drops it only if it has not begun."""
        return asyncio.get_running_loop().run_in_executor(self, job, *arguments)
