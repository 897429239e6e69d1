"""Keeps one channel's models on disk. One appears in `models/` only whole, by a rename.

Every method that changes something blocks, and must run on the disk's one thread.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from edge_agent.storage.incoming import Incoming
from edge_agent.storage.layout import (
    CURRENT_FOLDER,
    MODELS_FOLDER,
    SEALS_FOLDER,
    ModelFolder,
    Seal,
    model_folders,
)
from treecast_core.errors import is_disk_full, reason
from treecast_core.protocol.messages import RoundConfig
from treecast_core.protocol.names import MANIFEST_FILE, METADATA_FILE
from treecast_core.relay.content.manifest import EntryKind, Manifest
from treecast_core.system.files import SHARED, SHARED_FOLDER, remove, set_mode, sync, write_atomically

SLACK_BYTES = 1 << 20  # A disk may be full although it counts this much as free.
MODES: dict[int, int] = {EntryKind.FOLDER: SHARED_FOLDER, EntryKind.FILE: 0o440, EntryKind.EXECUTABLE: 0o550}


@dataclass(frozen=True)
class StoredModel:
    folder: ModelFolder
    seal: Seal

    @property
    def round(self) -> int:
        return self.folder.round

    @property
    def sha256(self) -> bytes:
        return self.folder.sha256

    @property
    def path(self) -> Path:
        return self.folder.path / self.seal.name


class Store:
    def __init__(self, folder: Path, channel: str, keep: int) -> None:
        self.models: list[StoredModel] = []  # The verified ones, newest first. It is replaced, never changed in place.
        self.folder, self.channel, self.keep = folder, channel, keep
        self.incoming = Incoming(folder, channel)

    def find(self, sha256: bytes) -> StoredModel | None:
        return next((model for model in self.models if model.sha256 == sha256), None)

    def folder_of(self, config: RoundConfig) -> ModelFolder:
        return ModelFolder(self.folder, self.channel, config.round, config.sha256)

    def add(self, folder: ModelFolder, seal: Seal) -> None:
        """Takes in a file or folder that had the model's bytes when it looked as `seal` says."""
        others = [model for model in self.models if model.folder != folder]
        self.models = sorted([*others, StoredModel(folder, seal)], key=lambda model: -model.round)
        if folder.read_seal() != seal:
            with suppress(OSError):  # A seal that is lost or torn costs readers only a hash, so it needs no sync.
                for path in (folder.seal_path.parent, folder.path):
                    self._make_group_folder(path)
                folder.seal_path.write_bytes(seal.encode())
                set_mode(folder.seal_path, SHARED)
        self.point_current()

    def reseal(self, model: StoredModel, seal: Seal) -> None:
        if model in self.models:  # It may have been deleted since it was hashed.
            self.add(model.folder, seal)

    def point_current(self) -> None:
        """`current/CHANNEL` leads to the newest model. The link is relative, so the agent's folder can move."""
        link = self.folder / CURRENT_FOLDER / self.channel
        with suppress(OSError):  # Not every disk has links.
            if not self.models:
                link.unlink(missing_ok=True)
                return
            target = ".." / self.models[0].path.relative_to(self.folder)
            if not link.is_symlink() or link.readlink() != target:
                self._make_group_folder(link.parent)
                (scratch := link.with_name(f".new-{self.channel}")).unlink(missing_ok=True)
                scratch.symlink_to(target)
                scratch.replace(link)

    def _make_group_folder(self, path: Path) -> None:
        """The umask must not keep the agent's group from its models, nor may one that was in force earlier."""
        if path.parent != self.folder:
            self._make_group_folder(path.parent)
        path.mkdir(SHARED_FOLDER, exist_ok=True)
        if (mode := stat.S_IMODE(path.stat().st_mode)) & SHARED_FOLDER != SHARED_FOLDER:
            set_mode(path, mode | SHARED_FOLDER)

    # A model's way in

    def reserve(self, config: RoundConfig) -> tuple[Path, bool]:
        """Where the round's chunks go, and whether some of them may be there already."""
        self._make_group_folder(self.folder / MODELS_FOLDER)
        twin = self.find(config.sha256)
        with self._resealing(config.sha256):
            return self.incoming.reserve(config, twin.path if twin else None)

    def put_on_trial(self, config: RoundConfig, manifest: Manifest | None, verified: Path) -> Path:
        with self._resealing(config.sha256):
            path = self._place(config, manifest, verified, self.incoming.trial(config.sha256))
        with suppress(OSError):
            self.incoming.clear(keep=path.parent)
        return path

    def commit(self, config: RoundConfig, manifest: Manifest | None, verified: Path) -> Path:
        """Shows a flushed and verified file or folder as this round's model."""
        folder = self.folder_of(config)
        if verified == folder.path / config.name:
            if folder.read_metadata() != config.metadata:
                write_atomically(folder.path / METADATA_FILE, config.metadata, SHARED)
            return verified
        self._make_group_folder(folder.path)
        # Readers wait until it has its seal, or they would have to hash it.
        with _locked(folder), self._resealing(config.sha256):
            path = self._place(config, manifest, verified, folder.path)
            if not self._seal(folder, path):
                raise FileNotFoundError(errno.ENOENT, "a part of it went missing")
        for each in (folder.path, *folder.path.parents[:2]):
            sync(each)
        with suppress(OSError):
            self.incoming.clear()
        return path

    def _place(self, config: RoundConfig, manifest: Manifest | None, verified: Path, home: Path) -> Path:
        """The rename comes last, so that whoever sees the model finds all that belongs to it."""
        self._make_group_folder(home)
        if config.metadata:
            write_atomically(home / METADATA_FILE, config.metadata, SHARED)
        set_mode(verified, MODES[EntryKind.FILE if manifest is None else EntryKind.FOLDER])
        if manifest is not None:
            top = os.fsencode(verified) + b"/"
            for entry in manifest:
                set_mode(top + entry.path, MODES[entry.kind])
            write_atomically(home / MANIFEST_FILE, manifest.compressed, SHARED)
            remove(home / config.name)
        return verified.rename(home / config.name)

    def _seal(self, folder: ModelFolder, path: Path) -> bool:
        if seal := Seal.of(path):
            self.add(folder, seal)
        return seal is not None

    @contextmanager
    def _resealing(self, sha256: bytes) -> Iterator[None]:
        """Rounds of one model share their files, and a change to a hard link would break the others' seals."""
        intact = [model for model in self.models if model.sha256 == sha256 and model.folder.is_unchanged(model.seal)]
        yield
        for model in intact:
            self._seal(model.folder, model.path)

    # A model's way out

    def withdraw(self, folder: ModelFolder, to_mend: bool) -> None:
        """Takes a damaged model out of sight, and leaves the user's files beside it.

        With `to_mend`, it becomes the partial model, so that only its damaged chunks are fetched again.
        """
        seal = next((model.seal for model in self.models if model.folder == folder), None) or folder.read_seal()
        self.models = [model for model in self.models if model.folder != folder]
        self.point_current()
        with suppress(OSError):  # On a disk that cannot be written, it is enough that we no longer claim to hold it.
            if seal and to_mend:
                self.incoming.salvage(folder.path / seal.name, folder.sha256)
            for name in (seal.name, MANIFEST_FILE, METADATA_FILE) if seal else ():
                remove(folder.path / name)
            if folder.path.exists():
                if _is_held(folder):  # The hold is on the folder, and must cover the mended model too.
                    return
                folder.path.rmdir()  # If users' files keep it there, the seal stays to tell that they are no model.
            folder.seal_path.unlink(missing_ok=True)

    def prune(self) -> bool:
        """Keeps the last few rounds, as many different models, and what is held. Returns whether any went."""
        if len(before := self.models) < self.keep:
            return False
        newest_of = {model.sha256: model for model in reversed(before)}
        different = sorted(newest_of.values(), key=lambda model: -model.round)
        self._delete_before(before[self.keep - 1].round, {model.folder for model in different[: self.keep]})
        return self.models != before

    def purge(self, last_round: int) -> bool:
        """Deletes the models up to that round. Returns whether all are gone: one that is held goes at a later try."""
        for model in self.models:
            if model.round <= last_round and _is_held(model.folder):  # No new reader takes it for a model.
                model.folder.seal_path.write_bytes(replace(model.seal, size=-1).encode())
        self.models = [model for model in self.models if model.round > last_round]
        self.point_current()
        return self._delete_before(last_round + 1, set())

    def remove_channel(self, last_round: int) -> bool:
        self.incoming.remove_channel()
        is_gone = self.purge(last_round)
        for parent in (MODELS_FOLDER, SEALS_FOLDER):
            with suppress(OSError):
                (self.folder / parent / self.channel).rmdir()
        return is_gone

    def _delete_before(self, round_number: int, kept: set[ModelFolder]) -> bool:
        """Returns whether nothing was held."""
        folders = model_folders(self.folder, self.channel)
        deleted = [self._delete(folder) for folder in folders if folder not in kept and folder.round < round_number]
        for orphan in set(model_folders(self.folder, self.channel, SEALS_FOLDER)) - set(folders):
            orphan.seal_path.unlink()
        return all(deleted)

    def make_room(self, error: OSError, size: int) -> bool:
        """Deletes the oldest model that can be spared, if that could cure the error. Returns whether it did."""
        free = free_bytes(self.folder)
        if not is_disk_full(error) or (error.errno == errno.ENOSPC and free >= size + SLACK_BYTES):
            return False  # What is full is another disk than the models'.
        spares = [model for model in self.models[1:] if not _is_held(model.folder)]
        sizes = {model.path.stat().st_ino: model.seal.size for model in spares}  # Hard links share their space.
        if free + sum(sizes.values()) < size:
            return False
        return any(self._delete(model.folder) for model in reversed(spares))

    def explain(self, error: OSError, size: int) -> str:
        """Why a model of this size could not be stored."""
        if not is_disk_full(error):
            return reason(error)
        text = f"the disk is full: the model needs {size / 1e6:.1f} MB, {free_bytes(self.folder) / 1e6:.1f} MB is free"
        held = [str(model.round) for model in self.models[1:] if _is_held(model.folder)]
        return text + (f"; programs still hold the models of rounds {', '.join(held[:10])}" if held else "")

    def _delete(self, folder: ModelFolder) -> bool:
        """A model's folder goes with it, or what users derive from each model would fill the disk."""
        with _locked(folder) as is_ours, self._resealing(folder.sha256):
            if is_ours:
                self.models = [model for model in self.models if model.folder != folder]
                shutil.rmtree(folder.path, ignore_errors=True)
                folder.seal_path.unlink(missing_ok=True)
            return is_ours


def free_bytes(agent_folder: Path) -> int:
    models = agent_folder / MODELS_FOLDER
    return shutil.disk_usage(models if models.exists() else agent_folder).free


@contextmanager
def _locked(folder: ModelFolder) -> Iterator[bool]:
    lock = folder.lock(exclusive=True)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def _is_held(folder: ModelFolder) -> bool:
    with _locked(folder) as is_ours:
        return not is_ours
