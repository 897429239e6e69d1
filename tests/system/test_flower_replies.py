"""Flower's strategies on a real fleet, with Flower's transport replaced by a direct call of the ClientApp."""

import copy
import logging
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from flwr.supercore.task_identity import TaskIdentity

from tests.harness import Fleet
from treecast_flower import TreecastGrid, messaging, strategies, treecast_mod

NODES = range(1, 8)  # Bulyan needs seven. The last three have no agent.


class LocalGrid:
    def __init__(self, fleet, monkeypatch, app):
        self.run, self.arrays_in_flower = SimpleNamespace(run_id=uuid.uuid4().int >> 80), set()
        self._fleet, self._monkeypatch, self._app, self._inbox = fleet, monkeypatch, app, {}
        self._contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in NODES}

    def get_node_ids(self):
        return list(NODES)

    def push_messages(self, messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex
            self._inbox[message.metadata.message_id] = copy.deepcopy(message)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        messages = sorted(map(self._inbox.pop, ids), key=lambda message: message.metadata.dst_node_id)
        return list(map(self._handle, messages))

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))

    def _handle(self, message):
        node = message.metadata.dst_node_id
        self._monkeypatch.setenv("TREECAST_AGENT_DIR", str(self._fleet.home / f"d{node}"))
        reply = self._app(message, self._contexts[node])
        if reply.has_content() and any(record.count_bytes() > 1000 for record in reply.content.array_records.values()):
            self.arrays_in_flower.add(node)
        return reply


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    with Fleet(tmp_path_factory.mktemp("flower") / "fleet", 4) as fleet:
        yield fleet.start()


def client(*mods, spoil=lambda _node, arrays: arrays):
    app = ClientApp(mods=[treecast_mod, *mods])

    @app.train()
    def train(message, context):
        rng, given = np.random.default_rng(context.node_id), message.content["arrays"]
        arrays = {
            key: (each.numpy() + rng.normal(size=each.shape) * 3).astype(each.dtype) for key, each in given.items()
        }
        metrics = MetricRecord({"num-examples": 10 * context.node_id, "train_loss": 1 / context.node_id})
        record = ArrayRecord({key: Array(each) for key, each in spoil(context.node_id, arrays).items()})
        return Message(RecordDict({"arrays": record, "metrics": metrics}), reply_to=message)

    return app


def first_model(counters=True):
    rng = np.random.default_rng(0)
    arrays = {"10": rng.normal(size=(100, 100)).astype("f4"), "2": rng.normal(size=50)}
    return ArrayRecord(
        {key: Array(each) for key, each in (arrays | {"steps": np.arange(3)} if counters else arrays).items()}
    )


def run_both_ways(fleet, monkeypatch, make_strategy, app, *, counters=True, given=lambda strategy: strategy):
    """Checks that the results agree. Returns the nodes whose arrays came through Flower."""
    results = []
    for is_carried in (False, True):
        np.random.seed(0)
        inner, strategy = LocalGrid(fleet, monkeypatch, app), make_strategy()
        grid = TreecastGrid(inner, fleet.folder, strategy=given(strategy)) if is_carried else inner
        results.append(strategy.start(grid, first_model(counters), num_rounds=2))
    stock, ours = results
    assert list(ours.arrays) == list(stock.arrays) != []
    for key, array in stock.arrays.items():
        assert ours.arrays[key].dtype == array.dtype
        np.testing.assert_allclose(ours.arrays[key].numpy(), array.numpy(), atol=2e-5)
    assert dict(ours.train_metrics_clientapp[2]) == pytest.approx(dict(stock.train_metrics_clientapp[2]))
    return inner.arrays_in_flower


def made(kind, *arguments, **options):
    return lambda: kind(*arguments, fraction_evaluate=0, **options)


def wrapped(kind, **options):
    return lambda: kind(made(flower.FedAvg)(), noise_multiplier=0, num_sampled_clients=len(NODES), **options)


class Unchanged(flower.FedAvg):
    def summary(self):
        pass


class BestOnly(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, [min(replies, key=lambda reply: reply.metadata.src_node_id)])


class AdamOnMedians(flower.FedAdam, flower.FedMedian):
    pass


SUMMED = {
    "FedAvg": (made(flower.FedAvg),),
    "FedAvgM": (made(flower.FedAvgM, server_momentum=0.9),),
    "FedProx": (made(flower.FedProx, proximal_mu=0.1),),
    "FedAdagrad": (made(flower.FedAdagrad, tau=0.1),),
    "FedAdam": (made(flower.FedAdam, tau=0.1),),
    "FedYogi": (made(flower.FedYogi, tau=0.1),),
    "a subclass that leaves the aggregation alone": (made(Unchanged),),
    "client-side fixed": (
        wrapped(flower.DifferentialPrivacyClientSideFixedClipping, clipping_norm=9),
        fixedclipping_mod,
    ),
    "client-side adaptive": (
        wrapped(flower.DifferentialPrivacyClientSideAdaptiveClipping, clipped_count_stddev=1e-9),
        adaptiveclipping_mod,
    ),
}
COLLECTED = {
    "FedMedian": (made(flower.FedMedian),),
    "FedTrimmedAvg": (made(flower.FedTrimmedAvg),),
    "Krum": (made(flower.Krum, num_malicious_nodes=1),),
    "MultiKrum": (made(flower.MultiKrum, num_malicious_nodes=1, num_nodes_to_select=3),),
    "Bulyan": (made(flower.Bulyan, num_malicious_nodes=1),),
    "QFedAvg": (made(flower.QFedAvg, 0.1),),
    "a subclass that changes it": (made(BestOnly),),
    "server-side fixed": (wrapped(flower.DifferentialPrivacyServerSideFixedClipping, clipping_norm=9),),
    "server-side adaptive": (wrapped(flower.DifferentialPrivacyServerSideAdaptiveClipping, clipped_count_stddev=1e-9),),
}


@pytest.mark.parametrize("name", SUMMED | COLLECTED)
def test_every_strategy_gives_what_it_gives_in_stock_flower(name, fleet, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "flwr")
    make_strategy, *mods = (SUMMED | COLLECTED)[name]

    assert run_both_ways(
        fleet, monkeypatch, make_strategy, client(*mods), counters=not ("side" in name or name == "QFedAvg")
    ) == {5, 6, 7}
    assert caplog.text.count("summed 4 replies" if name in SUMMED else "brought 4 replies") == 2


def test_what_may_need_each_reply_is_not_summed():
    patched = flower.FedAvg()
    patched.aggregate_train = lambda *_: None
    around_median = flower.DifferentialPrivacyClientSideFixedClipping(flower.FedMedian(), 0, 1, 1)

    for strategy in (None, patched, around_median, AdamOnMedians(), flower.FedXgbBagging(), flower.FedXgbCyclic()):
        assert strategies.weight_key(strategy) is None


def test_a_wrapper_is_noticed_even_if_the_grid_was_given_only_what_it_wraps(fleet, monkeypatch):
    (make_strategy,) = COLLECTED["server-side fixed"]

    run_both_ways(fleet, monkeypatch, make_strategy, client(), counters=False, given=lambda wrapper: wrapper.strategy)


def test_replies_that_cannot_be_summed_come_through_flower_in_the_same_round(fleet, monkeypatch, caplog):
    def spoil(node, arrays):
        odd = {1: {"2": arrays["2"] * np.nan}, 2: {"2": arrays["2"].astype("f4")}}
        return arrays | odd.get(node, {})

    assert run_both_ways(fleet, monkeypatch, made(flower.FedAvg), client(spoil=spoil)) == {1, 2, 5, 6, 7}
    assert "reply of d1 goes through Flower" in caplog.text and "reply of d2 comes through Flower" in caplog.text


def test_without_the_coordinator_replies_that_were_handed_over_come_through_flower(make_fleet, monkeypatch, caplog):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    fleet = make_fleet(2)
    monkeypatch.setattr("coordinator.fetching.RESTART_SECONDS", 0)

    def kill_it(message, context, call_next):
        if context.node_id == 2 and fleet.view().round:
            fleet.kill("coordinator")
        return call_next(message, context)

    results = []
    for app, carry in ((client(), lambda grid, *_, **__: grid), (client(kill_it), TreecastGrid)):
        strategy = flower.FedAvg(fraction_evaluate=0)
        results.append(
            strategy.start(carry(LocalGrid(fleet, monkeypatch, app), fleet.folder, strategy=strategy), first_model(), 1)
        )

    np.testing.assert_allclose(*(result.arrays["10"].numpy() for result in results), atol=1e-5)
    assert "reply of d1 comes through Flower" in caplog.text


def test_two_questions_to_one_node_each_get_their_own_answer(fleet, monkeypatch):
    def echo(message, _context):
        return Message(message.content, reply_to=message)

    questions = [Message(RecordDict({"n": MetricRecord({"n": n})}), 1, "query") for n in range(2)]

    answers = messaging.ask(LocalGrid(fleet, monkeypatch, echo), questions, 1)

    assert [answer.content["n"]["n"] for answer in answers] == [0, 1]


def test_other_code_that_uses_a_summing_grid_gets_each_nodes_own_arrays(fleet, monkeypatch):
    grid = TreecastGrid(LocalGrid(fleet, monkeypatch, client()), fleet.folder, strategy=flower.FedAvg())

    replies = grid.send_and_receive([Message(RecordDict({"arrays": first_model()}), node, "train") for node in (1, 2)])

    assert len({reply.content["arrays"]["10"].data for reply in replies}) == 2
