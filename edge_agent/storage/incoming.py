"""A channel's model on its way in: first partial, and then on trial if the device has an `accept_model`.

Every method that changes something blocks, and must run on the disk's one thread.
"""

import errno
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from edge_agent.storage.layout import MODELS_FOLDER, channel_folder, names_in
from treecast_core.protocol.messages import RoundConfig
from treecast_core.protocol.names import MANIFEST_FILE, METADATA_FILE
from treecast_core.relay.content import folders
from treecast_core.relay.content.manifest import EntryKind
from treecast_core.system.files import PRIVATE, allocate, remove, set_mode
from treecast_core.system.libc import sync_disk_of

INCOMING, INCOMING_ON_OWN_DISK = "incoming", f"{MODELS_FOLDER}/.incoming"
PARTIAL_FOLDER = "model"  # Within its `.part`, beside its manifest.
OURS = r"[0-9a-f]{64}\.part|\.trial-[0-9a-f]{64}"


class Incoming:
    def __init__(self, agent_folder: Path, channel: str) -> None:
        self._agent_folder, self._channel = agent_folder, channel

    def _in_channel(self, parent: str) -> Path:
        return channel_folder(self._agent_folder / parent, self._channel)

    def part(self, sha256: bytes) -> Path:
        """Beside `models/`, or inside it if that is a disk of its own, because a rename cannot leave its disk."""
        models = self._agent_folder / MODELS_FOLDER
        is_own_disk = models.exists() and _is_other_disk(models, self._agent_folder)
        return self._in_channel(INCOMING_ON_OWN_DISK if is_own_disk else INCOMING) / f"{sha256.hex()}.part"

    def trial(self, sha256: bytes) -> Path:
        """A folder that the agent's group can read, and in which no reader looks for models."""
        return self._in_channel(MODELS_FOLDER) / f".trial-{sha256.hex()}"

    def clear(self, keep: Path | None = None) -> None:
        for parent in map(self._in_channel, (INCOMING, INCOMING_ON_OWN_DISK, MODELS_FOLDER)):
            for name in names_in(parent):
                if re.fullmatch(OURS, name) and parent / name != keep:
                    remove(parent / name)

    def reserve(self, config: RoundConfig, twin: Path | None) -> tuple[Path, bool]:
        """Where the round's chunks go, and whether some of them may be there already. A twin has the same bytes."""
        part = self.part(config.sha256)
        for name in set(names_in(trial := self.trial(config.sha256))) - {MANIFEST_FILE, METADATA_FILE}:
            self.salvage(trial / name, config.sha256)  # If it is something else, hashing shows that.
        self.clear(keep=None if twin else part)
        _make_private_parents(part)
        path, is_resumed = part / PARTIAL_FOLDER if config.manifest_sha256 else part, part.exists()
        try:
            if twin:
                _duplicate(twin, path)
            elif config.manifest_sha256:
                is_resumed = _reserve_folder(path, config.size)
            else:
                _reserve_file(path, config.size)
        except OSError:
            if not is_resumed:
                remove(part)  # A failed reservation can keep all the space that it did get.
            raise
        return path, is_resumed or twin is not None

    def salvage(self, model: Path, sha256: bytes) -> None:
        """Makes it the partial model if it can be, so that only the chunks that it lacks are fetched."""
        part = self.part(sha256)
        if not os.path.lexists(model) or part.is_file() or (part / PARTIAL_FOLDER).exists():
            return
        found, manifest = model.lstat(), model.with_name(MANIFEST_FILE)
        # Writing through a link would change a file that is somebody else's too.
        if stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not manifest.exists():
            _make_private_parents(part)
            model.rename(part)
        elif stat.S_ISDIR(found.st_mode) and manifest.exists():
            _make_private_parents(part / PARTIAL_FOLDER)
            manifest.rename(part / MANIFEST_FILE)
            model.rename(part / PARTIAL_FOLDER)

    def remove_channel(self) -> None:
        self.clear()
        for parent in (INCOMING, INCOMING_ON_OWN_DISK):
            with suppress(OSError):
                (self._agent_folder / parent / self._channel).rmdir()


def _make_private_parents(path: Path) -> None:
    if not path.parent.is_dir():
        _make_private_parents(path.parent)
        path.parent.mkdir(0o700)


def _reserve_file(path: Path, size: int) -> None:
    path.touch()
    set_mode(path, PRIVATE)
    with path.open("r+b") as file:
        allocate(file.fileno(), size)


def _reserve_folder(path: Path, size: int) -> bool:
    """Returns whether it was begun before. A new one is laid out once its manifest has come."""
    _make_private_parents(path)
    try:
        manifest = folders.read_manifest(path.with_name(MANIFEST_FILE))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO):
            raise
        remove(path)
        if shutil.disk_usage(path.parent).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        return False
    folders.lay_out(path, manifest)
    return True


def _duplicate(model: Path, copy: Path) -> None:
    pairs = [(model, copy)]
    if (manifest := folders.manifest_of(model)) is not None:
        pairs = []
        _make_private_parents(copy)
        copy.with_name(MANIFEST_FILE).write_bytes(manifest.compressed)
        copy.mkdir()
        for entry in manifest:
            if entry.kind == EntryKind.FOLDER:
                (copy / os.fsdecode(entry.path)).mkdir()
            else:
                pairs.append((model / os.fsdecode(entry.path), copy / os.fsdecode(entry.path)))
    has_copied = False
    for source, target in pairs:
        try:
            os.link(source, target)
        except OSError:  # Some disks, such as exFAT ones, have no hard links.
            has_copied = True
            shutil.copyfile(source, target)
    if has_copied:
        sync_disk_of(copy)


def _is_other_disk(one: Path, other: Path) -> bool:
    """A bind mount has its source's device number. So we also try to rename a file that does not exist from one to the
    other: Linux refuses a rename between mounts before it looks for the file."""
    try:
        os.rename(one / ".no-such-file", other / ".no-such-file")
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return one.stat().st_dev != other.stat().st_dev
