"""Runs the user's `on_model` command for each new model."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from edge_agent.service.output import Output
from edge_agent.service.runner import fill_in, run_command, with_ending
from edge_agent.storage.models import Model, hold
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import Store, StoredModel
from treecast_core.errors import reason
from treecast_core.protocol.messages import Kind
from treecast_core.relay.events import Fault
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk

OVERDUE_SECONDS = 2  # A model that has waited for less than this is no trouble.
RETRY_SECONDS = 5


class OnModel:
    """It runs for one of its channel's models at a time, in order. On the first start, it runs only for the newest."""

    def __init__(
        self, words: list[str], store: Store, state_file: StateFile, disk: Disk, emit: Callable[[Fault | None], None]
    ) -> None:
        """`emit` is called whenever the state's `command_trouble` changes, with the fault if there is one."""
        self._words, self._store, self._state_file, self._disk, self._emit = words, store, state_file, disk, emit
        self._new_model = asyncio.Event()

    def on_new_model(self) -> None:
        self._new_model.set()

    async def run(self) -> None:
        while True:
            last_round = self._state_file.channel(self._store.channel).command_round
            if not (due := self._newer_than(last_round)):
                await wait_for(self._new_model, None)
            elif model := await self._hold(due[-1] if last_round else due[0]):
                await self._run_for(model)
                model.release()
            else:  # It is damaged, and about to be mended.
                await wait_for(self._new_model, RETRY_SECONDS)

    def _newer_than(self, round_number: int) -> list[StoredModel]:
        return [model for model in self._store.models if model.round > round_number]

    async def _hold(self, model: StoredModel) -> Model | None:
        with suppress(OSError):
            return await asyncio.to_thread(hold, model.folder)
        return None

    async def _run_for(self, model: Model) -> None:
        try:
            output = Output()
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch_for_waiting_models(model, output))
                failure = await run_command(*fill_in(self._words, model), output)
                watching.cancel()
        except* OSError as errors:  # We are out of open files, most likely.
            failure = f"cannot start {self._words[0]}: {reason(errors.exceptions[0])}"
        self._state_file.update_channel(model.channel, command_round=model.round)
        if failure:
            fault = Fault(model.round, Kind.COMMAND, failure)
            self._set_trouble(f"on_model failed: in round {model.round}, {failure}", fault)
        else:
            self._set_trouble("")
        with suppress(OSError):
            await self._state_file.save(self._disk)

    async def _watch_for_waiting_models(self, running: Model, output: Output) -> None:
        while True:
            while not self._newer_than(running.round):
                await wait_for(self._new_model, None)
            await asyncio.sleep(OVERDUE_SECONDS)
            if waiting := self._newer_than(running.round):
                trouble = (
                    f"on_model is slow: round {waiting[0].round} waits, and it still runs for round {running.round}"
                )
                self._set_trouble(with_ending(trouble, output))
            await wait_for(self._new_model, None)

    def _set_trouble(self, trouble: str, fault: Fault | None = None) -> None:
        if trouble != self._state_file.channel(self._store.channel).command_trouble:
            self._state_file.update_channel(self._store.channel, command_trouble=trouble)
            self._emit(fault)
