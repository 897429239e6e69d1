"""Runs the user's `on_model` command."""

import asyncio
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from edge_agent.service.runner import run_command
from edge_agent.storage.models import Model
from treecast_core.protocol.messages import Kind
from treecast_core.system.daemon import wait_for

if TYPE_CHECKING:
    from edge_agent.service.agent import Agent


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
    variables = {"TREECAST_MODEL": values["path"], "TREECAST_ROUND": values["round"], "TREECAST_SHA256": model.sha256}
    return await run_command(arguments, variables)
