"""The node's half: puts the arrays back before the app sees the message."""

import logging
from collections.abc import Callable
from hashlib import sha256
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from edge_agent import Models, TreecastError
from treecast_flower import packing

log = logging.getLogger("flwr.treecast")

RECORD = "treecast"  # With a `sha256`, it stands for arrays. Empty, it asks for the node's device id.
MISSED = "treecast missed the model"
MISSED_CODE = 0  # Flower's "unknown".


def treecast_mod(message: Message, context: Context, call_next: Callable[[Message, Context], Message]) -> Message:
    """Put it first in `ClientApp(mods=[...])`. It finds the agent in its default folder, or $TREECAST_AGENT_DIR."""
    if not message.has_content() or (note := message.content.config_records.get(RECORD)) is None:
        return call_next(message, context)
    if "sha256" not in note:
        return Message(RecordDict({RECORD: ConfigRecord({"device": Models().device_id or ""})}), reply_to=message)
    try:
        model = Models(channel=str(note["channel"])).wait_for(str(note["sha256"]), timeout=cast(float, note["seconds"]))
        data = model.path.read_bytes()
        model.release()
        if sha256(data).hexdigest() != note["sha256"]:
            raise TreecastError("the stored model is damaged")
    except (TreecastError, OSError) as error:
        log.warning("%s: %s", MISSED, error)
        return Message(Error(MISSED_CODE, f"{MISSED}: {error}"), reply_to=message)
    records = {**message.content, **packing.unpack(data)}
    message.content = RecordDict({name: records[name] for name in cast(list[str], note["order"])})
    return call_next(message, context)
