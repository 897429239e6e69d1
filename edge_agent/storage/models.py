"""Reads the models that an agent has stored. It needs no running agent and no access to keys."""

import math
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.system.files import AGENT, StrPath

MODELS_FOLDER = "models"
ID_FILE = "id"
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Model:
    """A whole, verified, read-only file."""

    path: Path
    round: int
    sha256: str


class ModelTimeout(TreecastError, TimeoutError):
    """The model did not arrive in time."""


class Models:
    """The models in an agent's folder. Safe to share between threads."""

    def __init__(self, folder: StrPath | None = None) -> None:
        self.folder = AGENT.folder(folder)

    @property
    def device_id(self) -> str | None:
        """The id of the agent that has run in this folder, if one has."""
        try:
            return (self.folder / ID_FILE).read_text().strip() or None
        except OSError:
            return None

    def all(self) -> list[Model]:
        """Every stored model, newest first."""
        while True:
            try:
                return self._list()
            except FileNotFoundError:  # The agent moved one while we looked.
                continue
            except OSError as error:
                raise UsageError(
                    f"Cannot read the models in {self.folder}: {reason(error)}. "
                    f"Give the agent's folder, and add this user to the group {AGENT.service}."
                ) from None

    def _list(self) -> list[Model]:
        store, found = self.folder / MODELS_FOLDER, []
        if not self.folder.is_dir():
            raise UsageError(f"There is no folder {self.folder}. Give the agent's folder, or set ${AGENT.variable}.")
        for entry in os.listdir(store) if store.exists() else ():
            if parts := re.fullmatch(r"(\d+)-([0-9a-f]{64})", entry):
                found += [Model(path, int(parts[1]), parts[2]) for path in list((store / entry).iterdir())[:1]]
        return sorted(found, key=lambda model: -model.round)

    def latest(self) -> Model | None:
        """The model with the highest round, or None."""
        return next(iter(self.all()), None)

    def wait_for(self, sha256: str | None = None, *, after: int | None = None, timeout: float | None = None) -> Model:
        """Blocks until the model with that hash, or one of a round later than `after`, is there.

        With neither, any model will do. Raises ModelTimeout after `timeout` seconds.
        """
        if sha256 is not None and not re.fullmatch(r"[0-9a-f]{64}", sha256 := str(sha256).strip().lower()):
            raise UsageError(f"{sha256[:80]!r} is not a SHA-256. Give all 64 hex digits.")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            for model in self.all():
                if model.sha256 == sha256 or (sha256 is None if after is None else model.round > after):
                    return model
            if time.monotonic() >= deadline:
                raise ModelTimeout(
                    f"No such model reached {self.folder} within {timeout:g} s. `treecast-agent check` tells why."
                )
            time.sleep(POLL_SECONDS)
