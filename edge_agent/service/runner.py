"""Runs one of the user's commands to its end."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from treecast_core.errors import reason

SERVICE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
STOP_SECONDS = 1.0


async def run_command(words: Sequence[str], variables: Mapping[str, str]) -> str:
    """Returns why it failed, or nothing. Cancelling it stops the command."""
    environment = {name: value for name, value in os.environ.items() if name not in SERVICE_VARIABLES} | {**variables}
    try:
        process = await asyncio.create_subprocess_exec(*words, stdin=asyncio.subprocess.DEVNULL, env=environment)
    except (OSError, ValueError) as error:
        return f"cannot start {words[0]}: {reason(error)}"
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            process.terminate()
        raise
    if status in (-signal.SIGTERM, -signal.SIGINT):
        await asyncio.sleep(STOP_SECONDS)  # If the same signal is stopping us, the command was cut short, not failed.
    return f"{words[0]} ended with status {status}" if status else ""
