"""What only the C library offers."""

import errno
import os
import select
import signal
from collections.abc import Callable
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
PR_SET_PDEATHSIG = 1
IN_MOVED_TO, IN_CREATE = 0x80, 0x100


def share_one_heap() -> None:
    """Each thread would keep a heap of its own."""
    _c_function("mallopt")(M_ARENA_MAX, 1)


def reuse_freed_memory() -> None:
    """Work on blocks of numbers would otherwise spend a third of its time getting the same pages from the kernel."""
    _c_function("mallopt")(M_MMAP_THRESHOLD, 4 << 20)
    _c_function("mallopt")(M_TRIM_THRESHOLD, 16 << 20)


def return_free_memory() -> None:
    """glibc keeps what a round's buffers used, unless it is asked."""
    _c_function("malloc_trim")(0)


def sync_disk_of(path: Path) -> None:
    """Flushes the whole file system. For a folder of many files, that is far quicker than flushing each."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if (result := _c_function("syncfs")(fd)) is None:
            os.sync()
        elif result:
            raise OSError(errno.EIO, "the disk could not write what it was given", str(path))
    finally:
        os.close(fd)


def die_with_parent(stop: signal.Signals) -> Callable[[], None]:
    """A `preexec_fn` by which a child gets `stop` when the thread that started it ends, even by SIGKILL."""
    prctl, parent = _c_function("prctl"), os.getpid()

    def in_child() -> None:
        prctl(PR_SET_PDEATHSIG, stop)
        if os.getppid() != parent:  # It ended before the kernel was told.
            os._exit(1)

    return in_child


class FolderWatch:
    """Sleeps until a name appears in a folder."""

    def __init__(self, folder: Path) -> None:
        self._path, self._add_watch = os.fsencode(folder), _c_function("inotify_add_watch")
        self._fd = fd if isinstance(fd := _c_function("inotify_init1")(os.O_CLOEXEC), int) else -1
        self._poll = select.poll()
        if self._fd >= 0:
            self._poll.register(self._fd, select.POLLIN)

    def arm(self) -> bool:
        """False while the folder is missing, or if the kernel has no watch to spare."""
        return self._add_watch(self._fd, self._path, IN_MOVED_TO | IN_CREATE) not in (None, -1)

    def sleep(self, seconds: float) -> None:
        if self._poll.poll(1000 * seconds):
            os.read(self._fd, 1 << 16)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def _c_function(name: str) -> Callable[..., object]:
    """It does nothing where the C library lacks it, as musl may, or where Python was built without ctypes."""
    try:
        import ctypes

        return ctypes.CDLL(None)[name]
    except (ImportError, OSError, AttributeError):
        return lambda *_: None
