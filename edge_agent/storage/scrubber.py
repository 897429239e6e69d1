"""Finds stored models that were deleted, edited or have rotted."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from edge_agent.storage.layout import ModelFolder, Seal, model_folders
from edge_agent.storage.store import Store, StoredModel
from treecast_core.errors import is_shortage
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.hashing import is_damaged

LOOK_SECONDS = 10
HASH_POLL_SECONDS = 60
HASH_SECONDS = 24 * 3600
FIRST_HASH_SECONDS = 600  # After a start, so that a device that never stays up for a day is covered too.


class Scrubber:
    """Compares each model with its seal every few seconds, and hashes it once a day."""

    def __init__(
        self, store: Store, disk: Disk, on_damaged: Callable[[ModelFolder], None], on_pruned: Callable[[], None]
    ) -> None:
        self._store, self._disk, self._on_damaged, self._on_pruned = store, disk, on_damaged, on_pruned
        self._hash_at: dict[ModelFolder, float] = {}
        self._suspected: set[bytes] = set()
        self._hash_due = asyncio.Event()

    async def scan(self) -> None:
        """Puts the models that are on disk into the store."""
        for folder in model_folders(self._store.folder):
            if seal := await asyncio.to_thread(_unless_damaged, folder.find_model):
                self._hash_at[folder] = now() + FIRST_HASH_SECONDS
                await self._disk.run(self._store.add, folder, seal)
            elif (broken := folder.read_seal()) and os.path.lexists(folder.path / broken.name):
                self._on_damaged(folder)

    def suspect(self, sha256: bytes) -> None:
        """Hashes this model now, unless that was already asked in this round."""
        if sha256 in self._suspected:
            return
        self._suspected.add(sha256)
        for model in self._store.models:
            if model.sha256 == sha256:
                self._hash_at[model.folder] = now()
                self._hash_due.set()

    def start_round(self) -> None:
        self._suspected.clear()

    async def run(self) -> None:
        """Hashing a large model takes minutes, so the seals are watched beside it."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_seals())
            tasks.create_task(self._hash_when_due())

    async def _watch_seals(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for model in self._store.models:
                with suppress(OSError):  # We are short of something for now.
                    if await self._look_at(model) != model.seal:
                        await self._verify(model)
            with suppress(OSError):  # A transfer reports a disk that cannot be written.
                if await self._disk.run(self._store.prune):  # A program may have let go of an old model.
                    self._on_pruned()

    async def _hash_when_due(self) -> None:
        while True:
            await wait_for(self._hash_due, HASH_POLL_SECONDS)
            models = self._store.models
            self._hash_at = {model.folder: self._hash_at.get(model.folder, now() + HASH_SECONDS) for model in models}
            for model in models:
                if now() >= self._hash_at[model.folder]:
                    with suppress(OSError):  # We are short of something for now, so it stays due.
                        await self._verify(model)
                        self._hash_at[model.folder] = now() + HASH_SECONDS

    async def _look_at(self, model: StoredModel) -> Seal | None:
        return await self._disk.run(_unless_damaged, lambda: Seal.of(model.path))

    async def _verify(self, model: StoredModel) -> None:
        seal = await self._look_at(model)
        if not seal or seal.size != model.seal.size or await asyncio.to_thread(is_damaged, model.path, model.sha256):
            seal = None
        if model not in self._store.models:  # It was replaced or pruned meanwhile.
            return
        if seal:
            await self._disk.run(self._store.add, model.folder, seal)
        else:
            self._on_damaged(model.folder)


def _unless_damaged(find_seal: Callable[[], Seal | None]) -> Seal | None:
    """A model that cannot be read is as bad as one that has changed."""
    try:
        return find_seal()
    except OSError as error:
        if is_shortage(error):
            raise
        return None
