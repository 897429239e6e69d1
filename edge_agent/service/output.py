"""Copies what a command prints to the agent's log, and remembers the end of it."""

import asyncio
import os
import re
import sys
from contextlib import suppress

from treecast_core.errors import printable

KEPT_BYTES = 4096
PIPE_BYTES = 1 << 20  # One read of this size empties a pipe, on kernels with large pages too.
TERMINAL_CODE = r"\x1b\[[0-9;?]*[A-Za-z]"


class Output:
    """A pipe, whose writing end is `fd`."""

    def __init__(self) -> None:
        self._source, self.fd = os.pipe()
        self._kept = b""
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._copy)

    def _copy(self) -> None:
        try:
            data = os.read(self._source, PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._source)
            os.close(self._source)
            return
        self._kept = (self._kept + data[-KEPT_BYTES:])[-KEPT_BYTES:]
        with suppress(OSError):  # A log on a full disk must not fail the command.
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()

    def close(self) -> None:
        """Takes what is there without waiting. A background child that holds the pipe is still copied to the log."""
        os.close(self.fd)
        self._copy()

    def ending(self) -> str:
        """The last of the output, as one line of plain text."""
        return printable(" ".join(re.sub(TERMINAL_CODE, "", self._kept.decode(errors="replace")).split()))
