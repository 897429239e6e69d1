"""Joins recipients that come one by one, each on its own thread, into one round. Legacy strategies send that way."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Batcher(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, tuple[set[str], Future[T]]] = {}

    def join(self, key: str, members: Iterable[str], quiet_seconds: float, act: Callable[[set[str]], T]) -> T:
        """The first caller waits until no more come, and acts for all."""
        with self._lock:
            is_first = key not in self._open
            group, outcome = self._open.setdefault(key, (set(), Future()))
            group.update(members)
        while is_first:
            size = len(group)
            time.sleep(quiet_seconds)
            with self._lock:
                if len(group) > size:
                    continue
                del self._open[key]
            try:
                outcome.set_result(act(group))
            except BaseException as error:
                outcome.set_exception(error)
            break
        return outcome.result()
