"""Keeps models on disk. One appears in `models/` only whole, by a rename. Every method blocks."""

import errno
import os
import shutil
from pathlib import Path

from edge_agent.storage.models import MODELS_FOLDER, Model, Models
from treecast_core.protocol.messages import RoundConfig
from treecast_core.system.files import sync

KEPT_MODELS = 2


class Store:
    def __init__(self, folder: Path) -> None:
        self._reader = Models(folder)
        self._models, self._incoming = folder / MODELS_FOLDER, folder / "incoming"
        self._staging = self._incoming / "staging"
        self.held = self._reader.all()
        self.in_use: Model | None = None  # The user's command is reading it.

    def find(self, sha256: bytes) -> Model | None:
        return next((model for model in self.held if model.sha256 == sha256.hex()), None)

    def refresh(self) -> None:
        self.held = self._reader.all()

    def _partial(self, sha256: bytes) -> Path:
        return self._incoming / f"{sha256.hex()}.part"

    def clear_incoming(self, keep: Path | None = None) -> None:
        self._incoming.mkdir(mode=0o700, exist_ok=True)
        for entry in self._incoming.iterdir():
            if entry != keep:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def reserve(self, config: RoundConfig) -> tuple[Path, bool]:
        """The partial file with all its space, and whether an earlier run left it."""
        partial = self._partial(config.sha256)
        self.clear_incoming(keep=partial)
        if resumed := partial.exists():
            partial.chmod(0o600)
        with partial.open("r+b" if resumed else "wb") as file:
            try:
                if config.size:
                    os.posix_fallocate(file.fileno(), 0, config.size)
                file.truncate(config.size)
            except OSError as error:
                if not resumed:
                    partial.unlink()  # A failed reservation can keep all the space that it did get.
                if error.errno != errno.ENOSPC:
                    raise
                free = shutil.disk_usage(self._incoming).free
                raise OSError(
                    errno.ENOSPC,
                    f"the disk is full: the model needs {config.size / 1e6:.1f} MB, {free / 1e6:.1f} MB is free",
                ) from None
        return partial, resumed

    def commit(self, config: RoundConfig, verified: Path) -> Path:
        """Shows a flushed and verified file as this round's model."""
        home = self._models / f"{config.round}-{config.sha256.hex()}"
        if not (home / config.name).exists():
            self._models.mkdir(mode=0o750, exist_ok=True)
            self.clear_incoming(keep=verified)
            self._staging.mkdir(mode=0o750)
            os.link(verified, self._staging / config.name)  # Not a rename: a crash here must leave the partial file.
            verified.chmod(0o440)
            sync(self._staging)
            shutil.rmtree(home, ignore_errors=True)
            self._staging.rename(home)
            sync(self._models)
        self.clear_incoming()
        self.refresh()
        return home / config.name

    def prune(self) -> None:
        """Keeps the last two rounds, and the last two different models."""
        newest_of = {model.sha256: model for model in reversed(self.held)}
        different = sorted(newest_of.values(), key=lambda model: -model.round)
        kept = [*self.held[:KEPT_MODELS], *different[:KEPT_MODELS], self.in_use]
        self._remove([model for model in self.held if model not in kept])

    def withdraw(self, sha256: bytes, *, to_mend: bool) -> Path:
        """Takes a damaged model out of sight, and returns its partial file's path."""
        partial = self._partial(sha256)
        if to_mend and (model := self.find(sha256)) and model.path.exists():
            self.clear_incoming()
            model.path.rename(partial)
            partial.chmod(0o600)
        self._remove([model for model in self.held if model.sha256 == sha256.hex()])
        return partial

    def _remove(self, models: list[Model]) -> None:
        for model in models:
            shutil.rmtree(model.path.parent, ignore_errors=True)
        self.refresh()
