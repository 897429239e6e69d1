"""A folder on a device's disk. Chunks go straight into its files, so it needs no room to be unpacked in."""

import errno
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from treecast_core.errors import TreecastError, Untrusted
from treecast_core.protocol.names import MANIFEST_FILE
from treecast_core.relay.content.manifest import Entry, EntryKind, Manifest
from treecast_core.system.files import PRIVATE, SHARED_FOLDER, allocate, remove, set_mode

RENAME = "rename it, and publish again"
RESERVED_BYTES = 1 << 20  # Reserving space for a smaller file takes longer than writing it.

_parsed: WeakValueDictionary[bytes, Manifest] = WeakValueDictionary()


class Unstorable(TreecastError):
    """This disk cannot hold the folder's names."""


def parse(compressed: bytes) -> Manifest:
    """A large one takes a while, so all who need it share the one that is in use."""
    return _parsed.get(compressed) or _parsed.setdefault(compressed, Manifest(compressed))


def disk_bytes(root: Path, manifest: Manifest) -> int:
    """About what the folder would take there, since each entry fills whole blocks."""
    block = os.statvfs(root.parent).f_frsize or 1
    return block * sum(1 if entry.kind == EntryKind.FOLDER else -(-entry.size // block) for entry in manifest)


def read_manifest(path: Path) -> Manifest:
    """Raises OSError if it is gone or damaged."""
    try:
        return parse(path.read_bytes())
    except Untrusted as error:
        raise OSError(errno.EIO, str(error), str(path)) from None


def manifest_of(model: Path) -> Manifest | None:
    """A folder's manifest lies beside it."""
    return read_manifest(model.with_name(MANIFEST_FILE)) if model.is_dir() else None


def lay_out(root: Path, manifest: Manifest) -> None:
    """Gives the folder just the manifest's entries, each at its size. Bytes that are already there stay."""
    if (is_new := not root.exists()) and shutil.disk_usage(root.parent).free < disk_bytes(root, manifest):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        _lay_out(root, manifest)
    except (OSError, Unstorable):
        if is_new:  # What it did get would keep the disk full.
            remove(root)
        raise


def _lay_out(root: Path, manifest: Manifest) -> None:
    top, contents = os.fsencode(root), dict[bytes, dict[bytes, Entry]]({b"": {}})
    for entry in manifest:
        parent, _, name = entry.path.rpartition(b"/")
        contents[parent][name] = entry
        if entry.kind == EntryKind.FOLDER:
            contents[entry.path] = {}
    for parent, entries in contents.items():
        folder = top + b"/" + parent
        with suppress(FileExistsError):
            os.mkdir(folder)
        set_mode(folder, SHARED_FOLDER)
        with os.scandir(folder) as listing:
            kept = {found.name for found in listing if _keep_or_remove(found, entries.get(found.name))}
        for name, entry in entries.items():
            try:
                _make(folder + b"/" + name, entry, exists=name in kept)
            except FileExistsError:
                raise _collision(folder, entry, entries) from None
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG):
                    raise Unstorable(f"its disk refuses the name {entry.path.decode()!r}; {RENAME}") from None
                raise


def _keep_or_remove(found: "os.DirEntry[bytes]", entry: Entry | None) -> bool:
    """Writing through a link, hard or soft, would change a file that is somebody else's too."""
    status = found.stat(follow_symlinks=False)
    is_own_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
    if entry and (stat.S_ISDIR(status.st_mode) if entry.kind == EntryKind.FOLDER else is_own_file):
        return True
    remove(Path(os.fsdecode(found.path)))
    return False


def _make(path: bytes, entry: Entry, *, exists: bool) -> None:
    if entry.kind == EntryKind.FOLDER:
        if not exists:
            os.mkdir(path)
        return
    if exists:
        set_mode(path, PRIVATE)
    fd = os.open(path, os.O_WRONLY | (0 if exists else os.O_CREAT | os.O_EXCL), PRIVATE)
    try:
        allocate(fd, entry.size) if entry.size >= RESERVED_BYTES else os.ftruncate(fd, entry.size)
    finally:
        os.close(fd)


def _collision(folder: bytes, entry: Entry, siblings: Collection[bytes]) -> Unstorable:
    name = entry.path.rpartition(b"/")[2]
    there = (other for other in siblings if other != name and os.path.exists(folder + b"/" + other))
    twin = next((other for other in there if os.path.samefile(folder + b"/" + other, folder + b"/" + name)), None)
    other = repr(twin.decode()) if twin else "another name beside it"
    return Unstorable(f"its disk cannot tell {entry.path.decode()!r} from {other}; {RENAME}")


def write(root: Path, manifest: Manifest, offset: int, data: bytes) -> None:
    top, view = os.fsencode(root) + b"/", memoryview(data)
    for path, file_offset, stream_offset, length in manifest.spans(offset, len(data)):
        fd, part = os.open(top + path, os.O_WRONLY), view[stream_offset - offset :][:length]
        try:
            while part:
                part = part[os.pwrite(fd, part, file_offset + length - len(part)) :]
        finally:
            os.close(fd)
