"""Puts the arrays back into replies: their mean or each node's own by treecast, and failing that through Flower."""

import tempfile
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from flwr.app import ArrayRecord, Error, Message
from flwr.serverapp import Grid

from coordinator import Delivery, Mean, ReplyProgress, TreecastError
from treecast_core.arrays import files
from treecast_flower import messaging, naming, notes
from treecast_flower.notes import UNKNOWN_ERROR, log

STALL_SECONDS = 45
MALFORMED = (ValueError, TypeError, LookupError)  # Nodes choose the names of their arrays.


@dataclass(frozen=True)
class Carried:
    """A message whose arrays went by treecast."""

    whole: Message
    device: str
    delivery: Delivery
    note: notes.Sent


@dataclass(frozen=True)
class Lightened:
    """A reply whose arrays are with its node's agent."""

    reply: Message
    note: notes.Replied
    carried: Carried

    def restore(self, records: Mapping[str, ArrayRecord]) -> None:
        self.reply.content = notes.restored(self.reply.content, records, self.note)


class Patience:
    """Ends a call whose progress has stopped, although its devices are known to have replied."""

    def __init__(self, *, have_replied: bool) -> None:
        self.have_replied, self.is_called_off = have_replied, False
        self._best, self._since = 0.0, time.monotonic()

    def __call__(self, progress: ReplyProgress) -> None:
        if progress.fraction != self._best or not self.have_replied:
            self._best, self._since = progress.fraction, time.monotonic()
        if self.is_called_off or time.monotonic() - self._since > STALL_SECONDS:
            raise TreecastError("The replies have stopped coming.")


class EarlyMean:
    """Sums while the nodes train and Flower brings their messages, in the hope that all of them will reply."""

    def __init__(self, delivery: Delivery, devices: Collection[str]) -> None:
        self._devices, self._patience, self._mean = set(devices), Patience(have_replied=False), Future[Mean]()
        threading.Thread(target=self._run, args=[delivery], daemon=True).start()

    def _run(self, delivery: Delivery) -> None:
        try:
            self._mean.set_result(delivery.average(devices=self._devices, on_progress=self._patience))
        except Exception as error:
            self._mean.set_exception(error)

    def of(self, devices: Collection[str]) -> Mean | None:
        """None if those that replied are not the ones that it hoped for."""
        if set(devices) != self._devices:
            self.call_off()
            return None
        self._patience.have_replied = True
        return self._mean.result()

    def call_off(self) -> None:
        self._patience.is_called_off = True


def complete(
    grid: Grid,
    replies: list[Message],
    lightened: list[Lightened],
    early: Mapping[int, EarlyMean],
    resend_seconds: float,
) -> list[Message]:
    """`early` is by round. A reply whose arrays come in neither way becomes an error."""
    rounds: dict[int, dict[str, Lightened]] = {}
    for each in lightened:
        rounds.setdefault(each.carried.note.round, {})[each.carried.device] = each
    for number, group in rounds.items():
        first = next(iter(group.values())).carried
        try:
            is_summed = first.note.weight_key is not None
            missing = _average(first, group, early.get(number)) if is_summed else _collect(first.delivery, group)
        except (TreecastError, OSError, *MALFORMED) as error:
            missing = dict.fromkeys(group, str(error))
        for device, why in missing.items():
            log.warning("treecast: the reply of %s comes through Flower: %s", device, why)
    lost = _ask_again(grid, [each for each in lightened if notes.read(each.reply)], resend_seconds)
    return [lost.get(id(reply), reply) for reply in replies]


def _average(first: Carried, group: Mapping[str, Lightened], early: EarlyMean | None) -> Mapping[str, str]:
    """Every reply that counts gets the same mean, which leaves the strategy's own weighted mean as it was."""
    mean = early and early.of(group)
    mean = mean or first.delivery.average(devices=group, on_progress=Patience(have_replied=True))
    if any(
        notes.weight_of(group[name].reply.content, first.note.weight_key or "") != weight
        for name, weight in mean.weights.items()
    ):
        raise TreecastError("A mod that comes before treecast_mod has changed a weight.")
    (shared,) = naming.to_records(mean.arrays, [""]).values()
    for each in map(group.__getitem__, mean.weights):
        each.restore({name: ArrayRecord(dict(shared)) for name in each.note.records})
    log.info("treecast: round %d summed %d replies on the way", mean.round, len(mean.weights))
    return mean.missing


def _collect(delivery: Delivery, group: Mapping[str, Lightened]) -> Mapping[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        replies = delivery.collect(folder, devices=group, on_progress=Patience(have_replied=True))
        missing = dict(replies.missing)
        for device, path in replies.files.items():
            try:
                group[device].restore(naming.to_records(files.load(path), group[device].note.records))
            except (TreecastError, *MALFORMED) as error:
                missing[device] = f"its arrays are malformed: {error}"
    log.info("treecast: round %d brought %d replies as they are", replies.round, len(replies.files))
    return missing


def _ask_again(grid: Grid, lacking: list[Lightened], seconds: float) -> dict[int, Message]:
    """Returns an error for each reply that it could not complete, by the reply's `id`."""
    questions = [
        messaging.like(each.carried.whole, notes.alone(notes.SendAgain(each.carried.note, each.note.records)))
        for each in lacking
    ]
    errors = {}
    for each, answer in zip(lacking, messaging.ask(grid, questions, seconds), strict=True):
        if answer and answer.has_content():
            each.restore(answer.content.array_records)
        else:
            cause = answer.error.reason if answer else "no answer"
            log.warning(why := f"treecast: the reply of {each.carried.device} is lost: {cause}")
            errors[id(each.reply)] = Message(Error(UNKNOWN_ERROR, why), reply_to=each.carried.whole)
    return errors
