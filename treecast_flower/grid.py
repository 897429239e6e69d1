"""The server's half: a grid that takes large shared arrays out of messages and publishes them."""

import math
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from coordinator import Coordinator, TreecastError
from treecast_core.system.files import StrPath
from treecast_flower import packing
from treecast_flower.gathering import Gatherer
from treecast_flower.mod import MISSED, RECORD, log

MIN_BYTES = 32 << 10
POLL_SECONDS = 0.5
ASK_SECONDS = 60
ASK_AGAIN_SECONDS = 600
GATHER_SECONDS = 0.5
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

    A node waits `wait_seconds` for its model (default: five times the expected time, and a minute at least) before
    the arrays are sent again through Flower.
    """

    def __init__(self, grid: Grid, folder: StrPath | None = None, *, wait_seconds: float | None = None) -> None:
        self._grid, self._coordinator, self._wait_seconds = grid, Coordinator(folder), wait_seconds
        self._devices: dict[int, tuple[str, float]] = {}  # Each node's device, or none, and until when we believe it.
        self._channels: set[str] = set()
        # The run's own grid lives as long as the run does, however often it is wrapped.
        weakref.finalize(grid, _remove_channels, self._coordinator, self._channels)
        self._gatherer: Gatherer[float] = Gatherer()
        self._lightened: dict[str, Message] = {}  # By id, whole, in case the node misses its model.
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
        ids = list(self.push_messages(messages))
        try:
            return _collect(self.pull_messages, ids, timeout)
        finally:
            for message_id in ids:
                self._forget(message_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        batch = list(messages)
        lightened: list[tuple[Message, RecordDict]] = []
        try:
            for digest, load in _loads(batch).items():
                carriers, seconds = self._publish(digest, load, alone=len(batch) == 1)
                for message in carriers:  # Strategies share one RecordDict among messages, so it is never edited.
                    lightened.append((message, whole := message.content))
                    note = ConfigRecord(
                        {"channel": self._channel, "sha256": digest, "seconds": seconds, "order": list(whole)}
                    )
                    rest = {name: record for name, record in whole.items() if name not in load.records}
                    message.content = RecordDict({**rest, RECORD: note})
            ids = list(self._grid.push_messages(batch))
        finally:
            for message, whole in lightened:
                message.content = whole
        self._lightened.update((message.metadata.message_id, message) for message, _ in lightened)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = {self._resent.get(message_id, message_id): message_id for message_id in message_ids}
        replies = []
        for reply in self._grid.pull_messages(list(asked)):
            message_id = asked[reply.metadata.reply_to_message_id]
            original = self._forget(message_id)
            if original and reply.has_error() and (reply.error.reason or "").startswith(MISSED):
                log.warning("treecast: node %d missed the model; sending it through Flower", reply.metadata.src_node_id)
                if resent := next(iter(self._grid.push_messages([_like(original, original.content)])), None):
                    self._resent[message_id] = resent
                    continue
            vars(reply.metadata)["_reply_to_message_id"] = message_id  # Flower offers no setter.
            replies.append(reply)
        return replies

    def _forget(self, message_id: str) -> Message | None:
        self._resent.pop(message_id, None)
        return self._lightened.pop(message_id, None)

    def _publish(self, digest: str, load: _Load, *, alone: bool) -> tuple[list[Message], float]:
        """Returns the messages whose nodes will get the arrays by treecast, and how long they should wait."""

        def publish(devices: set[str]) -> float:
            data, channel = b"".join(packing.parts(load.records)), self._channel
            self._channels.add(channel)
            delivery = self._coordinator.publish(
                data, devices, name="flower.arrays", channel=channel, expires=EXPIRY_SECONDS
            )
            log.info("treecast: round %d carries the model to %d nodes", delivery.round, len(devices))
            return float(self._wait_seconds or max(MIN_WAIT_SECONDS, WAIT_FACTOR * delivery.expected_seconds))

        try:
            online = set(self._coordinator.online())
            self._ask_for_devices(load.messages)
            devices = {message.metadata.dst_node_id: self._device_of(message) for message in load.messages}
            if plain := [node for node, device in devices.items() if device not in online]:
                log.warning("treecast: no agent is online for nodes %s; they get the model through Flower", plain)
            if carriers := [message for message in load.messages if self._device_of(message) in online]:
                recipients = online.intersection(devices.values())
                return carriers, self._gatherer.join(digest, recipients, GATHER_SECONDS * alone, publish)
        except TreecastError as error:
            log.warning("treecast: %s The model goes through Flower", error)
        return [], 0

    def _device_of(self, message: Message) -> str:
        return self._devices[message.metadata.dst_node_id][0]

    def _ask_for_devices(self, messages: list[Message]) -> None:
        """Node ids change, so each node is asked. The question has the real message's type, or no mod would run."""
        unknown = {
            message.metadata.dst_node_id: _like(message, RecordDict({RECORD: ConfigRecord()}))
            for message in messages
            if self._devices.get(message.metadata.dst_node_id, ("", -math.inf))[1] < time.monotonic()
        }
        if not unknown:
            return
        found = dict.fromkeys(unknown, ("", time.monotonic() + ASK_AGAIN_SECONDS))
        for reply in _collect(self._grid.pull_messages, self._grid.push_messages(list(unknown.values())), ASK_SECONDS):
            if reply.has_content() and (
                device := reply.content.config_records.get(RECORD, ConfigRecord()).get("device")
            ):
                found[reply.metadata.src_node_id] = (str(device), math.inf)
        self._devices |= found


def _remove_channels(coordinator: Coordinator, channels: set[str]) -> None:
    for channel in channels:
        with suppress(TreecastError):  # It is gone already, or will expire.
            coordinator.remove_channel(channel)


def _loads(batch: list[Message]) -> dict[str, _Load]:
    """By digest, since legacy strategies copy the arrays for each message. What only one node gets stays in Flower."""
    digests: dict[int, str] = {}
    large: list[dict[str, ArrayRecord]] = []
    carried: dict[str, int] = {}
    for message in batch:
        records = message.content.array_records if message.has_content() and RECORD not in message.content else {}
        large.append({name: record for name, record in records.items() if record.count_bytes() >= MIN_BYTES})
        for record in large[-1].values():
            digest = digests[id(record)] = digests.get(id(record)) or _digest({"": record})
            carried[digest] = carried.get(digest, 0) + 1
    loads: dict[tuple[tuple[str, str], ...], _Load] = {}
    for message, candidates in zip(batch, large, strict=True):
        shared = {name: each for name, each in candidates.items() if len(batch) == 1 or carried[digests[id(each)]] > 1}
        if shared:
            key = tuple((name, digests[id(record)]) for name, record in shared.items())
            loads.setdefault(key, _Load(shared)).messages.append(message)
    return {_digest(load.records): load for load in loads.values()}


def _digest(records: dict[str, ArrayRecord]) -> str:
    digest = sha256()
    for part in packing.parts(records):
        digest.update(part)
    return digest.hexdigest()


def _like(message: Message, content: RecordDict) -> Message:
    about = message.metadata
    return Message(content, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=about.group_id)


def _collect(
    pull: Callable[[list[str]], Iterable[Message]], ids: Iterable[str], timeout: float | None
) -> list[Message]:
    waiting, replies = {message_id for message_id in ids if message_id}, []
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while waiting:
        replies += list(pull(list(waiting)))
        waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        if time.monotonic() >= deadline:
            break
        time.sleep(POLL_SECONDS * bool(waiting))
    return replies
