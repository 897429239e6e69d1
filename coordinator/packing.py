"""Lists a user's folder, and writes it out as the stream that its manifest describes. Links are followed."""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from coordinator.client.streams import Writer
from treecast_core.errors import TreecastError, UsageError, reason
from treecast_core.protocol.messages import MAX_FILE_BYTES, MAX_MANIFEST_BYTES
from treecast_core.protocol.names import is_file_name
from treecast_core.relay.content.manifest import (
    ALIGNMENT,
    MAX_DEPTH,
    MAX_ENTRIES,
    MAX_PATH_BYTES,
    Entry,
    EntryKind,
    Manifest,
    padded,
)

BLOCK_BYTES = 1 << 20
GIT_FOLDER = b".git"  # It may hold a token in a remote's URL, and a second copy of the weights.
SPECIAL = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}

Identity = tuple[int, int]
Listing = list[tuple[Entry, int]]  # Each entry, with the time at which a file was last changed.


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class _Walk:
    root: bytes
    secret: set[Identity]

    def refuse(self, path: bytes, why: str) -> UsageError:
        shown = os.path.join(self.root, path).decode(errors="backslashreplace").rstrip("/")
        return UsageError(f"Cannot publish the folder: {shown[-300:]!r} {why}.")

    def entries(self, folder: bytes, above: tuple[Identity, ...]) -> Iterator[tuple[Entry, int]]:
        if above[-1] in self.secret:
            raise self.refuse(folder, "holds the fleet's keys. Publish a folder that has only the model")
        try:
            names = sorted(os.listdir(os.path.join(self.root, folder)))
        except OSError as error:
            raise self.refuse(folder, f"cannot be listed ({reason(error)}). Check its permissions") from None
        for name in (name for name in names if name != GIT_FOLDER):
            path = folder + b"/" + name if folder else name
            status = self._examine(path, name, depth=len(above))
            if stat.S_ISREG(status.st_mode):
                kind = EntryKind.EXECUTABLE if status.st_mode & stat.S_IXUSR else EntryKind.FILE
                yield Entry(path, kind, status.st_size), status.st_mtime_ns
            elif not stat.S_ISDIR(status.st_mode):
                what = SPECIAL.get(stat.S_IFMT(status.st_mode), "of an unknown kind")
                raise self.refuse(path, f"is a special file ({what}), which devices cannot store. Move it out")
            elif _identity(status) in above:
                raise self.refuse(path, "is a link to a folder that holds it, which makes a loop. Remove the link")
            else:
                yield Entry(path, EntryKind.FOLDER), 0
                yield from self.entries(path, (*above, _identity(status)))

    def _examine(self, path: bytes, name: bytes, depth: int) -> os.stat_result:
        if not is_file_name(name.decode(errors="surrogateescape")):
            raise self.refuse(path, "has a name that is not plain UTF-8 text, or has a control character. Rename it")
        if depth > MAX_DEPTH:
            raise self.refuse(path, f"is over the limit of {MAX_DEPTH} levels deep. Flatten the folder")
        if len(path) > MAX_PATH_BYTES:
            raise self.refuse(path, f"has a path over the limit of {MAX_PATH_BYTES} bytes. Shorten it")
        try:
            return os.stat(self.root + b"/" + path)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise self.refuse(path, "is a loop of links. Remove the link") from None
            if error.errno in (errno.ENOENT, errno.ENOTDIR) and os.path.islink(self.root + b"/" + path):
                raise self.refuse(path, "is a dangling link: its target is gone. Restore that, or remove it") from None
            raise self.refuse(path, f"cannot be read ({reason(error)}). Check its permissions") from None


class Folder:
    def __init__(self, path: Path, keys: Path) -> None:
        """`keys` must never travel. Raises UsageError for all that devices could not store."""
        self._walk = _Walk(
            os.fsencode(path), {_identity(each.stat()) for each in (keys, keys.parent) if os.path.exists(keys)}
        )
        self._listing = self._list()
        raw = Manifest.encode([entry for entry, _ in self._listing])
        if len(raw) > MAX_MANIFEST_BYTES:
            raise self._walk.refuse(b"", f"has paths of over {MAX_MANIFEST_BYTES >> 20} MiB in all. Shorten them")
        self.manifest, self.is_empty = zlib.compress(raw), not self._listing

    def _list(self) -> Listing:
        walk, listing, size = self._walk, Listing(), ALIGNMENT
        try:
            top = _identity(os.stat(walk.root))
        except OSError as error:
            raise walk.refuse(b"", f"cannot be read ({reason(error)}). Check the path") from None
        for found in walk.entries(b"", (top,)):
            listing.append(found)
            if len(listing) > MAX_ENTRIES:
                raise walk.refuse(
                    b"", f"is over the limit of {MAX_ENTRIES:,} files and folders. Pack some in an archive"
                )
            if (size := size + padded(found[0].size)) > MAX_FILE_BYTES:
                raise walk.refuse(b"", f"is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it")
        return listing

    def write_stream(self, out: Writer) -> None:
        """The stream ends only if nothing has changed meanwhile, so that no mix of two versions is ever taken."""
        changed = TreecastError("The folder changed while it was read. Publish it again once it is whole.")
        for entry, _ in self._listing:
            if entry.kind != EntryKind.FOLDER:
                if sum(map(out.write, self._blocks(entry))) != entry.size:
                    raise changed
                out.write(bytes(padded(entry.size) - entry.size))
        if self._list() != self._listing:
            raise changed
        out.write(bytes(ALIGNMENT))

    def _blocks(self, entry: Entry) -> Iterator[bytes]:
        try:
            with open(self._walk.root + b"/" + entry.path, "rb", buffering=0) as file:
                left = entry.size
                while left and (block := file.read(min(left, BLOCK_BYTES))):
                    left -= len(block)
                    yield block
        except OSError as error:
            raise self._walk.refuse(entry.path, f"cannot be read ({reason(error)}). Check its permissions") from None
