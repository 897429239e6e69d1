"""How stored models lie on disk, for the agent that writes them and the programs that read them.

A model is `models/ROUND-SHA256/NAME`. Its seal, `seals/ROUND-SHA256`, says which file that is and how it looked when
the agent last hashed it. So a reader checks a model with one `stat`, and hashes only a file that has been touched.
"""

import fcntl
import json
import os
import re
import stat
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path

MODELS_FOLDER = "models"
SEALS_FOLDER = "seals"


@dataclass(frozen=True)
class Seal:
    name: str
    size: int
    modified_ns: int
    changed_ns: int  # A program can set a file's modification time back, but not this one.

    @staticmethod
    def of(path: Path) -> "Seal | None":
        """How the file looks now, or None if there is no such file."""
        try:
            found = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        return Seal(path.name, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    def encode(self) -> bytes:
        return json.dumps(astuple(self)).encode()


@dataclass(frozen=True)
class ModelFolder:
    """The folder of one round's model. Users may keep files of their own in it."""

    agent_folder: Path
    round: int
    sha256: bytes

    @property
    def path(self) -> Path:
        return self.agent_folder / MODELS_FOLDER / f"{self.round}-{self.sha256.hex()}"

    @property
    def seal_path(self) -> Path:
        return self.agent_folder / SEALS_FOLDER / self.path.name

    def read_seal(self) -> Seal | None:
        with suppress(OSError, ValueError, TypeError):  # Without its seal, a model is found by its hash.
            name, *numbers = json.loads(self.seal_path.read_bytes())
            return Seal(os.path.basename(name), *numbers)
        return None

    def is_unchanged(self, seal: Seal) -> bool:
        return Seal.of(self.path / seal.name) == seal

    def find_model(self) -> Seal | None:
        """The file that has the model's bytes, if one has."""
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
    from treecast_core.system.hashing import file_sha256  # It loads OpenSSL, which most readers never need.

    return file_sha256(folder / seal.name)


def model_folders(agent_folder: Path, listed_in: str = MODELS_FOLDER) -> list[ModelFolder]:
    """Newest first."""
    try:
        names = os.listdir(agent_folder / listed_in)
    except FileNotFoundError:
        return []
    matches = (re.fullmatch(r"([1-9][0-9]{0,15})-([0-9a-f]{64})", name) for name in names)
    folders = [ModelFolder(agent_folder, int(match[1]), bytes.fromhex(match[2])) for match in matches if match]
    return sorted(folders, key=lambda folder: -folder.round)
