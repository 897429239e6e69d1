"""Checks the arguments of a publish, and hands the model to `serve`."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from coordinator import client, control
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.protocol import attachments
from treecast_core.protocol.names import MANIFEST_FILE, METADATA_FILE, check_channel, check_name, is_file_name
from treecast_core.system.files import Bytes, Payload, StrPath

UNNAMED, UNNAMED_ARRAYS = "model.bin", "model.safetensors"

Names = Iterable[str] | None


def selection(to: Names, sites: Names, labels: Names) -> control.Selection:
    def listed(names: Names, what: str) -> frozenset[str]:
        found = [] if names is None else [names] if isinstance(names, str) else [str(each) for each in names]
        if names is not None and not found:  # An unset variable must not mean the whole fleet.
            raise UsageError(f"The selection names no {what}. Give one, or leave the selection out.")
        return frozenset(check_name(each, what) for each in found)

    return control.Selection(listed(to, "device id"), listed(sites, "site name"), listed(labels, "label"))


def request_for(
    model: Payload,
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
    if not isinstance(model, str | os.PathLike | Bytes | Mapping):
        raise UsageError(f"The model must be a dict of arrays, a path or bytes, not {type(model).__name__}.")
    if model == "":  # An unset variable must not mean the working folder.
        raise UsageError("The model's path is empty. Give a file or a folder.")
    if seed is not None and sample is None:
        raise UsageError("A seed only repeats a sample. Give the sample's size too.")
    if standing and sample is not None:
        raise UsageError("A sample cannot be standing, since no later device would match it. Leave one of them out.")
    if expires is not None and not (isinstance(expires, int | float) and expires > 0):
        raise UsageError(f"expires must be a number of seconds above 0, not {expires!r}.")
    name = name or _name_of(model)
    if not isinstance(name, str) or not is_file_name(name) or name in (MANIFEST_FILE, METADATA_FILE):
        raise UsageError(f"Devices cannot store a model named {name!r}. Give it a plain UTF-8 name, with no slash.")
    if topology not in ("striped", "binary"):
        raise UsageError(f"The topology must be 'striped' or 'binary', not {topology!r}.")
    fields = {
        "name": name,
        "channel": check_channel(channel),
        "metadata": attachments.encode({} if metadata is None else metadata, "metadata"),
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


def _name_of(model: Payload) -> str:
    if isinstance(model, Mapping):
        return UNNAMED_ARRAYS
    return UNNAMED if isinstance(model, Bytes) else os.path.basename(os.path.abspath(model))


def submit(folder: Path, model: Payload, request: control.Publish) -> control.Started:
    if isinstance(model, Mapping):
        return _submit_arrays(folder, model, request)
    if not isinstance(model, Bytes) and os.path.isdir(model):
        return _submit_folder(folder, Path(model), request)
    with _opened(model) as fd:
        return client.call(folder, request, control.Started, fd)


def _submit_arrays(folder: Path, arrays: Mapping[str, Any], request: control.Publish) -> control.Started:
    from treecast_core.arrays import files  # Only now, so that other commands start fast.

    try:
        with tempfile.TemporaryDirectory() as home:
            files.save(arrays, path := Path(home, UNNAMED_ARRAYS))
            return submit(folder, path, request)
    except OSError as error:
        raise TreecastError(
            f"Cannot save the arrays in {tempfile.gettempdir()}: {reason(error)}. Set $TMPDIR."
        ) from None


def _submit_folder(folder: Path, model: Path, request: control.Publish) -> control.Started:
    from coordinator.packing import Folder  # Only now, so that other commands start fast.

    source = Folder(model, keys=folder / "keys")
    if source.is_empty:
        raise UsageError(f"The folder {model} is empty. Check that the model was saved there.")
    request.manifest = source.manifest
    return client.call(folder, request, control.Started, source.write_stream)


@contextmanager
def _opened(model: StrPath | Bytes) -> Iterator[int]:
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
