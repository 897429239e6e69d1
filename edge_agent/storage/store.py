"""Keeps models on disk. One appears in `models/` only whole, by a rename.

Every method that changes something blocks, and must run on the disk's one thread.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from edge_agent.storage.layout import MODELS_FOLDER, SEALS_FOLDER, ModelFolder, Seal, model_folders
from treecast_core.errors import is_disk_full, reason
from treecast_core.protocol.messages import RoundConfig
from treecast_core.system.files import PRIVATE, SHARED, SHARED_FOLDER, set_mode, sync

KEPT_MODELS = 2
INCOMING, INCOMING_ON_OWN_DISK = "incoming", f"{MODELS_FOLDER}/.incoming"
SLACK_BYTES = 1 << 20  # A disk may be full although it counts this much as free.
GROUP_READ_ONLY = 0o440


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
    def __init__(self, folder: Path) -> None:
        self.models: list[StoredModel] = []  # The verified ones, newest first. It is replaced, never changed in place.
        self.folder = folder

    def find(self, sha256: bytes) -> StoredModel | None:
        return next((model for model in self.models if model.sha256 == sha256), None)

    def path_of(self, sha256: bytes) -> Path | None:
        model = self.find(sha256)
        return model.path if model else None

    def add(self, folder: ModelFolder, seal: Seal) -> None:
        """Takes in a file that had the model's bytes when it looked as `seal` says."""
        others = [model for model in self.models if model.folder != folder]
        self.models = sorted([*others, StoredModel(folder, seal)], key=lambda model: -model.round)
        if folder.read_seal() != seal:
            with suppress(OSError):  # A seal that is lost or torn costs readers only a hash, so it needs no sync.
                for path in (folder.seal_path.parent, folder.path.parent, folder.path):
                    _make_group_folder(path)
                folder.seal_path.write_bytes(seal.encode())
                set_mode(folder.seal_path, SHARED)

    # A model's way in

    @property
    def _incoming(self) -> Path:
        """Beside `models/`, or inside it if that is a disk of its own, because a rename cannot leave its disk."""
        models = self.folder / MODELS_FOLDER
        is_own_disk = models.exists() and _is_other_disk(models, self.folder)
        return self.folder / (INCOMING_ON_OWN_DISK if is_own_disk else INCOMING)

    def partial(self, sha256: bytes) -> Path:
        return self._incoming / f"{sha256.hex()}.part"

    def clear_incoming(self, keep: Path | None = None) -> None:
        for entry in [*self.folder.glob(f"{INCOMING}/*"), *self.folder.glob(f"{INCOMING_ON_OWN_DISK}/*")]:
            if entry != keep:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def reserve(self, config: RoundConfig) -> tuple[Path, bool]:
        """The round's partial file with all its space, and whether it may have some of the model's bytes already."""
        _make_group_folder(self.folder / MODELS_FOLDER)
        partial = self.partial(config.sha256)
        partial.parent.mkdir(mode=0o700, exist_ok=True)
        twin = self.find(config.sha256)
        self.clear_incoming(keep=None if twin else partial)
        resumed = partial.exists()
        try:
            if twin:
                self._duplicate(twin, partial)
            else:
                _allocate(partial, config.size)
        except OSError:
            if not resumed:
                partial.unlink(missing_ok=True)  # A failed reservation can keep all the space that it did get.
            raise
        return partial, resumed or twin is not None

    def _duplicate(self, model: StoredModel, partial: Path) -> None:
        try:
            with self._resealing(model.sha256):
                os.link(model.path, partial)
        except OSError:  # Some disks, such as exFAT ones, have no hard links.
            shutil.copyfile(model.path, partial)
            sync(partial)

    def commit(self, config: RoundConfig, verified: Path) -> Path:
        """Shows a flushed and verified file as this round's model."""
        folder = ModelFolder(self.folder, config.round, config.sha256)
        path = folder.path / config.name
        if verified == path:
            return path
        _make_group_folder(folder.path)
        # Readers wait until it has its seal, or they would have to hash it.
        with _locked(folder), self._resealing(config.sha256):
            set_mode(verified, GROUP_READ_ONLY)
            verified.rename(path)
            self._seal(folder, path)
        sync(folder.path)
        sync(folder.path.parent)
        return path

    def _seal(self, folder: ModelFolder, path: Path) -> None:
        if seal := Seal.of(path):
            self.add(folder, seal)

    @contextmanager
    def _resealing(self, sha256: bytes) -> Iterator[None]:
        """Rounds of one model share a file, and a change to one of its hard links would break the others' seals."""
        intact = [model for model in self.models if model.sha256 == sha256 and model.folder.is_unchanged(model.seal)]
        yield
        for model in intact:
            self._seal(model.folder, model.path)

    # A model's way out

    def withdraw(self, folder: ModelFolder, to_mend: bool) -> None:
        """Takes a damaged model out of sight, and leaves the user's files beside it.

        With `to_mend`, it becomes the partial file, so that only its damaged chunks are fetched again.
        """
        seal = next((model.seal for model in self.models if model.folder == folder), None) or folder.read_seal()
        self.models = [model for model in self.models if model.folder != folder]
        with suppress(OSError):  # On a disk that cannot be written, it is enough that we no longer claim to hold it.
            if seal and os.path.lexists(path := folder.path / seal.name):
                found, partial = path.lstat(), self.partial(folder.sha256)
                # Writing through a link would change a file that is somebody else's too.
                if to_mend and stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not partial.exists():
                    partial.parent.mkdir(mode=0o700, exist_ok=True)
                    path.rename(partial)
                else:
                    path.unlink()
            if folder.path.exists():
                if _is_held(folder):  # The hold is on the folder, and must cover the mended model too.
                    return
                folder.path.rmdir()  # If users' files keep it there, the seal stays to tell that they are no model.
            folder.seal_path.unlink(missing_ok=True)

    def prune(self) -> bool:
        """Keeps the last two rounds, the last two different models, and what is held. Returns whether any went."""
        newest_of = {model.sha256: model for model in reversed(self.models)}
        different = sorted(newest_of.values(), key=lambda model: -model.round)
        kept = {model.folder for model in (*self.models[:KEPT_MODELS], *different[:KEPT_MODELS])}
        if len(kept) < KEPT_MODELS:
            return False
        second_newest, before = self.models[KEPT_MODELS - 1].round, self.models
        folders = model_folders(self.folder)
        for folder in folders:
            if folder not in kept and folder.round < second_newest:
                self._delete(folder)
        for orphan in set(model_folders(self.folder, SEALS_FOLDER)) - set(folders):
            orphan.seal_path.unlink()
        return self.models != before

    def make_room(self, error: OSError, size: int) -> bool:
        """Deletes the oldest model that can be spared, if that could cure the error. Returns whether it did."""
        free = self.free_bytes()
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
        text = f"the disk is full: the model needs {size / 1e6:.1f} MB, {self.free_bytes() / 1e6:.1f} MB is free"
        held = [str(model.round) for model in self.models[1:] if _is_held(model.folder)]
        return text + (f"; programs still hold the models of rounds {', '.join(held[:10])}" if held else "")

    def free_bytes(self) -> int:
        models = self.folder / MODELS_FOLDER
        return shutil.disk_usage(models if models.exists() else self.folder).free

    def _delete(self, folder: ModelFolder) -> bool:
        """A model's folder goes with it, or what users derive from each model would fill the disk."""
        with _locked(folder) as is_ours, self._resealing(folder.sha256):
            if is_ours:
                self.models = [model for model in self.models if model.folder != folder]
                shutil.rmtree(folder.path, ignore_errors=True)
                folder.seal_path.unlink(missing_ok=True)
            return is_ours


@contextmanager
def _locked(folder: ModelFolder) -> Iterator[bool]:
    lock = folder.lock(exclusive=True)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def _is_other_disk(one: Path, other: Path) -> bool:
    """A bind mount has its source's device number. So we also try to rename a file that does not exist from one to the
    other: Linux refuses a rename between mounts before it looks for the file."""
    try:
        os.rename(one / ".no-such-file", other / ".no-such-file")
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return one.stat().st_dev != other.stat().st_dev


def _is_held(folder: ModelFolder) -> bool:
    with _locked(folder) as is_ours:
        return not is_ours


def _allocate(path: Path, size: int) -> None:
    path.touch()
    set_mode(path, PRIVATE)
    with path.open("r+b") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # The disk cannot reserve, or the file is empty.
                raise
        file.truncate(size)


def _make_group_folder(path: Path) -> None:
    """The umask must not keep the agent's group from its models, nor may one that was in force earlier."""
    path.mkdir(SHARED_FOLDER, exist_ok=True)
    if (mode := stat.S_IMODE(path.stat().st_mode)) & SHARED_FOLDER != SHARED_FOLDER:
        set_mode(path, mode | SHARED_FOLDER)
