"""Small exchanges with nodes, through the run's own grid."""

import math
import time
from collections.abc import Callable, Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

POLL_SECONDS = 0.25


def like(message: Message, content: RecordDict) -> Message:
    """It has the same type, or the node would run no mod."""
    about = message.metadata
    return Message(content, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=about.group_id)


def await_replies(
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


def ask(grid: Grid, questions: list[Message], timeout: float) -> list[Message | None]:
    """The answer to each question, if it came in time."""
    ids = list(grid.push_messages(questions)) if questions else []
    answers = {reply.metadata.reply_to_message_id: reply for reply in await_replies(grid.pull_messages, ids, timeout)}
    return [answers.get(question.metadata.message_id) for question in questions]
