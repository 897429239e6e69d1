"""Keeps modules that a library imports, but that we never use, out of a small device's memory."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def deferring(name: str) -> Iterator[None]:
    """Within this block, importing that module does not load it. Taking a name from it still does."""
    if name in sys.modules:
        yield
        return

    def load(attribute: str) -> object:
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    stand_in = sys.modules[name] = ModuleType(name)
    vars(stand_in)["__getattr__"] = load
    try:
        yield
    finally:
        withdraw()
