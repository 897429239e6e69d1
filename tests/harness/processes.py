"""Looks at processes that may end at any moment."""

from contextlib import suppress

import psutil


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(process):
    """Their names, by process id."""
    names = {}
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            names[child.pid] = child.name()
    return names
