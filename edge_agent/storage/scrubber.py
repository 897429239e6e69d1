"""Finds stored models that were deleted, edited or have rotted."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from edge_agent.storage.layout import ModelFolder, Seal, model_folders
from edge_agent.storage.store import Store
from treecast_core.errors import is_shortage
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.hashing import is_damaged

LOOK_SECONDS = 10
HASH_SECONDS = 24 * 3600
FIRST_HASH_SECONDS = 600  # After a start, so that a device that never stays up for a day is covered too.


class Scrubber:
    """Compares each model with its seal every few seconds, and hashes it once a day."""

    def __init__(
        self, store: Store, disk: Disk, on_damaged: Callable[[ModelFolder], None], on_pruned: Callable[[], None]
    ) -> None:
        self._store, self._disk, self._on_damaged, self._on_pruned = store, disk, on_damaged, on_pruned
        self._hash_at: dict[ModelFolder, float] = {}
        self._doubted: set[bytes] = set()
        self._woken = asyncio.Event()

    async def take_stock(self) -> None:
        """Puts the models that are on disk into the store."""
        for folder in model_folders(self._store.folder):
            if seal := await asyncio.to_thread(_find_model, folder):
                self._hash_at[folder] = now() + FIRST_HASH_SECONDS
                await self._disk.run(self._store.add, folder, seal)
            elif (broken := folder.read_seal()) and (folder.path / broken.name).exists():
                self._on_damaged(folder)

    def doubt(self, sha256: bytes) -> None:
        """Hashes this model now, unless that was already asked in this round."""
        if sha256 not in self._doubted:
            self._doubted.add(sha256)
            self._hash_at |= {model.folder: now() for model in self._store.models if model.sha256 == sha256}
            self._woken.set()

    def start_round(self) -> None:
        self._doubted.clear()

    async def run(self) -> None:
        while True:
            await wait_for(self._woken, LOOK_SECONDS)
            with suppress(OSError):  # A transfer reports a disk that cannot be used.
                await self._look()
                if await self._disk.run(self._store.prune):  # A program may have let go of an old model.
                    self._on_pruned()

    async def _look(self) -> None:
        models = self._store.models
        self._hash_at = {model.folder: self._hash_at.get(model.folder, now() + HASH_SECONDS) for model in models}
        for model in models:
            seal = await self._disk.run(Seal.of, model.path)
            if seal == model.seal and now() < self._hash_at[model.folder]:
                continue
            self._hash_at[model.folder] = now() + HASH_SECONDS
            is_whole = seal is not None and not await asyncio.to_thread(is_damaged, model.path, model.sha256)
            if model not in self._store.models:  # It was replaced or pruned meanwhile.
                continue
            if seal and is_whole:
                await self._disk.run(self._store.add, model.folder, seal)
            else:
                self._on_damaged(model.folder)


def _find_model(folder: ModelFolder) -> Seal | None:
    try:
        return folder.find_model()
    except OSError as error:
        if is_shortage(error):
            raise
        return None
