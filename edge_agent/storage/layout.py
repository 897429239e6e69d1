"""How stored models lie on disk, for the agent that writes them and the programs that read them.

A model is `models/CHANNEL/ROUND-SHA256/NAME`, a file or a folder; the default channel's paths leave its name out. Its
seal, `seals/CHANNEL/ROUND-SHA256`, says which entry that is and how it looked when the agent last hashed it. So a
reader checks a model with one `stat` for each file, and hashes only a model that has been touched.
"""

import errno
import fcntl
import json
import os
import re
import stat
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path

from treecast_core.protocol.names import DEFAULT_CHANNEL, METADATA_FILE, NAME_PATTERN

MODELS_FOLDER = "models"
SEALS_FOLDER = "seals"
CURRENT_FOLDER = "current"
REPLIES_FOLDER = "replies"


@dataclass(frozen=True)
class Seal:
    """A folder's numbers are sums over its files."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int  # A program can set a file's modification time back, but not this one.
    entries: int = 1

    @staticmethod
    def of(path: Path) -> "Seal | None":
        """How the model looks now, or None if it is not all there."""
        try:
            found = path.stat()
            if stat.S_ISDIR(found.st_mode):
                return _seal_of_folder(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EIO):
                return None
            raise
        if not stat.S_ISREG(found.st_mode):
            return None
        return Seal(path.name, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    def encode(self) -> bytes:
        return json.dumps(astuple(self)).encode()


def _seal_of_folder(path: Path) -> Seal | None:
    from treecast_core.relay.content import folders, manifest  # Most readers never need them, and they load OpenSSL.

    top, size, modified, changed, count = os.fsencode(path) + b"/", 0, 0, 0, 0
    for entry in folders.manifest_of(path) or ():
        found, count = os.stat(top + entry.path), count + 1
        if entry.kind == manifest.EntryKind.FOLDER:
            if not stat.S_ISDIR(found.st_mode):
                return None
        elif stat.S_ISREG(found.st_mode) and found.st_size == entry.size:
            size, modified, changed = size + entry.size, modified + found.st_mtime_ns, changed + found.st_ctime_ns
        else:
            return None
    return Seal(path.name, size, modified, changed, count)


FOLDER_NAME = re.compile(r"([1-9][0-9]{0,15})-([0-9a-f]{64})")


def folder_name(round_number: int, sha256: bytes) -> str:
    return f"{round_number}-{sha256.hex()}"


def reply_path(agent_folder: Path, round_number: int, model: bytes) -> Path:
    return agent_folder / REPLIES_FOLDER / folder_name(round_number, model)


def channel_folder(parent: Path, channel: str) -> Path:
    return parent if channel == DEFAULT_CHANNEL else parent / channel


@dataclass(frozen=True)
class ModelFolder:
    """The folder of one round's model. Users may keep files of their own in it."""

    agent_folder: Path
    channel: str
    round: int
    sha256: bytes

    @property
    def path(self) -> Path:
        return channel_folder(self.agent_folder / MODELS_FOLDER, self.channel) / folder_name(self.round, self.sha256)

    @property
    def seal_path(self) -> Path:
        return channel_folder(self.agent_folder / SEALS_FOLDER, self.channel) / self.path.name

    def read_metadata(self) -> bytes:
        try:
            return (self.path / METADATA_FILE).read_bytes()
        except FileNotFoundError:
            return b""

    def read_seal(self) -> Seal | None:
        with suppress(OSError, ValueError, TypeError):  # Without its seal, a model is found by its hash.
            name, *numbers = json.loads(self.seal_path.read_bytes())
            return Seal(os.path.basename(name), *numbers)
        return None

    def is_unchanged(self, seal: Seal) -> bool:
        return Seal.of(self.path / seal.name) == seal

    def find_model(self) -> Seal | None:
        """The file or folder that has the model's bytes, if one has."""
        seal = self.read_seal()
        unreadable = None
        for name in [seal.name] if seal else sorted(os.listdir(self.path)):
            try:
                found = Seal.of(self.path / name)
                if not found or (seal and found.size != seal.size):
                    continue
                if found == seal or _hash_once(self.path, found) == self.sha256:
                    return found
            except PermissionError as error:  # It may only be somebody's private file beside the model.
                unreadable = error
        if unreadable:
            raise unreadable
        return None

    def lock(self, *, exclusive: bool) -> int | None:
        """Returns a descriptor that holds the lock until it is closed, or None if the folder is gone or taken.

        Readers share the lock for as long as they hold the model. The agent needs it alone to delete one.
        """
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd


@lru_cache(maxsize=256)
def _hash_once(folder: Path, seal: Seal) -> bytes:
    from treecast_core.relay.content import folders, sources

    return sources.hash_model(folder / seal.name, folders.manifest_of(folder / seal.name))


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def model_folders(agent_folder: Path, channel: str, listed_in: str = MODELS_FOLDER) -> list[ModelFolder]:
    """Newest first."""
    names = names_in(channel_folder(agent_folder / listed_in, channel))
    matches = filter(None, (FOLDER_NAME.fullmatch(name) for name in names))
    folders = [ModelFolder(agent_folder, channel, int(match[1]), bytes.fromhex(match[2])) for match in matches]
    return sorted(folders, key=lambda folder: -folder.round)


def stored_channels(agent_folder: Path, listed_in: str = MODELS_FOLDER) -> list[str]:
    """Those that have a model. A channel's name is too short to be taken for a model's folder."""
    names = {DEFAULT_CHANNEL, *(name for name in names_in(agent_folder / listed_in) if re.match(NAME_PATTERN, name))}
    found = []
    for name in sorted(names):
        with suppress(PermissionError):  # A disk of its own may have others' folders too.
            found += [name] if model_folders(agent_folder, name, listed_in) else []
    return found
