"""Runs the user's `on_model` command."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from edge_agent.storage.models import Model
from treecast_core.errors import reason
from treecast_core.protocol.messages import Kind
from treecast_core.system.daemon import wait_for

if TYPE_CHECKING:
    from edge_agent.service.agent import Agent

SERVICE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
STOP_SECONDS = 1.0


async def run_for_each_model(words: list[str], agent: "Agent", new_model: asyncio.Event) -> None:
    """One at a time, and in order. On the first start, only for the newest."""
    store, state = agent.store, agent.memory.state
    while True:
        due = [model for model in store.held if model.round > state.command_round]
        if not due:
            await wait_for(new_model, None)
            continue
        model = store.in_use = due[-1] if state.command_round else due[0]
        if failure := await _run(words, model):
            agent.report_in(model.round, Kind.COMMAND, None, None, failure)
        state.command_round, store.in_use = model.round, None
        agent.memory.save_soon()
        with suppress(OSError):
            await agent.memory.save(agent.disk)


async def _run(words: list[str], model: Model) -> str:
    """Returns why it failed, or nothing. Each word stays one argument, whatever the model is called."""
    values = {"path": str(model.path), "round": str(model.round), "sha256": model.sha256}
    arguments = [re.sub(r"\{(path|round|sha256)\}", lambda found: values[found[1]], word) for word in words]
    environment = {name: value for name, value in os.environ.items() if name not in SERVICE_VARIABLES}
    environment |= {
        "TREECAST_MODEL": values["path"],
        "TREECAST_ROUND": values["round"],
        "TREECAST_SHA256": model.sha256,
    }
    try:
        process = await asyncio.create_subprocess_exec(*arguments, stdin=asyncio.subprocess.DEVNULL, env=environment)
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
