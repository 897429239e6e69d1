"""Failures that we expect. Their text is for users: the cause, then the next step."""

import errno


class TreecastError(Exception):
    """The job was not done."""

    exit_status = 1


class UsageError(TreecastError):
    """An argument or a setting is wrong."""

    exit_status = 2


class Untrusted(TreecastError):
    """Bytes from the network or the disk are malformed, forged or stale."""


class OtherFormat(Untrusted):
    """A message comes from a release that writes another format."""


def reason(error: BaseException) -> str:
    """The cause in words, without Python's errno prefix."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def is_shortage(error: OSError) -> bool:
    """The process is out of something for now, which says nothing about the file."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def printable(text: str) -> str:
    """Someone else's text, made safe for a terminal or a log line."""
    return "".join(c if c.isprintable() else "?" for c in text)
