"""A round's live progress: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coordinator.api import Progress, ReplyProgress
from treecast_core.system.cli import say

LOG_EVERY_SECONDS = 5


@contextmanager
def progress_display(title: str) -> Iterator[Callable[[Progress | ReplyProgress], None]]:
    if not sys.stderr.isatty():
        due = time.monotonic() + LOG_EVERY_SECONDS

        def log(progress: Progress | ReplyProgress) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due += LOG_EVERY_SECONDS
                say(f"{title}: {progress.fraction:.0%}, {_devices(progress)}")

        yield log
        return
    from rich import progress as bars
    from rich.console import Console

    columns = title, bars.BarColumn(), bars.TaskProgressColumn(), "{task.description}", bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda progress: bar.update(task, completed=progress.fraction, description=_devices(progress))


def _devices(progress: Progress | ReplyProgress) -> str:
    if isinstance(progress, ReplyProgress):
        return f"{progress.replied} of {progress.recipients} devices have replied, and {progress.counted} count"
    return f"{progress.delivered} of {progress.recipients} devices"
