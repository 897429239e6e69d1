"""The server's half: a grid that takes large shared arrays out of messages, and puts those of the replies back."""

import math
import sys
import time
import traceback
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from coordinator import Coordinator, Delivery, TreecastError
from treecast_core.system.files import StrPath
from treecast_flower import messaging, naming, notes, replies, strategies
from treecast_flower.batching import Batcher
from treecast_flower.notes import MIN_BYTES, MISSED, RECORD, log
from treecast_flower.replies import Carried, EarlyMean, Lightened

ASK_SECONDS = 60
ASK_AGAIN_SECONDS = RESEND_SECONDS = 600
BATCH_SECONDS = 0.5
MIN_WAIT_SECONDS = 60
WAIT_FACTOR = 5
EXPIRY_SECONDS = 24 * 3600  # For the channel of a run that was killed.


@dataclass
class _Load:
    """Arrays that travel as one file. A channel has one target at a time, so a message makes one file at most."""

    records: dict[str, ArrayRecord]
    messages: list[Message] = field(default_factory=list)


class TreecastGrid(Grid):
    """Wraps the grid that a ServerApp is given. `folder` is the coordinator's.

    With `strategy`, its training replies are summed on the way, if it is known to need only their weighted mean.
    A node waits `wait_seconds` for its model (default: five times the expected time, and a minute at least) before
    the arrays are sent again through Flower.
    """

    def __init__(
        self,
        grid: Grid,
        folder: StrPath | None = None,
        *,
        strategy: Strategy | None = None,
        wait_seconds: float | None = None,
    ) -> None:
        self._strategy = strategy
        self._grid, self._coordinator, self._wait_seconds = grid, Coordinator(folder), wait_seconds
        self._devices: dict[int, tuple[str, float]] = {}  # Each node's device, or none, and until when we believe it.
        self._channels: set[str] = set()
        # The run's own grid lives as long as the run does, however often it is wrapped.
        weakref.finalize(grid, _remove_channels, self._coordinator, self._channels)
        self._batcher: Batcher[Delivery] = Batcher()
        self._carried: dict[str, Carried] = {}  # By the message's id.
        self._resent: dict[str, str] = {}  # The caller's id, and the id of the whole message sent in its place.

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    @property
    def _channel(self) -> str:
        return f"flower-{self._grid.run.run_id}"

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        # The caller may be a wrapper around the given strategy, or other code that needs each node's own arrays.
        keys = {strategies.weight_key(each) for each in (self._strategy, _caller())}
        ids = self._push(list(messages), keys.pop() if len(keys) == 1 else None)
        early, deadline = self._start_summing(ids), time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            return self._complete(messaging.await_replies(self._pull, ids, timeout), early, deadline)
        finally:
            for mean in early.values():
                mean.call_off()
            for message_id in ids:
                self._forget(message_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._push(list(messages), None)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._complete(self._pull(message_ids), {}, math.inf)

    def _push(self, batch: list[Message], weight_key: str | None) -> list[str]:
        carried: list[tuple[Carried, RecordDict]] = []
        is_training = all(each.metadata.message_type.partition(".")[0] == "train" for each in batch)
        try:
            for digest, load in _loads(batch).items():
                if not (published := self._publish(digest, load, alone=len(batch) == 1)):
                    continue
                carriers, delivery = published
                seconds = self._wait_seconds or max(MIN_WAIT_SECONDS, WAIT_FACTOR * delivery.expected_seconds)
                note = notes.Sent(
                    self._channel, delivery.round, delivery.sha256, seconds, weight_key if is_training else None
                )
                for message in carriers:
                    carried.append((Carried(message, self._device_of(message), delivery, note), message.content))
                    message.content = notes.lightened(message.content, load.records, note)
            ids = list(self._grid.push_messages(batch))
        finally:
            for each, whole in carried:
                each.whole.content = whole
        self._carried.update((each.whole.metadata.message_id, each) for each, _ in carried)
        return ids

    def _start_summing(self, ids: list[str]) -> dict[int, EarlyMean]:
        devices: dict[Delivery, set[str]] = {}
        for carried in filter(None, map(self._carried.get, ids)):
            if carried.note.weight_key is not None:
                devices.setdefault(carried.delivery, set()).add(carried.device)
        return {delivery.round: EarlyMean(delivery, names) for delivery, names in devices.items()}

    def _pull(self, message_ids: Iterable[str]) -> list[Message]:
        """A node that has missed its model is sent the whole message."""
        asked = {self._resent.get(message_id, message_id): message_id for message_id in message_ids}
        arrived = []
        for reply in self._grid.pull_messages(list(asked)):
            message_id = asked[reply.metadata.reply_to_message_id]
            has_missed = reply.has_error() and (reply.error.reason or "").startswith(MISSED)
            if has_missed and (carried := self._forget(message_id)):
                log.warning("treecast: %s missed the model; sending it through Flower", carried.device)
                whole = messaging.like(carried.whole, carried.whole.content)
                if resent := next(iter(self._grid.push_messages([whole])), None):
                    self._resent[message_id] = resent
                    continue
            vars(reply.metadata)["_reply_to_message_id"] = message_id  # Flower offers no setter.
            arrived.append(reply)
        return arrived

    def _complete(self, arrived: list[Message], early: dict[int, EarlyMean], deadline: float) -> list[Message]:
        lightened = [
            Lightened(reply, note, carried)
            for reply in arrived
            if (carried := self._forget(reply.metadata.reply_to_message_id))
            if isinstance(note := notes.read(reply), notes.Replied)
        ]
        return replies.complete(
            self._grid, arrived, lightened, early, min(RESEND_SECONDS, max(ASK_SECONDS, deadline - time.monotonic()))
        )

    def _forget(self, message_id: str) -> Carried | None:
        self._resent.pop(message_id, None)
        return self._carried.pop(message_id, None)

    def _publish(self, digest: str, load: _Load, *, alone: bool) -> tuple[list[Message], Delivery] | None:
        """Returns the messages whose nodes will get the arrays by treecast, and their round."""

        def publish(devices: set[str]) -> Delivery:
            self._channels.add(channel := self._channel)
            arrays = naming.to_arrays(load.records.values())
            delivery = self._coordinator.publish(arrays, devices, channel=channel, expires=EXPIRY_SECONDS)
            log.info("treecast: round %d carries the model to %d nodes", delivery.round, len(devices))
            return delivery

        try:
            online = set(self._coordinator.online())
            self._ask_for_devices(load.messages)
            devices = {message.metadata.dst_node_id: self._device_of(message) for message in load.messages}
            if plain := [device or f"node {node}" for node, device in devices.items() if device not in online]:
                log.warning("treecast: no agent is online for %s; all goes through Flower there", ", ".join(plain))
            if carriers := [message for message in load.messages if self._device_of(message) in online]:
                recipients = online.intersection(devices.values())
                return carriers, self._batcher.join(digest, recipients, BATCH_SECONDS * alone, publish)
        except TreecastError as error:
            log.warning("treecast: %s The model goes through Flower", error)
        return None

    def _device_of(self, message: Message) -> str:
        return self._devices[message.metadata.dst_node_id][0]

    def _ask_for_devices(self, messages: list[Message]) -> None:
        """Node ids change, so each node is asked."""
        unknown = {
            message.metadata.dst_node_id: messaging.like(message, notes.alone(notes.WhoAreYou()))
            for message in messages
            if self._devices.get(message.metadata.dst_node_id, ("", -math.inf))[1] < time.monotonic()
        }
        found = dict.fromkeys(unknown, ("", time.monotonic() + ASK_AGAIN_SECONDS))
        for node, answer in zip(unknown, messaging.ask(self._grid, list(unknown.values()), ASK_SECONDS), strict=True):
            if answer and isinstance(device := notes.read(answer), notes.Device) and device.id:
                found[node] = (device.id, math.inf)
        self._devices |= found


def _caller() -> object:
    """The object whose method has called `send_and_receive`, past any grids that pass the call on."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((frame.f_locals.get("self") for frame in frames if frame.f_code.co_name != "send_and_receive"), None)


def _remove_channels(coordinator: Coordinator, channels: set[str]) -> None:
    for channel in channels:
        with suppress(TreecastError):  # It is gone already, or will expire.
            coordinator.remove_channel(channel)


def _loads(batch: list[Message]) -> dict[str, _Load]:
    """By digest, since legacy strategies copy the arrays for each message.

    Arrays that only one message of a batch has stay in Flower. A lone message is carried, since legacy strategies send
    one at a time.
    """
    digests: dict[int, str] = {}
    large: list[dict[str, ArrayRecord]] = []
    carried: dict[str, int] = {}
    for message in batch:
        records = message.content.array_records if message.has_content() and RECORD not in message.content else {}
        large.append({name: record for name, record in records.items() if record.count_bytes() >= MIN_BYTES})
        for record in large[-1].values():
            digest = digests[id(record)] = digests.get(id(record)) or _digest(record)
            carried[digest] = carried.get(digest, 0) + 1
    loads: dict[str, _Load] = {}
    for message, candidates in zip(batch, large, strict=True):
        shared = {name: each for name, each in candidates.items() if len(batch) == 1 or carried[digests[id(each)]] > 1}
        if shared:
            key = repr([(name, digests[id(record)]) for name, record in shared.items()])
            loads.setdefault(key, _Load(shared)).messages.append(message)
    return loads


def _digest(record: ArrayRecord) -> str:
    digest = sha256()
    for key, array in record.items():
        digest.update(repr((key, array.dtype, array.shape, array.stype, len(array.data))).encode())
        digest.update(array.data)
    return digest.hexdigest()
