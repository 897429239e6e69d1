import asyncio
import logging

from edge_agent import join
from treecast_core.protocol.joining import Token


def test_a_device_that_must_keep_trying_logs_each_cause_once(tmp_path, monkeypatch, caplog):
    causes = ["The id is taken.", "Too many joins."] * 20

    async def answer(*_):
        if causes:
            raise join.NotNow(causes.pop())

    monkeypatch.setattr(join, "join", answer)
    monkeypatch.setattr(join.random, "uniform", lambda *_: 0)

    with caplog.at_level(logging.WARNING):
        asyncio.run(join.join_when_possible(tmp_path, str(Token("host", 1, bytes(32), b"secret"))))

    assert not causes
    assert caplog.messages == [
        "Too many joins. This device keeps trying.",
        "The id is taken. This device keeps trying.",
    ]
