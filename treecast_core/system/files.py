"""Writes that survive power loss, and where each end keeps its files."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treecast_core.errors import TreecastError, UsageError

StrPath = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview
Payload = StrPath | Bytes | Mapping[str, Any]  # What users give as a model or a reply. A mapping holds arrays.
PRIVATE = 0o600
SHARED = 0o640
SHARED_FOLDER = 0o750
# How a file system with no owners or modes, such as exFAT, refuses to set them.
NOT_KEPT = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


@dataclass(frozen=True)
class Role:
    name: str
    variable: str
    service: str

    @property
    def system_folder(self) -> Path:
        return Path("/var/lib", self.service)

    @property
    def settings_file(self) -> str:
        return f"{self.name}.yaml"

    def folder(self, given: StrPath | None) -> Path:
        folder, other = self._locate(given), AGENT if self is COORDINATOR else COORDINATOR
        if os.path.exists(folder / other.settings_file) and not os.path.exists(folder / self.settings_file):
            raise UsageError(f"{folder} is the {other.name}'s folder. Give the {self.name}'s, which must be another.")
        return folder

    def _locate(self, given: StrPath | None) -> Path:
        if chosen := given or os.environ.get(self.variable):
            return Path(chosen).expanduser().absolute()
        if os.geteuid() == 0 or os.path.lexists(self.system_folder):
            return self.system_folder
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", self.service)


COORDINATOR = Role("coordinator", "TREECAST_DIR", "treecast")
AGENT = Role("agent", "TREECAST_AGENT_DIR", "treecast-agent")


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(fd)


def allocate(fd: int, size: int) -> None:
    """Gives the file this size, and reserves its space where the disk can."""
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # The disk cannot reserve, or the file is empty.
            raise
    os.ftruncate(fd, size)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _where_kept() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_KEPT:
            raise


def set_mode(path: Path | bytes | int, mode: int) -> None:
    """On a disk that keeps no modes, its mount options decide."""
    with _where_kept():
        os.chmod(path, mode)


def set_owner(path: Path | int, user: int, group: int) -> None:
    """It follows no link. On a disk that keeps no owners, its mount options decide."""
    with _where_kept():
        os.chown(path, user, group, follow_symlinks=isinstance(path, int))


def make_folder(folder: Path, mode: int = SHARED_FOLDER) -> None:
    """Makes it with this mode whatever the umask, below parents that anyone may pass. One that exists is left alone."""
    if not folder.is_dir():
        make_folder(folder.parent, 0o755)
        folder.mkdir(mode, exist_ok=True)
        set_mode(folder, mode)


def write_atomically(path: Path, data: bytes, mode: int = PRIVATE) -> None:
    fd, scratch = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with open(fd, "wb") as file:
            set_mode(fd, mode)
            if os.geteuid() == 0:  # A command run with sudo must not lock the service out of its own files.
                owner = path.parent.stat()
                set_owner(fd, owner.st_uid, owner.st_gid)
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(scratch, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(scratch)
    sync(path.parent)


@contextmanager
def sole_owner(folder: Path, role: Role) -> Iterator[None]:
    """Locks the folder itself, which works on a full or read-only disk too."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TreecastError(f"Another {role.name} is already running in {folder}. Stop it first.") from None
        yield
    finally:
        os.close(fd)


def template(name: str) -> str:
    return (Path(__file__).parent.parent / "templates" / name).read_text()
