import os
import random
import time
from contextlib import closing

import pytest

from tests.simulation.world import FakeWorker, VirtualLoop


@pytest.fixture
def simulate(monkeypatch):
    """Runs a coroutine in virtual time, and fails if any callback has crashed."""
    random.seed(0)  # Relays break ties at random, and a test must take the same course every time.
    loop, crashes = VirtualLoop(), []
    loop.set_exception_handler(lambda _loop, context: crashes.append(context))
    monkeypatch.setattr(os, "fsync", lambda _fd: None)
    monkeypatch.setattr("treecast_core.relay.content.chunk_file.sync_disk_of", lambda _path: None)
    monkeypatch.setattr(time, "time", lambda: 1e9 + loop.time())
    monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
    for user in ("treecast_core.relay.node", "edge_agent.replies.replier", "coordinator.gathering.gatherer"):
        monkeypatch.setattr(f"{user}.return_free_memory", lambda: None)
    monkeypatch.setattr("treecast_core.relay.node.WorkerThread", FakeWorker)
    with closing(loop):
        yield loop.run_until_complete
    assert crashes == []
