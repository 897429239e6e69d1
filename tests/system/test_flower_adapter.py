"""The adapter on a real fleet, with Flower's transport replaced by a direct call of the mod."""

import gc
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from edge_agent import Models
from tests.harness import until
from treecast_flower import TreecastGrid, treecast_mod
from treecast_flower.notes import RECORD


class DirectGrid:
    def __init__(self, fleet, monkeypatch, run_id=1):
        self.seen, self.carried_arrays, self.run = {}, 0, SimpleNamespace(run_id=run_id)
        self._fleet, self._monkeypatch, self._inbox, self._lock = fleet, monkeypatch, {}, threading.Lock()

    def push_messages(self, messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex
            self._inbox[message.metadata.message_id] = Message(content=message.content, metadata=message.metadata)
            self.carried_arrays += len(message.content.array_records)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self._handle(self._inbox.pop(message_id)) for message_id in ids]

    def _handle(self, message):
        def app(whole, _context):
            self.seen[whole.metadata.dst_node_id] = whole.content
            return Message(RecordDict(), reply_to=whole)

        with self._lock:
            self._monkeypatch.setenv("TREECAST_AGENT_DIR", str(self._fleet.home / f"d{message.metadata.dst_node_id}"))
            return treecast_mod(message, None, app)


@pytest.fixture
def setting(make_fleet, monkeypatch):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    fleet = make_fleet(3, mbit=4)
    return fleet, DirectGrid(fleet, monkeypatch)


def content(size=20_000):
    odd = {"legacy": Array("", (), "numpy.ndarray", Array(numpy.ones(3)).data), "blob": Array("x", (1,), "own", b"ab")}
    arrays = {"odd": ArrayRecord({"large": Array(numpy.zeros(size))} | odd)} | {
        name: ArrayRecord([numpy.random.default_rng(n).random(size), numpy.arange(11)]) for n, name in enumerate("ab")
    }
    return RecordDict({**arrays, "config": ConfigRecord({"rate": 0.1})})


def as_bytes(records):
    return list(records), [
        (key, each.dtype, each.shape, each.stype, each.data)
        for record in records.array_records.values()
        for key, each in record.items()
    ]


def test_a_missed_model_is_sent_again_through_flower_under_the_callers_id(setting, caplog):
    fleet, inner = setting
    grid, shared = TreecastGrid(inner, fleet.folder, wait_seconds=0.001), content(100_000)
    messages = [Message(shared, node, "train") for node in (1, 2)]

    replies = grid.send_and_receive(iter(messages))

    assert {reply.metadata.reply_to_message_id for reply in replies} == {each.metadata.message_id for each in messages}
    assert as_bytes(inner.seen[1]) == as_bytes(inner.seen[2]) == as_bytes(shared)
    assert RECORD not in messages[0].content
    assert "missed the model" in caplog.text


def test_messages_sent_one_by_one_from_threads_make_one_round_with_all_their_arrays(setting, monkeypatch):
    fleet, inner = setting
    monkeypatch.setattr("treecast_flower.grid.BATCH_SECONDS", 2)
    grid = TreecastGrid(inner, fleet.folder)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda node: grid.send_and_receive([Message(content(), node, "train")]), (1, 2, 3)))

    assert (fleet.view().round, inner.carried_arrays) == (1, 0)
    assert [as_bytes(seen) for seen in inner.seen.values()] == [as_bytes(content())] * 3


def test_without_a_coordinator_everything_goes_through_flower(setting, caplog):
    fleet, inner = setting
    fleet.kill("coordinator")

    TreecastGrid(inner, fleet.folder).send_and_receive([Message(content(), node, "train") for node in (1, 2)])

    assert as_bytes(inner.seen[2]) == as_bytes(content())
    assert "goes through Flower" in caplog.text


def test_two_runs_share_nodes_leave_other_models_alone_and_their_channels_go_with_them(setting, monkeypatch):
    fleet, _ = setting
    fleet.send(b"the detector")
    runs = {size: DirectGrid(fleet, monkeypatch, size) for size in (20_000, 30_000)}
    grids = {size: TreecastGrid(inner, fleet.folder) for size, inner in runs.items()}

    pushed = {size: grids[size].push_messages([Message(content(size), n, "train") for n in (1, 2)]) for size in grids}
    for size in grids:
        grids[size].pull_messages(pushed[size])

    assert [as_bytes(runs[size].seen[1]) == as_bytes(content(size)) for size in runs] == [True, True]
    assert [inner.carried_arrays for inner in runs.values()] == [0, 0]
    del runs[20_000], grids[20_000]
    gc.collect()
    until(lambda: Models(fleet.home / "d1").channels() == ["default", "flower-30000"])
    fleet.assert_holding(b"the detector")
