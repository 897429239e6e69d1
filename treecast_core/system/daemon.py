"""Runs a service: logs, signals and systemd's notifications."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from treecast_core.system.libc import share_one_heap

log = logging.getLogger(__name__)


T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Job = Coroutine[Any, Any, None]


def run(service: Callable[[], Job]) -> None:
    """Runs until SIGTERM or SIGINT."""
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=f"{stamp}%(levelname)s %(message)s")
    share_one_heap()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main() -> None:
        task = asyncio.create_task(service())
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
        _feed_watchdog()
        with suppress(asyncio.CancelledError):
            await task
        log.info("Stopped")

    try:
        asyncio.run(main())
    except ExceptionGroup as group:  # Task groups wrap an error, and those that we expect need no traceback.
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


def notify(state: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            sock.sendto(state.encode(), "\0" + path[1:] if path.startswith("@") else path)


def _feed_watchdog() -> None:
    if microseconds := int(os.environ.get("WATCHDOG_USEC", 0)):
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(microseconds / 3e6, _feed_watchdog)


def now() -> float:
    """The loop's monotonic clock, which a simulation can replace."""
    return asyncio.get_running_loop().time()


async def wait_for(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits for the event or the time, whichever is first. Returns whether the event was set, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


async def in_thread(job: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """If it is cancelled, it first waits for the job, so that the caller may then close what the job was using."""
    running = asyncio.get_running_loop().run_in_executor(None, job, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
