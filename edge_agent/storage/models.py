"""Reads the models that an agent has stored, and replies to them. It needs no running agent and no access to keys."""

import errno
import json
import math
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from edge_agent.storage.layout import (
    MODELS_FOLDER,
    ModelFolder,
    channel_folder,
    model_folders,
    reply_path,
    stored_channels,
)
from treecast_core.errors import TreecastError, Untrusted, UsageError, reason
from treecast_core.protocol.names import DEFAULT_CHANNEL, check_channel
from treecast_core.system.files import AGENT, Payload, StrPath
from treecast_core.system.libc import FolderWatch

ID_FILE = "id"
POLL_SECONDS = 0.02
WATCHED_POLL_SECONDS = 0.5  # A watch hears nothing of what another machine writes to a shared folder.

# What lets go of each Model that is held, by the Model's id. It is no field, so that a Model stays a plain value.
_holds: dict[int, Callable[[], object]] = {}


@dataclass(frozen=True)
class Model:
    """A whole, verified, read-only file or folder. The agent keeps it for as long as this object lives."""

    path: Path
    round: int
    sha256: str
    channel: str = DEFAULT_CHANNEL
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)

    def release(self) -> None:
        """Lets the agent delete the model in its turn, although this object lives on."""
        if let_go := _holds.get(id(self)):
            let_go()

    def arrays(self) -> dict[str, Any]:
        """Its tensors as NumPy arrays, in their order. For a safetensors file, or a folder with some."""
        from treecast_core.arrays import files  # Most readers never need NumPy.
        from treecast_core.relay.content.folders import manifest_of

        try:
            return files.load(self.path, manifest_of(self.path))
        except Untrusted as error:
            raise UsageError(f"Cannot read {self.path} as arrays: {error}. Publish arrays or safetensors.") from None
        except OSError as error:
            raise TreecastError(f"Cannot read {self.path}: {reason(error)}. Keep the Model while you use it.") from None

    def state_dict(self) -> dict[str, Any]:
        """The same as PyTorch tensors."""
        from treecast_core.arrays import files

        return files.as_tensors(self.arrays())


class ModelTimeout(TreecastError, TimeoutError):
    """The model did not arrive in time."""


class Models:
    """One channel's models in an agent's folder. Safe to share between threads."""

    def __init__(self, folder: StrPath | None = None, channel: str = DEFAULT_CHANNEL) -> None:
        self.folder, self.channel = AGENT.folder(folder), check_channel(channel)

    @property
    def device_id(self) -> str | None:
        """The id of the agent that has run in this folder, if one has."""
        try:
            return (self.folder / ID_FILE).read_text().strip() or None
        except OSError:
            return None

    def channels(self) -> list[str]:
        """Every channel in which the device has a model."""
        return stored_channels(self.folder)

    def all(self) -> list[Model]:
        """Every stored model, newest first."""
        return list(self._find(lambda _: True))

    def latest(self) -> Model | None:
        """The model with the highest round, or None."""
        return next(self._find(lambda _: True), None)

    def wait_for(self, sha256: str | None = None, *, after: int | None = None, timeout: float | None = None) -> Model:
        """Blocks until the model with that hash, or one of a round later than `after`, is there.

        With neither, any model will do. Raises ModelTimeout after `timeout` seconds.
        """
        if sha256 is not None and not re.fullmatch(r"[0-9a-f]{64}", sha256 := str(sha256).strip().lower()):
            raise UsageError(f"{sha256[:80]!r} is not a SHA-256. Give all 64 hex digits.")

        if isinstance(after, str | Model):
            raise UsageError(f"after takes a round's number, such as model.round, not {type(after).__name__}.")

        def will_do(folder: ModelFolder) -> bool:
            return folder.sha256.hex() == sha256 or (sha256 is None if after is None else folder.round > after)

        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        if model := next(self._find(will_do), None):
            return model
        with closing(FolderWatch(channel_folder(self.folder / MODELS_FOLDER, self.channel))) as watch:
            while True:
                is_armed = watch.arm()
                if model := next(self._find(will_do), None):
                    return model
                if (left := deadline - time.monotonic()) <= 0:
                    raise ModelTimeout(
                        f"No such model reached {self.folder} within {timeout:g} s. `treecast-agent check` tells why."
                        + hint_at_mistake(self)
                    )
                # A model's folder comes a moment before the model does.
                is_near = any(map(will_do, model_folders(self.folder, self.channel)))
                watch.sleep(min(left, WATCHED_POLL_SECONDS if is_armed and not is_near else POLL_SECONDS))

    def follow(self) -> Iterator[Model]:
        """Yields each model that awaits this device's reply, for ever. Of several, only the newest."""
        last_round = 0
        while True:
            last_round = (model := self.wait_for(after=last_round)).round
            if not os.path.lexists(reply_path(self.folder, model.round, bytes.fromhex(model.sha256))):
                yield model

    def reply(
        self, model: Model | int, update: Payload, weight: float = 1, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Answers a model's round, once, with a dict of arrays, a file's path or bytes. It is then safe on disk."""
        from edge_agent.replies.handover import hand_in

        number = model.round if isinstance(model, Model) else model
        if not isinstance(number, int):
            raise UsageError(f"reply takes a Model or its round's number first, not {type(number).__name__}.")
        channels = [model.channel] if isinstance(model, Model) else [self.channel, *self.channels()]
        stored = (Models(self.folder, name)._find(lambda folder: folder.round == number) for name in channels)
        if not (held := next(chain.from_iterable(stored), None)):
            raise TreecastError(
                f"{self.folder} has no model of round {number}, so it cannot reply to it. "
                "`treecast-agent latest --json` tells the newest round." + hint_at_mistake(self)
            )
        folder = ModelFolder(self.folder, held.channel, held.round, bytes.fromhex(held.sha256))
        hand_in(folder, held.path, update, weight, {} if metrics is None else metrics)

    def _find(self, is_wanted: Callable[[ModelFolder], bool]) -> Iterator[Model]:
        try:
            if not self.folder.is_dir():
                advice = f"Give the agent's folder, or set ${AGENT.variable}."
                raise UsageError(f"There is no folder {self.folder}. {advice}")
            for folder in filter(is_wanted, model_folders(self.folder, self.channel)):
                if model := hold(folder):
                    yield model
        except OSError as error:
            advice = f"Give the agent's folder, and add this user to the group {AGENT.service}."
            if error.errno == errno.EMFILE:
                advice = "Each Model that is kept has a file open: drop old ones, or call their release()."
            raise UsageError(f"Cannot read the models in {self.folder}: {reason(error)}. {advice}") from None


def hold(folder: ModelFolder) -> Model | None:
    """The folder's model, kept from deletion. None if it is damaged, or the agent is adding or deleting it."""
    if (lock := folder.lock(exclusive=False)) is None:
        return None
    with ExitStack() as undo:
        undo.callback(os.close, lock)
        try:
            seal, metadata = folder.find_model(), json.loads(folder.read_metadata() or b"{}")
        except ValueError:
            return None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            return None
        if not seal:
            return None
        model = Model(folder.path / seal.name, folder.round, folder.sha256.hex(), folder.channel, metadata)
        undo.callback(_holds.pop, id(model))
        let_go = undo.pop_all().close
        _holds[id(model)] = weakref.finalize(model, let_go)
        return model


def hint_at_mistake(models: Models) -> str:
    """For someone who may have named the wrong folder or channel."""
    if not any(os.path.exists(models.folder / name) for name in (AGENT.settings_file, MODELS_FOLDER)):
        return " No agent has been set up in that folder, so it may be the wrong one."
    names = models.channels()
    return f" Other channels have a model: {', '.join(names)}." if names and models.channel not in names else ""
