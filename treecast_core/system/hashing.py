"""Hashes whole files."""

import os
from hashlib import file_digest
from pathlib import Path

from treecast_core.errors import is_shortage


def file_sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return file_digest(file, "sha256").digest()


def is_damaged(path: Path, expected: bytes) -> bool:
    """Reads the disk itself, since a copy in the kernel's cache would hide rot.

    Raises OSError if the process is too short of something to tell.
    """
    try:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file_sha256(path) != expected
    except OSError as error:
        if is_shortage(error):
            raise
        return True
