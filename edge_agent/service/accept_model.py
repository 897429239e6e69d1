"""Runs the user's `accept_model` command on a model that is not yet shown."""

import asyncio

from edge_agent.service.output import Output
from edge_agent.service.runner import fill_in, run_command, with_ending
from edge_agent.storage.layout import Seal
from edge_agent.storage.models import Model
from edge_agent.storage.scrubber import has_rotted


class AcceptModel:
    """One model is tried at a time, over all channels, since a small device has memory for no more."""

    def __init__(self, words: list[str], seconds: float) -> None:
        self._words, self._seconds, self._turn = words, seconds, asyncio.Lock()

    async def objection_to(self, model: Model) -> str:
        """Nothing, if the command accepts it."""
        async with self._turn:
            before = await asyncio.to_thread(Seal.of, model.path)
            if failure := await self._run(model):
                return failure
            return "" if await asyncio.to_thread(_is_intact, model, before) else "the model changed while it ran"

    async def _run(self, model: Model) -> str:
        output = Output()
        try:
            async with asyncio.timeout(self._seconds):
                return await run_command(*fill_in(self._words, model), output, own_group=True)
        except TimeoutError:
            return with_ending(f"it ran past its time limit (accept_timeout: {self._seconds:g} s)", output)


def _is_intact(model: Model, before: Seal | None) -> bool:
    after = Seal.of(model.path)
    return after is not None and (after == before or not has_rotted(model.path, bytes.fromhex(model.sha256)))
