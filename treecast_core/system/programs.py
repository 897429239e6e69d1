"""Runs the system's administration programs."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from treecast_core.errors import TreecastError


def find(name: str) -> str | None:
    """It looks in sbin too, which only root's PATH may have."""
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin:/sbin")


def run(name: str, *words: str | Path, advice: str = "Put that right, and run the command again.") -> None:
    if not (program := find(name)):
        raise TreecastError(f"This machine has no `{name}`. Install it, and run the command again.")
    done = subprocess.run([program, *words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise TreecastError(f"`{shlex.join([name, *map(str, words)])}` failed: {done.stderr.strip()}\n{advice}")
