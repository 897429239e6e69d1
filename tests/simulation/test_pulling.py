"""Whole fleets whose plan is wrong."""

import asyncio
import random

import pytest

from tests.simulation.fleet import SimulatedFleet
from tests.simulation.world import FakeLink
from tests.weights import training
from treecast_core.protocol.names import ROOT
from treecast_core.relay.sending.streams import SendStream
from treecast_core.relay.wire import frames
from treecast_core.system.daemon import now

MODEL = random.Random(0).randbytes(2_000_000)
UPLINKS = [40e3, 800e3, 100e3, 400e3] * 3
ROOT_RATE = 600e3
BOUND = len(MODEL) * len(UPLINKS) / (ROOT_RATE + sum(UPLINKS))


@pytest.fixture
def fleet(tmp_path):
    return SimulatedFleet(tmp_path, ROOT_RATE)


def add_unequal(fleet, options=lambda _number: {}):
    for number, rate in enumerate(UPLINKS):
        fleet.add(f"d{number}", rate, **options(number))


def count_chunks(monkeypatch):
    """Returns a list that fills with the sender and the receiver of every chunk."""
    sent, write = [], FakeLink.write

    def counting(link, data):
        if data[5] == frames.Chunk.__struct_config__.tag:
            sent.append((link.twin.peer, link.peer))
        write(link, data)

    monkeypatch.setattr(FakeLink, "write", counting)
    return sent


async def deliver(fleet, *models, **options):
    """Returns the seconds and the progress of the last round."""
    async with fleet.started():
        await asyncio.sleep(30)
        for model in models:
            began = now()
            progress = await fleet.progress(await fleet.publish(model, **options), 600)
            assert progress.missing == {}
        return now() - began, progress


def test_a_first_round_on_unequal_links_comes_near_the_bound_with_few_duplicates(fleet, simulate):
    add_unequal(fleet)

    seconds, progress = simulate(deliver(fleet, MODEL))

    assert seconds < 1.6 * BOUND  # Trees alone would go at the pace of the slowest relay, and take eight times that.
    assert progress.wire_bytes < 1.1 * len(MODEL) * len(UPLINKS)


def test_a_fast_root_does_not_make_a_star_of_devices_that_are_as_fast(tmp_path, simulate):
    fleet, models = SimulatedFleet(tmp_path, 30e6), [random.Random(seed).randbytes(20_000_000) for seed in (1, 2)]
    for number in range(4):
        fleet.add(f"d{number}", 30e6, latency=0)
    fleet.hosts[ROOT].latency = 0.0001

    simulate(deliver(fleet, *models))

    assert not any(fleet.record(number)[0].plan.is_star for number in (1, 2))


def test_binary_stays_one_tree_however_slow_its_relays(fleet, simulate, monkeypatch):
    add_unequal(fleet)
    sent = count_chunks(monkeypatch)

    simulate(deliver(fleet, MODEL[:400_000], topology="binary"))

    assert set(sent) == {(parent, child) for child, parent in fleet.record(1)[0].plan.trees[0].items()}


def test_pulling_makes_no_metered_device_send_and_brings_one_copy_into_a_site(fleet, simulate, monkeypatch):
    add_unequal(fleet, lambda number: {"metered": number in (1, 2), "site": "north" * (number > 7)})
    sent = count_chunks(monkeypatch)

    simulate(deliver(fleet, MODEL))

    north = {name for name, host in fleet.hosts.items() if host.site}
    entered = sum(sender not in north and receiver in north for sender, receiver in sent)
    assert 1 <= entered / fleet.record(1)[0].config.chunks < 1.1
    assert not {"d1", "d2"} & {sender for sender, _ in sent}


def test_pulled_chunks_keep_the_gain_of_coding(fleet, simulate, monkeypatch):
    add_unequal(fleet)
    sent, models = count_chunks(monkeypatch), list(training(2, count=1_000_000))

    _, progress = simulate(deliver(fleet, *models))

    record = fleet.record(2)[0]
    planned = {(parent, child) for tree in record.plan.trees for child, parent in tree.items()}
    assert set(sent[-100:]) - planned
    assert progress.wire_bytes < 1.1 * record.options[0].ratio * len(models[1]) * len(UPLINKS)


def test_neighbours_that_offer_everything_and_send_nothing_only_waste_their_own_turn(fleet, simulate, monkeypatch):
    add_unequal(fleet)
    liars, take_news = [fleet.hosts[name] for name in ("d0", "d2")], SendStream.take_news

    def boasting(stream, time):
        news = take_news(stream, time)
        if news and any(liar.name in stream.file.path.parts for liar in liars):
            return frames.News(news.stream, b"\xff" * 100)
        return news

    monkeypatch.setattr(SendStream, "take_news", boasting)
    for liar in liars:
        liar.fault = "heartbeats"

    assert simulate(deliver(fleet, MODEL))[0] < 2 * BOUND


def test_a_parent_that_never_hears_of_the_round_holds_nobody_up_for_long(fleet, simulate):
    for number in range(6):
        fleet.add(f"d{number}", ROOT_RATE)
    fleet.broker.drops = lambda topic, _: topic.endswith("d0/config")

    async def steps():
        async with fleet.started():
            await asyncio.sleep(30)
            number = await fleet.publish(MODEL)
            assert "d0" in fleet.record(number)[0].plan.trees[0].values()

            assert list((await fleet.progress(number, 12)).missing) == ["d0"]

    simulate(steps())


def test_the_children_of_a_lost_relay_go_on_at_once_with_no_broker(fleet, simulate):
    for number in range(12):
        fleet.add(f"d{number}", 2 * ROOT_RATE)

    async def steps():
        async with fleet.started():
            await asyncio.sleep(30)
            await fleet.publish(MODEL)
            await asyncio.sleep(1)
            fleet.broker.crash()
            top = next(child for child, parent in fleet.record(1)[0].plan.trees[0].items() if parent == ROOT)
            fleet.hosts[top].plugged = False
            await asyncio.sleep(len(MODEL) / ROOT_RATE + 2.5)

            assert [name for name in fleet.devices if not fleet.latest(name)] == [top]

    simulate(steps())


def test_a_relay_that_both_of_its_children_miss_is_replaced_before_its_own_report_is_overdue(fleet, simulate):
    for number in range(16):
        fleet.add(f"d{number}", ROOT_RATE)

    async def steps():
        async with fleet.started():
            await asyncio.sleep(30)
            await fleet.publish(MODEL * 2)
            await asyncio.sleep(3)
            tree = fleet.record(1)[0].plan.trees[0]
            lost = next(name for name in tree if tree[name] != ROOT and list(tree.values()).count(name) > 1)
            fleet.hosts[lost].plugged = False
            await asyncio.sleep(0.8)

            assert lost not in fleet.record(1)[0].plan.trees[0]

    simulate(steps())
