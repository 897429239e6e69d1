"""The node's half: puts the arrays back before the app sees the message, and hands those of its reply to the agent."""

from collections.abc import Callable

import safetensors.numpy
from flwr.app import Context, Error, Message, RecordDict

from edge_agent import Model, Models, TreecastError
from edge_agent.replies.folder import read_bytes
from edge_agent.storage.layout import reply_path
from treecast_core.relay.content.sources import hash_model
from treecast_flower import naming, notes
from treecast_flower.notes import MIN_BYTES, MISSED, UNKNOWN_ERROR, log


def treecast_mod(message: Message, context: Context, call_next: Callable[[Message, Context], Message]) -> Message:
    """Put it first in `ClientApp(mods=[...])`. It finds the agent in its default folder, or $TREECAST_AGENT_DIR."""
    note = notes.read(message)
    if isinstance(note, notes.WhoAreYou):
        return Message(notes.alone(notes.Device(Models().device_id or "")), reply_to=message)
    if isinstance(note, notes.SendAgain):
        return _send_again(message, note)
    if not isinstance(note, notes.Sent):
        return call_next(message, context)
    try:
        model = _wait_for(note)  # Holding it keeps it, and so lets the device reply.
        message.content = notes.restored(message.content, naming.to_records(model.arrays(), note.records), note)
    except (TreecastError, OSError) as error:
        log.warning("%s: %s", MISSED, error)
        return Message(Error(UNKNOWN_ERROR, f"{MISSED}: {error}"), reply_to=message)
    reply = call_next(message, context)
    try:
        if reply.has_content():
            reply.content = _hand_over(reply.content, note)
    except TreecastError as error:
        log.warning("treecast: %s The reply of %s goes through Flower", error, Models().device_id)
    return reply


def _wait_for(note: notes.Sent) -> Model:
    models = Models(channel=note.channel)
    models.wait_for(after=note.round - 1, timeout=note.seconds)
    model = models.wait_for(note.sha256, timeout=0)
    if hash_model(model.path, None).hex() != note.sha256:
        raise TreecastError("the stored model is damaged")
    return model


def _hand_over(content: RecordDict, note: notes.Sent) -> RecordDict:
    """Returns what is left for Flower."""
    records = content.array_records
    if sum(record.count_bytes() for record in records.values()) < MIN_BYTES or notes.RECORD in content:
        return content
    arrays, weight = naming.to_arrays(records.values()), 1.0
    if note.weight_key is not None:
        addends, given = naming.as_addends(arrays), notes.weight_of(content, note.weight_key)
        if addends is None or given is None or len(records) > 1:
            raise TreecastError("Only one record of numbers with one weight can be summed.")
        arrays, weight = addends, given
    Models(channel=note.channel).reply(note.round, arrays, weight)
    return notes.lightened(content, records, notes.Replied([], []))


def _send_again(message: Message, note: notes.SendAgain) -> Message:
    try:
        data = read_bytes(reply_path(Models().folder, note.sent.round, bytes.fromhex(note.sent.sha256)))
    except OSError as error:
        return Message(Error(UNKNOWN_ERROR, f"treecast has lost the reply: {error}"), reply_to=message)
    return Message(RecordDict({**naming.to_records(safetensors.numpy.load(data), note.records)}), reply_to=message)
