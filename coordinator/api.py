"""The Python API. It keeps no connection and no shared state, so any thread may use it."""

import math
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from coordinator import control
from treecast_core.errors import UsageError, reason
from treecast_core.protocol.names import check_name, is_file_name
from treecast_core.system.files import COORDINATOR, StrPath

POLL_SECONDS = 0.2
STALL_SECONDS = 60
SLOWEST_CHECK_RATE = 20e6  # Bytes a second at which a small device hashes a finished file, with nothing to report.

ModelFile = StrPath | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Result:
    round: int
    sha256: str
    delivered: list[str]
    missing: dict[str, str]  # Each with the reason.
    quorum_met: bool
    seconds: float
    wire_bytes: int  # What all devices have received together.
    saved_bytes: int  # How much less that is than raw copies.


@dataclass(frozen=True)
class Progress:
    delivered: int
    recipients: int
    fraction: float  # Of all the bytes that all recipients need.


class Delivery:
    """A round under way. It goes on whether or not anyone waits for it."""

    def __init__(self, folder: Path, started: control.Started, began: float) -> None:
        self.round, self.sha256, self.recipients = started.round, started.sha256, started.recipients
        self.expected_seconds = started.expected_seconds
        self._folder, self._size, self._began = folder, started.size, began

    def wait(
        self,
        quorum: int | float | None = None,
        grace: float = 0,
        timeout: float | None = None,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> Result:
        """Waits until `quorum` devices (a count, or a share as a float; default all) hold the file, then `grace` more.

        It also returns, with `quorum_met` false, at the timeout, when all that are left have failed, or, with no
        timeout, when progress has stopped.
        """
        needed = quorum_count(quorum, self.recipients)
        if not all(isinstance(span, int | float) and span >= 0 for span in (grace, timeout or 0)):
            raise UsageError("grace and timeout must be numbers of seconds, 0 or more.")
        patience = STALL_SECONDS + self._size / SLOWEST_CHECK_RATE
        deadline = time.monotonic() + (patience if timeout is None else timeout)
        met, best = False, (0, 0)
        while True:
            seconds = max(0, min(POLL_SECONDS, deadline - time.monotonic()))
            try:
                standing = self._watch(self.recipients if met else needed, seconds)
            except control.NotServing:  # It may be restarting.
                if not seconds:
                    raise
                time.sleep(seconds)
                continue
            if on_progress:
                fraction = standing.verified_bytes / max(1, self._size * self.recipients)
                on_progress(Progress(standing.delivered, self.recipients, fraction))
            if not met and standing.delivered >= needed:
                met, deadline = True, min(time.monotonic() + grace, math.inf if timeout is None else deadline)
            elif not met and timeout is None and (standing.delivered, standing.verified_bytes) > best:
                best, deadline = (standing.delivered, standing.verified_bytes), time.monotonic() + patience
            if standing.delivered == self.recipients or time.monotonic() >= deadline or not (met or standing.hopeful):
                return self._result(needed)

    def cancel(self) -> None:
        """Stops the round. Devices that already have the model keep it."""
        control.call(self._folder, control.Cancel(self.round), int)

    def _watch(self, until: int = 0, seconds: float = 0, *, names: bool = False) -> control.RoundProgress:
        return control.call(self._folder, control.Watch(self.round, until, seconds, names), control.RoundProgress)

    def _result(self, needed: int) -> Result:
        last = self._watch(names=True)
        met, seconds = last.delivered >= needed, time.monotonic() - self._began
        return Result(
            last.round, self.sha256, last.delivered_ids, last.missing, met, seconds, last.wire_bytes, last.saved_bytes
        )


class Coordinator:
    """The `treecast serve` that runs in a folder."""

    def __init__(self, folder: StrPath | None = None) -> None:
        self.folder = COORDINATOR.folder(folder)

    def publish(
        self,
        model: ModelFile,
        to: Iterable[str] | None = None,
        *,
        sites: Iterable[str] | None = None,
        labels: Iterable[str] | None = None,
        sample: int | None = None,
        seed: int | None = None,
        topology: Literal["striped", "binary"] = "striped",
        name: str | None = None,
    ) -> Delivery:
        """Starts a round with a snapshot of `model`, a path or bytes, and returns without waiting for devices."""
        began = time.monotonic()
        request = publish_request(model, to, sites, labels, sample, seed, topology, name)
        return Delivery(self.folder, submit(self.folder, model, request), began)

    def online(self) -> list[str]:
        """The ids of the devices that are connected now."""
        fleet = control.call(self.folder, control.Describe(), control.FleetView)
        return [device.id for device in fleet.devices if device.online]


def quorum_count(quorum: int | float | None, recipients: int) -> int:
    if quorum is None:
        return recipients
    if isinstance(quorum, float) and 0 < quorum <= 1:
        return max(1, math.ceil(round(quorum * recipients, 9)))
    if isinstance(quorum, int) and 0 < quorum <= recipients:
        return quorum
    raise UsageError(
        f"The quorum must be a count from 1 to {recipients} or a share above 0 and up to 1.0, not {quorum!r}."
    )


def publish_request(
    model: ModelFile,
    to: Iterable[str] | None,
    sites: Iterable[str] | None,
    labels: Iterable[str] | None,
    sample: int | None,
    seed: int | None,
    topology: str,
    name: str | None,
) -> control.Publish:
    def listed(names: Iterable[str] | None, what: str) -> list[str]:
        found = [] if names is None else [names] if isinstance(names, str) else [str(each) for each in names]
        if names is not None and not found:  # An unset variable must not mean the whole fleet.
            raise UsageError(f"The selection names no {what}. Give one, or leave the selection out.")
        return [check_name(each, what) for each in found]

    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"The model must be a path or bytes, not {type(model).__name__}.")
    if seed is not None and sample is None:
        raise UsageError("A seed only repeats a sample. Give the sample's size too.")
    name = name or ("model.bin" if isinstance(model, bytes | bytearray | memoryview) else Path(model).name)
    if not is_file_name(name):
        raise UsageError(f"Devices cannot store a file named {name!r}. Give a file with a plain UTF-8 name.")
    if topology not in ("striped", "binary"):
        raise UsageError(f"The topology must be 'striped' or 'binary', not {topology!r}.")
    fields = {
        "name": name,
        "to": listed(to, "device id") or None,
        "sites": listed(sites, "site name"),
        "labels": listed(labels, "label"),
        "sample": sample,
        "seed": seed % (1 << 63) if isinstance(seed, int) else seed,
        "topology": topology,
    }
    try:
        return msgspec.convert(fields, control.Publish)
    except msgspec.ValidationError as error:
        raise UsageError(f"Cannot publish with these arguments: {error}.") from None


def submit(folder: Path, model: ModelFile, request: control.Publish) -> control.Started:
    with _opened(model) as fd:
        return control.call(folder, request, control.Started, [fd])


@contextmanager
def _opened(model: ModelFile) -> Iterator[int]:
    with ExitStack() as files:
        try:
            if isinstance(model, bytes | bytearray | memoryview):
                file = files.enter_context(tempfile.TemporaryFile())
                file.write(model)
            elif not stat.S_ISREG(os.fstat((source := files.enter_context(open(model, "rb"))).fileno()).st_mode):
                if not stat.S_ISFIFO(os.fstat(source.fileno()).st_mode):
                    raise OSError("it is not a file or a pipe")
                file = files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, file)
            else:
                file = source  # type: ignore[assignment]
            file.flush()
        except OSError as error:
            what = "the model" if isinstance(model, bytes | bytearray | memoryview) else model
            raise UsageError(f"Cannot read {what}: {reason(error)}. Give the path of a readable file.") from None
        yield file.fileno()
