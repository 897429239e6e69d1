"""A trainer's side: checks a reply, and leaves it safely on disk for the agent."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edge_agent.replies import folder as replies
from edge_agent.storage.layout import ModelFolder, reply_path
from treecast_core.arrays import tensors
from treecast_core.errors import TreecastError, Untrusted, UsageError, reason
from treecast_core.protocol import attachments
from treecast_core.protocol.messages import MAX_FILE_BYTES
from treecast_core.relay.content import folders, sources
from treecast_core.relay.wire import frames
from treecast_core.system.files import AGENT, SHARED, Bytes, Payload, set_mode, set_owner, sync

UNKNOWN_SUFFIX = ".bin"


def hand_in(model: ModelFolder, model_path: Path, reply: Payload, weight: Any, metrics: Mapping[str, Any]) -> None:
    weight, encoded = _checked_weight(weight), attachments.encode(metrics, "metrics")
    folder = (path := reply_path(model.agent_folder, model.round, model.sha256)).parent
    try:
        _refuse_second(path, model.round)
        if not folder.is_dir():
            replies.make(folder)
            _share(folder, replies.OPEN_TO_GROUP)
        with (
            tempfile.TemporaryDirectory(prefix=replies.DRAFT_PREFIX, dir=folder) as home,
            replies.locked(Path(home), wait=True),
        ):
            _share(Path(home), replies.OPEN_TO_GROUP)
            suffix = _write(reply, draft := Path(home, "reply"))
            note = _describe(model, model_path, draft, suffix, weight, encoded)
            with draft.open("ab") as file:
                file.write(note.encode())
            _share(draft, SHARED)
            sync(draft)
            with replies.locked(folder, wait=True):
                _refuse_second(path, model.round)
                draft.rename(path)
        sync(folder)
    except PermissionError as error:
        advice = f"Add this user to the group {AGENT.service}, and see that the agent has run since its upgrade."
        raise UsageError(f"Cannot store the reply in {folder}: {reason(error)}. {advice}") from None
    except OSError as error:
        raise TreecastError(f"Cannot store the reply in {folder}: {reason(error)}. Check that disk.") from None
    replies.ring(folder)


def _checked_weight(given: Any) -> float:
    try:
        weight = math.nan if isinstance(given, str | bytes | bool) else float(given)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        weight = math.nan
    if not frames.MIN_WEIGHT <= weight <= frames.MAX_WEIGHT:
        raise UsageError(
            f"The weight must be a positive number, from {frames.MIN_WEIGHT:g} to {frames.MAX_WEIGHT:g}, "
            f"not {given!r}. It is usually the count of examples."
        )
    return weight


def _refuse_second(path: Path, number: int) -> None:
    if os.path.lexists(path):
        raise TreecastError(f"This device has already replied to round {number}, and that reply stands.")


def _share(path: Path, mode: int) -> None:
    """Gives the path its parent's group, and as root its owner too, so that the agent can use it."""
    parent = path.parent.stat()
    set_owner(path, parent.st_uid if os.geteuid() == 0 else -1, parent.st_gid)
    set_mode(path, mode)


def _write(reply: Payload, draft: Path) -> str:
    """Returns its file name's suffix, if it has one."""
    if isinstance(reply, Mapping):
        from treecast_core.arrays import files

        files.save(reply, draft)
        return tensors.SUFFIX
    if isinstance(reply, Bytes):
        draft.write_bytes(reply)
        return ""
    if not isinstance(reply, str | os.PathLike):
        raise UsageError(f"A reply must be a dict of arrays, a path or bytes, not {type(reply).__name__}.")
    try:
        source = open(reply, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"Cannot read {reply}: {reason(error)}. Give the path of one readable file.") from None
    with source, draft.open("wb") as copy:
        shutil.copyfileobj(source, copy)
        if not (copy.tell() or source.seekable()):
            raise UsageError("The pipe brought no bytes. Check the command that feeds it.")
    return suffix if re.match(frames.SUFFIX_PATTERN, suffix := Path(reply).suffix) else ""


def _describe(
    model: ModelFolder, model_path: Path, draft: Path, suffix: str, weight: float, metrics: bytes
) -> replies.Note:
    if (size := draft.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"The reply is over the limit of {MAX_FILE_BYTES >> 30} GiB. Reply with less.")
    with replies.opened(draft) as fd:
        try:
            index, suffix = tensors.read_index(sources.OpenFile(fd)), tensors.SUFFIX
        except Untrusted as error:
            if suffix.lower() == tensors.SUFFIX:
                raise UsageError(f"The reply is not a usable safetensors file: {error}. Save it again.") from None
            index = {}
        layout = [each.tensor for each in index.values()]
        is_summable = bool(layout) and all(tensor.dtype in tensors.STORED_AS for tensor in layout)
        digest = tensors.layout_digest(layout) if is_summable else None
        sha256, suffix = sources.hash_model(draft, None), suffix or UNKNOWN_SUFFIX
        notice = frames.Notice(model.round, model.sha256, size, sha256, suffix, weight, metrics, digest)
        if not is_summable:
            return replies.Note(model.channel, notice)
        from treecast_core.arrays.replies import survey

        surveyed, checksums = survey(
            index, tensors.model_index(sources.OnDisk(model_path), folders.manifest_of(model_path))
        )
    if len(encoded := tensors.encode_layout(layout)) + len(surveyed) > frames.MAX_DESCRIPTION_BYTES:
        raise UsageError("The names of the reply's tensors are over the limit of size. Shorten them.")
    return replies.Note(model.channel, notice, surveyed, encoded, checksums)
