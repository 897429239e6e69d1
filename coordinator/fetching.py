"""The caller's side of `average` and `collect`: takes what `serve` sends, and puts it on disk."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from coordinator import client, control
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.system.files import StrPath, sync

RETRY_SECONDS = 0.2
RESTART_SECONDS = 60
SPARE_BYTES = 64 << 20

Restore = Callable[[dict[str, Any]], dict[str, Any]]


class Sink(Protocol):
    counted: dict[str, control.Counted]
    refused: dict[str, str]

    def prepare(self, request: control.Gather) -> None:
        """Comes before each request, so again if `serve` was restarted."""

    def write(self, piece: control.Piece) -> None: ...

    def count(self, reply: control.Counted) -> None: ...


def gather(
    folder: Path, request: control.Gather, sink: Sink, on_progress: Callable[[control.GatherProgress], object]
) -> control.Gathered:
    """It asks again if `serve` is restarted, or has counted a copy that the sink refuses."""
    heard_at = time.monotonic()
    deadline = None if request.timeout is None else heard_at + request.timeout

    def take(update: control.GatherUpdate) -> None:
        nonlocal heard_at
        heard_at = time.monotonic()
        if isinstance(update, control.GatherProgress):
            on_progress(update)
            return
        with _storing():
            sink.write(update) if isinstance(update, control.Piece) else sink.count(update)

    while True:
        with _storing():
            sink.prepare(request)
        request.timeout = None if deadline is None else max(0, deadline - time.monotonic())
        try:
            gathered = client.call(folder, request, control.Gathered, listen=take)
            if sink.refused == request.refused:
                return gathered
        except control.NotServing:
            if time.monotonic() >= (heard_at + RESTART_SECONDS if deadline is None else deadline):
                raise
            time.sleep(RETRY_SECONDS)


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TreecastError(f"Cannot store what arrives: {reason(error)}. Check that disk, then try again.") from None


class MeanFile(ExitStack):
    def __init__(self, given: StrPath | None) -> None:
        super().__init__()
        self.counted: dict[str, control.Counted] = {}
        self.refused: dict[str, str] = {}
        try:
            self._out = None if given is None else Path(given).expanduser().resolve()
            if self._out and self._out.exists() and not self._out.is_file():
                raise OSError("it is not a plain file")
            self._home = self._out.parent if self._out else None
            tempfile.TemporaryFile(dir=self._home).close()
        except (OSError, TypeError) as error:
            raise UsageError(
                f"Cannot write {given or 'a temporary file'}: {reason(error)}. Choose another place."
            ) from None

    @cached_property
    def _draft(self) -> Path:
        """It is made only once the mean arrives, so a call that is killed while it waits leaves nothing behind."""
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=".new-", dir=self._home)), "mean")

    def prepare(self, request: control.Gather) -> None:
        self.counted.clear()

    def write(self, piece: control.Piece) -> None:
        with self._draft.open("ab" if piece.offset else "wb") as file:
            file.write(piece.data)

    def count(self, reply: control.Counted) -> None:
        self.counted[reply.device] = reply

    @_storing()
    def deliver(self, restore: Restore | None = None) -> dict[str, Any]:
        """The arrays, unless they are for a file. With no mean, a file that is there stays as it is."""
        if not self.counted:
            return {}
        if restore or not self._out:
            from treecast_core.arrays import files  # A command needs no NumPy.

            arrays = restore(files.load(self._draft)) if restore else files.load(self._draft)
            if not self._out:
                return arrays
            files.save(arrays, self._draft)
        sync(self._draft)
        self._draft.replace(self._out)
        sync(self._out.parent)
        return {}


class CopiesFolder:
    """A copy has its name only once it is whole. What an earlier call has left is used."""

    def __init__(self, folder: StrPath, number: int) -> None:
        self.counted: dict[str, control.Counted] = {}
        self.refused: dict[str, str] = {}
        try:
            if folder == "":  # An unset variable must not mean the working folder.
                raise OSError("its name is empty")
            self._folder, self._number = Path(folder).expanduser().absolute(), number
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
            whole = (path for path in self._folder.glob(f"{number}-*") if path.is_file())
            self._whole = {control.part_name(path.name, _hash(path)): path.stat().st_size for path in whole}
        except (OSError, TypeError) as error:
            raise UsageError(
                f"Cannot collect into {folder!r}: {reason(error)}. Give a folder that you may write."
            ) from None

    def prepare(self, request: control.Gather) -> None:
        request.held = {
            path.name: path.stat().st_size for path in self._folder.glob(f".{self._number}-*.part")
        } | self._whole
        request.done, request.refused = frozenset(self.counted), dict(self.refused)
        request.room = shutil.disk_usage(self._folder).free - SPARE_BYTES

    def write(self, piece: control.Piece) -> None:
        with open(os.open(self._path(piece.name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(piece.offset)
            file.write(piece.data)

    def count(self, reply: control.Counted) -> None:
        if (name := control.part_name(reply.file_name, reply.sha256)) not in self._whole:
            (part := self._path(name)).touch(0o600)
            if _hash(part) != reply.sha256:
                part.unlink()
                self.refused[reply.device] = "its reply arrived with the wrong hash; collect again, or check its disk"
                return
            sync(part)
            self._whole[name] = part.stat().st_size
            part.replace(self._path(reply.file_name))
        self.counted[reply.device] = reply

    @_storing()
    def deliver(self) -> dict[str, Path]:
        sync(self._folder)
        return {name: self._path(reply.file_name) for name, reply in sorted(self.counted.items())}

    def _path(self, name: str) -> Path:
        return self._folder / os.path.basename(name)


def _hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
