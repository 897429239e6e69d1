"""The Python API. It keeps no connection and no shared state, so any thread may use it."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from coordinator import client, control, fetching, submission
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.names import DEFAULT_CHANNEL, check_channel
from treecast_core.system.files import COORDINATOR, Payload, StrPath

POLL_SECONDS = 0.2
MIN_BITS, MAX_BITS = 8, 16
STALL_SECONDS = 60
SLOWEST_CHECK_RATE = 20e6  # Bytes a second at which a small device hashes a finished file, with nothing to report.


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


@dataclass(frozen=True)
class ReplyProgress:
    replied: int
    counted: int
    recipients: int
    fraction: float  # Of all recipients' replies, how much has arrived.


@dataclass(frozen=True)
class _Gathered:
    round: int
    weights: dict[str, float]  # Of exactly the devices that count.
    metrics: dict[str, dict[str, Any]]
    missing: dict[str, str]  # All others, each with the reason.
    quorum_met: bool
    seconds: float
    wire_bytes: int  # What the coordinator has received.

    def metric(self, name: str) -> float:
        """Its weighted mean over the devices that gave it, or NaN."""
        given = {device: each[name] for device, each in self.metrics.items() if isinstance(each.get(name), int | float)}
        total = sum(self.weights[device] for device in given)
        return (
            float(sum(value * self.weights[device] for device, value in given.items()) / total) if given else math.nan
        )


@dataclass(frozen=True)
class Mean(_Gathered):
    arrays: dict[str, Any] = field(repr=False)  # Empty if no device counts, or if it was written to a file.

    def state_dict(self) -> dict[str, Any]:
        """The arrays as PyTorch tensors."""
        from treecast_core.arrays import files

        return files.as_tensors(self.arrays)


@dataclass(frozen=True)
class Replies(_Gathered):
    files: dict[str, Path]


class Delivery:
    """A round under way. It goes on whether or not anyone waits for it."""

    def __init__(
        self, folder: Path, started: control.Started, began: float, restore: fetching.Restore | None = None
    ) -> None:
        self._restore = restore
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
        _check_spans(grace, timeout)
        patience = STALL_SECONDS + self._size / SLOWEST_CHECK_RATE
        deadline = time.monotonic() + (patience if timeout is None else timeout)
        met, best = False, (0, 0)
        while True:
            seconds = max(0, min(POLL_SECONDS, deadline - time.monotonic()))
            try:
                latest = self._watch(self.recipients if met else needed, seconds)
            except control.NotServing:  # It may be restarting.
                if not seconds:
                    raise
                time.sleep(seconds)
                continue
            if on_progress:
                fraction = min(1, latest.verified_bytes / max(1, self._size * self.recipients))
                on_progress(Progress(latest.delivered, self.recipients, fraction))
            so_far = latest.delivered, latest.verified_bytes
            if not met and latest.delivered >= needed:
                met, deadline = True, min(time.monotonic() + grace, math.inf if timeout is None else deadline)
            elif not met and timeout is None and (so_far > best or latest.on_trial):
                best, deadline = max(best, so_far), time.monotonic() + patience
            if latest.delivered >= self.recipients or time.monotonic() >= deadline or not (met or latest.hopeful):
                return self._result(needed)

    def average(
        self,
        quorum: int | float | None = None,
        grace: float = 0,
        timeout: float | None = None,
        bits: int | None = None,
        *,
        out: StrPath | None = None,
        devices: Iterable[str] | None = None,
        max_bytes: int | None = None,
        on_progress: Callable[[ReplyProgress], object] | None = None,
    ) -> Mean:
        """The weighted mean of the devices' replies, summed on the way. With `out`, it is written to that file.

        It returns once `quorum` replies count and `grace` is over, at the timeout, or when no more can come.
        `bits`, from 8 to 16, trades precision for speed. With `devices`, only those are waited for and count.
        """
        if bits is not None and not (isinstance(bits, int) and MIN_BITS <= bits <= MAX_BITS):
            raise UsageError(
                f"bits must be from {MIN_BITS} to {MAX_BITS}, not {bits!r}. Leave it out for full precision."
            )
        request = self._request(quorum, grace, timeout, devices, max_bytes, is_sum=True, bits=bits)
        with fetching.MeanFile(out) as sink:
            gathered = self._gather(request, sink, on_progress)
            mean = Mean(**vars(gathered), arrays=sink.deliver(self._restore))
        self._acknowledge(mean)
        return mean

    def collect(
        self,
        folder: StrPath,
        quorum: int | float | None = None,
        grace: float = 0,
        timeout: float | None = None,
        *,
        devices: Iterable[str] | None = None,
        max_bytes: int | None = None,
        on_progress: Callable[[ReplyProgress], object] | None = None,
    ) -> Replies:
        """Fetches each reply as it is, into `folder`. It returns when `average` would, and resumes an earlier call."""
        request = self._request(quorum, grace, timeout, devices, max_bytes, is_sum=False)
        gathered = self._gather(request, sink := fetching.CopiesFolder(folder, self.round), on_progress)
        self._acknowledge(replies := Replies(**vars(gathered), files=sink.deliver()))
        return replies

    def _acknowledge(self, stored: _Gathered) -> None:
        """A call that has failed will be made again, and then needs all the replies."""
        with suppress(TreecastError):  # The devices then only keep their replies for longer.
            if stored.quorum_met:
                client.call(self._folder, control.Acknowledge(stored.round, frozenset(stored.weights)), bool)

    def _request(
        self,
        quorum: int | float | None,
        grace: float,
        timeout: float | None,
        devices: Iterable[str] | None,
        max_bytes: int | None,
        *,
        is_sum: bool,
        bits: int | None = None,
    ) -> control.Gather:
        _check_spans(grace, timeout)
        if max_bytes is not None and not (isinstance(max_bytes, int | float) and max_bytes >= 1):
            raise UsageError(f"max_bytes must be a positive number, not {max_bytes!r}.")
        most = int(min(max_bytes, 1 << 53)) if max_bytes else None
        only = submission.selection(devices, None, None).ids
        needed = quorum_count(quorum, len(only) or self.recipients)
        return control.Gather(self.round, is_sum, needed, float(grace), timeout, most, bits, only)

    def _gather(
        self, request: control.Gather, sink: fetching.Sink, on_progress: Callable[[ReplyProgress], object] | None
    ) -> _Gathered:
        def tell(progress: control.GatherProgress) -> None:
            if on_progress:
                on_progress(
                    ReplyProgress(
                        progress.replied, progress.counted, len(request.only) or self.recipients, progress.fraction
                    )
                )

        began = time.monotonic()
        done = fetching.gather(self._folder, request, sink, tell)
        counted = dict(sorted(sink.counted.items()))
        return _Gathered(
            done.round,
            {name: each.weight for name, each in counted.items()},
            {name: json.loads(each.metrics or b"{}") for name, each in counted.items()},
            done.missing,
            len(counted) >= max(1, request.needed),
            time.monotonic() - began,
            done.wire_bytes,
        )

    def cancel(self) -> None:
        """Stops the round. Devices that already have the model keep it."""
        client.call(self._folder, control.Cancel(self.round), control.Cancelled)

    def _watch(self, until: int = 0, seconds: float = 0, *, names: bool = False) -> control.RoundProgress:
        return client.call(self._folder, control.Watch(self.round, until, seconds, names), control.RoundProgress)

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
        model: Payload,
        to: Iterable[str] | None = None,
        *,
        sites: Iterable[str] | None = None,
        labels: Iterable[str] | None = None,
        sample: int | None = None,
        seed: int | None = None,
        topology: Literal["striped", "binary"] = "striped",
        name: str | None = None,
        channel: str = DEFAULT_CHANNEL,
        standing: bool = False,
        metadata: Mapping[str, Any] | None = None,
        expires: float | None = None,
        dtype: Literal["bfloat16", "float16"] | None = None,
    ) -> Delivery:
        """Starts a round with a snapshot of `model`, and returns without waiting for devices.

        `model` is a dict of arrays, bytes, or a file's or a folder's path. With `expires`, the channel is removed that
        many seconds from now, unless it is published to again. With `dtype`, float arrays travel in 16 bits, and
        `average` adds the devices' mean change to the exact ones.
        """
        began = time.monotonic()
        request = submission.request_for(
            model,
            selection=submission.selection(to, sites, labels),
            name=name,
            channel=channel,
            metadata=metadata,
            sample=sample,
            seed=seed,
            topology=topology,
            standing=standing,
            expires=expires,
        )
        if dtype is None:
            return Delivery(self.folder, submission.submit(self.folder, model, request), began)
        if not isinstance(model, Mapping):
            raise UsageError("dtype is for a dict of arrays. Load the file first, or leave dtype out.")
        from coordinator.master import Master  # Only now, so that other commands start fast.

        master = Master()
        started = submission.submit(self.folder, master.round_off(model, dtype), request)
        return Delivery(self.folder, started, began, master.restore)

    def delivery(self, round: int | None = None, *, channel: str | None = None) -> Delivery:
        """A round that has already started, such as before this program was restarted. By default, the latest."""
        if round is not None and not (isinstance(round, int) and 0 < round <= 1 << 53):
            raise UsageError(f"A round is a number from 1 on, not {round!r}.")
        request = control.Recall(round, None if channel is None else check_channel(channel))
        return Delivery(self.folder, client.call(self.folder, request, control.Started), time.monotonic())

    def remove_channel(self, channel: str) -> None:
        """Ends its rounds, and deletes its models on every device, on absent ones when they return."""
        client.call(self.folder, control.RemoveChannel(check_channel(channel)), int)

    def online(self) -> list[str]:
        """The ids of the devices that are connected now."""
        fleet = client.call(self.folder, control.Describe(), control.FleetView)
        return [device.id for device in fleet.devices if device.online]


def quorum_count(quorum: int | float | None, recipients: int) -> int:
    if quorum is None:
        return recipients
    if isinstance(quorum, float) and 0 < quorum <= 1:
        return min(recipients, max(1, math.ceil(round(quorum * recipients, 9))))
    if isinstance(quorum, int) and 0 < quorum <= recipients:
        return quorum
    if isinstance(quorum, int) and quorum > recipients:
        raise UsageError(f"A quorum of {quorum} is more than the {recipients} recipients. Lower it.")
    raise UsageError(
        f"The quorum must be a count from 1 to {recipients} or a share above 0 and up to 1.0, not {quorum!r}."
    )


def _check_spans(grace: float, timeout: float | None) -> None:
    if not all(isinstance(span, int | float) and span >= 0 for span in (grace, 0 if timeout is None else timeout)):
        raise UsageError("grace and timeout must be numbers of seconds, 0 or more.")
