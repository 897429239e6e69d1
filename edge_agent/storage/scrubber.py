"""Finds stored models that were deleted, edited or have rotted."""

import asyncio
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from edge_agent.storage.layout import ModelFolder, Seal, model_folders
from edge_agent.storage.store import Store, StoredModel
from treecast_core.errors import is_shortage
from treecast_core.relay.content.folders import manifest_of
from treecast_core.relay.content.sources import is_damaged
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.disk import Disk

LOOK_SECONDS = 10
ENTRIES_PER_LOOK = 1000  # A larger folder is looked at less often, so that an idle device stays idle.
HASH_POLL_SECONDS = 60
HASH_SECONDS = 24 * 3600
FIRST_HASH_SECONDS = 600  # After a start, so that a device that never stays up for a day is covered too.


class Scrubber:
    """Compares each model with its seal every few seconds, and hashes it once a day."""

    def __init__(
        self,
        stores: Callable[[], list[Store]],
        disk: Disk,
        on_damaged: Callable[[ModelFolder], None],
        on_pruned: Callable[[], None],
    ) -> None:
        self._stores, self._disk, self._on_damaged, self._on_pruned = stores, disk, on_damaged, on_pruned
        self._hash_at: dict[ModelFolder, float] = {}
        self._suspected: set[bytes] = set()
        self._hash_due = asyncio.Event()

    def _models(self) -> list[tuple[Store, StoredModel]]:
        return [(store, model) for store in self._stores() for model in store.models]

    async def scan(self, store: Store) -> None:
        """Puts the models that are on disk into the store."""
        for folder in model_folders(store.folder, store.channel):
            if seal := await asyncio.to_thread(_unless_damaged, folder.find_model):
                self._hash_at[folder] = now() + FIRST_HASH_SECONDS
                await self._disk.run(store.add, folder, seal)
            elif (broken := folder.read_seal()) and os.path.lexists(folder.path / broken.name):
                self._on_damaged(folder)
        await self._disk.run(store.point_current)

    def suspect(self, sha256: bytes) -> None:
        """Hashes this model now, unless that was already asked in this round."""
        if sha256 in self._suspected:
            return
        self._suspected.add(sha256)
        for _, model in self._models():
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
        for turn in itertools.count():
            await asyncio.sleep(LOOK_SECONDS)
            due = [each for each in self._models() if turn % (1 + each[1].seal.entries // ENTRIES_PER_LOOK) == 0]
            with suppress(OSError):  # We are short of something for now.
                for store, model in await self._disk.run(_touched, due):
                    await self._verify(store, model)
            for store in self._stores():
                with suppress(OSError):  # A transfer reports a disk that cannot be written.
                    if len(store.models) > store.keep and await self._disk.run(store.prune):
                        self._on_pruned()  # A program has let go of an old model.

    async def _hash_when_due(self) -> None:
        while True:
            await wait_for(self._hash_due, HASH_POLL_SECONDS)
            models = self._models()
            self._hash_at = {each.folder: self._hash_at.get(each.folder, now() + HASH_SECONDS) for _, each in models}
            for store, model in models:
                if now() >= self._hash_at[model.folder]:
                    with suppress(OSError):  # We are short of something for now, so it stays due.
                        await self._verify(store, model)
                        self._hash_at[model.folder] = now() + HASH_SECONDS

    async def _verify(self, store: Store, model: StoredModel) -> None:
        seal = await self._disk.run(_look_at, model)
        if not seal or seal.size != model.seal.size or await asyncio.to_thread(has_rotted, model.path, model.sha256):
            seal = None
        if model not in store.models:  # It was replaced or pruned meanwhile.
            return
        if seal:
            await self._disk.run(store.reseal, model, seal)
        else:
            self._on_damaged(model.folder)


def has_rotted(model: Path, sha256: bytes) -> bool:
    return is_damaged(model, sha256, partial(manifest_of, model))


def _touched(models: list[tuple[Store, StoredModel]]) -> list[tuple[Store, StoredModel]]:
    return [(store, model) for store, model in models if _look_at(model) != model.seal]


def _look_at(model: StoredModel) -> Seal | None:
    return _unless_damaged(partial(Seal.of, model.path))


def _unless_damaged(find_seal: Callable[[], Seal | None]) -> Seal | None:
    """A model that cannot be read is as bad as one that has changed."""
    try:
        return find_seal()
    except OSError as error:
        if is_shortage(error):
            raise
        return None
