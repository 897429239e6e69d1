"""Checks the arguments of a publish, and hands the model to `serve`."""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from coordinator import control
from treecast_core.errors import UsageError, reason
from treecast_core.protocol.messages import MAX_METADATA_BYTES
from treecast_core.protocol.names import MANIFEST_FILE, METADATA_FILE, check_channel, check_name, is_file_name
from treecast_core.system.files import StrPath

MAX_METADATA_DEPTH = 8
UNNAMED = "model.bin"
PIPE_BUFFER_BYTES = 64 << 10

Bytes = bytes | bytearray | memoryview
ModelFile = StrPath | Bytes
Names = Iterable[str] | None


def selection(to: Names, sites: Names, labels: Names) -> control.Selection:
    def listed(names: Names, what: str) -> frozenset[str]:
        found = [] if names is None else [names] if isinstance(names, str) else [str(each) for each in names]
        if names is not None and not found:  # An unset variable must not mean the whole fleet.
            raise UsageError(f"The selection names no {what}. Give one, or leave the selection out.")
        return frozenset(check_name(each, what) for each in found)

    return control.Selection(listed(to, "device id"), listed(sites, "site name"), listed(labels, "label"))


def request_for(
    model: ModelFile,
    *,
    name: str | None,
    channel: str,
    metadata: Mapping[str, Any] | None,
    sample: int | None,
    seed: int | None,
    topology: str,
    standing: bool,
    expires: float | None = None,
    **others: object,
) -> control.Publish:
    if not isinstance(model, str | os.PathLike | Bytes):
        raise UsageError(f"The model must be a path or bytes, not {type(model).__name__}.")
    if model == "":  # An unset variable must not mean the working folder.
        raise UsageError("The model's path is empty. Give a file or a folder.")
    if seed is not None and sample is None:
        raise UsageError("A seed only repeats a sample. Give the sample's size too.")
    if standing and sample is not None:
        raise UsageError("A sample cannot be standing, since no later device would match it. Leave one of them out.")
    if expires is not None and not (isinstance(expires, int | float) and expires > 0):
        raise UsageError(f"expires must be a number of seconds above 0, not {expires!r}.")
    name = name or (UNNAMED if isinstance(model, Bytes) else os.path.basename(os.path.abspath(model)))
    if not isinstance(name, str) or not is_file_name(name) or name in (MANIFEST_FILE, METADATA_FILE):
        raise UsageError(f"Devices cannot store a model named {name!r}. Give it a plain UTF-8 name, with no slash.")
    if topology not in ("striped", "binary"):
        raise UsageError(f"The topology must be 'striped' or 'binary', not {topology!r}.")
    fields = {
        "name": name,
        "channel": check_channel(channel),
        "metadata": _encode_metadata({} if metadata is None else metadata),
        "sample": sample,
        "seed": seed % (1 << 63) if isinstance(seed, int) else seed,
        "topology": topology,
        "standing": standing,
        "expires": expires,
    }
    try:
        return msgspec.convert(fields | others, control.Publish)
    except msgspec.ValidationError as error:
        raise UsageError(f"Cannot publish with these arguments: {error}.") from None


def _encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    too_large = UsageError(f"The metadata is over the limit of {MAX_METADATA_BYTES} bytes. Put the rest in the model.")
    count = 0

    def plain(value: object, depth: int) -> object:
        nonlocal count
        if (count := count + 1) > MAX_METADATA_BYTES:
            raise too_large
        if depth > MAX_METADATA_DEPTH:
            raise ValueError(f"it nests more than {MAX_METADATA_DEPTH} levels deep")
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise ValueError("its keys must be text")
            return {key: plain(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each, depth + 1) for each in value]
        return plain(value.tolist(), depth) if hasattr(value, "tolist") else value  # NumPy's and PyTorch's numbers.

    try:
        if not isinstance(metadata, Mapping):
            raise TypeError(f"it must be a dict, not {type(metadata).__name__}")
        encoded = json.dumps(plain(metadata, 0), allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot send this metadata: {error}. Give text, finite numbers, lists and dicts.") from None
    if len(encoded) > MAX_METADATA_BYTES:
        raise too_large
    return encoded if metadata else b""


def submit(folder: Path, model: ModelFile, request: control.Publish) -> control.Started:
    if not isinstance(model, Bytes) and os.path.isdir(model):
        return _submit_folder(folder, Path(model), request)
    with _opened(model) as fd:
        return control.call(folder, request, control.Started, [fd])


def _submit_folder(folder: Path, model: Path, request: control.Publish) -> control.Started:
    """Through a pipe, so that a large folder needs no second copy in /tmp."""
    from coordinator.packing import Folder  # Only now, so that other commands start fast.

    source = Folder(model, keys=folder / "keys")
    if source.is_empty:
        raise UsageError(f"The folder {model} is empty. Check that the model was saved there.")
    request.manifest = source.manifest
    reading, writing = os.pipe()
    with open(reading, "rb") as theirs, open(writing, "wb", PIPE_BUFFER_BYTES) as ours:

        def feed() -> None:
            theirs.close()
            with suppress(BrokenPipeError), ours:  # Then `serve` has refused it, and its reply says why.
                source.write_stream(ours)

        return control.call(folder, request, control.Started, [reading], feed)


@contextmanager
def _opened(model: ModelFile) -> Iterator[int]:
    with ExitStack() as files:
        try:
            if isinstance(model, Bytes):
                file = files.enter_context(tempfile.TemporaryFile())
                file.write(model)
            elif not stat.S_ISREG(os.fstat((source := files.enter_context(open(model, "rb"))).fileno()).st_mode):
                if not stat.S_ISFIFO(os.fstat(source.fileno()).st_mode):
                    raise OSError("it is not a file, a folder or a pipe")
                file = files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, file)
                if not file.tell():  # Otherwise a command that failed would replace the fleet's model with nothing.
                    raise UsageError("The pipe brought no bytes. Check the command that feeds it.")
            else:
                file = source  # type: ignore[assignment]
            file.flush()
        except OSError as error:
            what = "the model" if isinstance(model, Bytes) else model
            raise UsageError(
                f"Cannot read {what}: {reason(error)}. Give the path of a readable file or folder."
            ) from None
        yield file.fileno()
