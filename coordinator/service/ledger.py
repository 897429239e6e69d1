"""Writes the service's state to the registry, off the loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import TypeVar

from msgspec import msgpack

from coordinator.fleet.fleet import Fleet
from coordinator.records import ErrorRecord
from coordinator.registry import Changes, Registry
from coordinator.rounds.round import Round
from treecast_core.errors import TreecastError
from treecast_core.system.daemon import wait_for

log = logging.getLogger(__name__)

SAVE_DELAY_SECONDS = 1.0
MAX_UNSAVED_ERRORS = 50_000

T = TypeVar("T")


class Ledger:
    def __init__(self, registry: Registry, disk: Executor, fleet: Fleet) -> None:
        self.registry = registry
        self._disk, self._fleet = disk, fleet
        self._rounds: dict[int, Round] = {}
        self._errors: list[ErrorRecord] = []
        self._dirty = asyncio.Event()

    async def on_disk(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, job)

    def save_soon(self, rounds: Iterable[Round] = ()) -> None:
        self._rounds.update((live.number, live) for live in rounds)
        self._dirty.set()

    def add_error(self, error: ErrorRecord) -> None:
        if len(self._errors) < MAX_UNSAVED_ERRORS:  # Beyond that it stays unconfirmed, and its device keeps it.
            self._errors.append(error)
        self._dirty.set()

    async def save(self) -> None:
        """Commits all that has changed, or keeps it for the next try."""
        fleet = self._fleet
        fleet.totals.last_active = time.time()
        devices, rounds, errors = fleet.unsaved, self._rounds, self._errors
        fleet.unsaved, self._rounds, self._errors = {}, {}, []
        changes = Changes(msgpack.encode(fleet.totals), errors=errors)
        changes.facts = [(msgpack.encode(device.facts), name) for name, device in devices.items()]
        for live in rounds.values():
            if not live.is_saved:
                changes.rounds.append((live.number, msgpack.encode(live.record), live.hashes))
            changes.outcomes += [(live.number, name, msgpack.encode(live.outcomes[name])) for name in live.unsaved]
            live.is_saved, live.unsaved = True, set()
        try:
            await self.on_disk(lambda: self.registry.commit(changes))
        except TreecastError:
            fleet.unsaved, self._rounds, self._errors = (
                devices | fleet.unsaved,
                rounds | self._rounds,
                errors + self._errors,
            )
            for live in rounds.values():
                live.is_saved, live.unsaved = False, set(live.outcomes)
            raise
        for error in errors:
            facts = fleet.devices[error.device].facts
            facts.errors_seen = max(facts.errors_seen, error.sequence)

    async def save_forever(self) -> None:
        try:
            while True:
                await wait_for(self._dirty, None)
                await asyncio.sleep(SAVE_DELAY_SECONDS)
                try:
                    await self.save()
                except TreecastError as error:
                    log.error("%s", error)
                    self._dirty.set()
        except asyncio.CancelledError:
            await self.save()
            raise
