"""What the grid and the mod tell each other, in a ConfigRecord that takes the place of the arrays."""

import logging
from collections.abc import Iterable, Mapping

import msgspec
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

log = logging.getLogger("flwr.treecast")

RECORD = "treecast"
MIN_BYTES = 32 << 10  # Smaller arrays stay in Flower.
MISSED = "treecast missed the model"
UNKNOWN_ERROR = 0  # Flower's code.


class WhoAreYou(msgspec.Struct, tag=True):
    pass


class Device(msgspec.Struct, tag=True):
    id: str


class Sent(msgspec.Struct, tag=True):
    """The message's `records` are this round's model. With `weight_key`, the reply will be summed."""

    channel: str
    round: int
    sha256: str
    seconds: float
    weight_key: str | None
    records: list[str] = []
    order: list[str] = []  # Of all the message's records.


class Replied(msgspec.Struct, tag=True):
    """The reply's `records` are with the node's agent."""

    records: list[str]
    order: list[str]


class SendAgain(msgspec.Struct, tag=True):
    """Asks for the arrays of a reply through Flower."""

    sent: Sent
    records: list[str]


Note = WhoAreYou | Device | Sent | Replied | SendAgain


def alone(note: Note) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({"note": msgspec.msgpack.encode(note)})})


def read(message: Message) -> Note | None:
    record = message.content.config_records.get(RECORD) if message.has_content() else None
    if record is None or not isinstance(data := record.get("note"), bytes):
        return None
    try:
        note: Note = msgspec.msgpack.decode(data, type=Note)
    except msgspec.DecodeError:
        return None
    return note


def lightened(content: RecordDict, records: Iterable[str], note: Sent | Replied) -> RecordDict:
    """Strategies share one RecordDict among messages, so it is never edited."""
    note = msgspec.structs.replace(note, records=list(records), order=list(content))
    return RecordDict({**{name: each for name, each in content.items() if name not in note.records}, **alone(note)})


def restored(content: RecordDict, records: Mapping[str, ArrayRecord], note: Sent | Replied) -> RecordDict:
    every = {**content, **records}
    return RecordDict({name: every[name] for name in note.order if name in every})


def weight_of(content: RecordDict, key: str) -> float | None:
    """As Flower's strategies find it."""
    weights = [record.get(key) for record in content.metric_records.values()]
    return float(weights[0]) if len(weights) == 1 and isinstance(weights[0], int | float) else None
