"""Channels, standing rounds and limits, on whole fleets in virtual time."""

import asyncio
import random
import shutil

import pytest

from coordinator import UsageError, history, registry
from edge_agent import Models
from tests.folders import random_tree, read_model
from tests.simulation.fleet import SimulatedFleet
from tests.weights import training
from treecast_core.protocol.messages import MAX_CHANNELS, MAX_METADATA_BYTES
from treecast_core.protocol.names import ROOT
from treecast_core.system.daemon import now
from treecast_core.system.settings import payload_rate

RATE = 200e3


@pytest.fixture
def scenario(tmp_path, simulate):
    """scenario(3)(steps) runs `steps(fleet)` once the devices d1, d2 and d3 are online."""

    def with_devices(count, options=lambda _number: {}):
        async def run(steps):
            fleet = SimulatedFleet(tmp_path, RATE)
            for number in range(1, count + 1):
                fleet.add(f"d{number}", **options(number))
            async with fleet.started():
                await asyncio.sleep(10)
                await steps(fleet)

        return lambda steps: simulate(run(steps))

    return with_devices


async def deliver(fleet, model, **options):
    progress = await fleet.progress(await fleet.publish(model, **options), 300)
    assert progress.missing == {}
    return progress


def held(fleet, name):
    channels = Models(fleet.home / name).channels()
    return {channel: read_model(fleet.latest(name, channel).path) for channel in channels}


async def join(fleet, name, **options):
    fleet.add(name, **options)
    await fleet.service.membership.on_joined(name)
    fleet.start(name)
    await asyncio.sleep(20)


async def restart(fleet, *names):
    for name in names:
        await fleet.kill(name)
        fleet.start(name)
    await asyncio.sleep(20)


@pytest.mark.parametrize("channels", [2, 20])
def test_rounds_of_many_channels_share_the_links_and_blame_nobody(scenario, channels):
    @scenario(8)
    async def _(fleet):
        await deliver(fleet, random.randbytes(600_000))
        began, models = now(), {f"c{number}": random.randbytes(4_000_000 // channels) for number in range(channels)}

        for number in [await fleet.publish(model, channel=channel) for channel, model in models.items()]:
            assert (await fleet.progress(number, 300)).missing == {}

        assert now() - began < 1.3 * 4_000_000 / RATE
        assert held(fleet, "d3").items() > models.items()
        await fleet.service.save()
        assert history.errors(fleet.home / ROOT, None) == []


def test_each_channel_keeps_its_own_models_and_bases_however_busy_another_is(scenario, monkeypatch):
    monkeypatch.setattr(registry, "KEPT_ROUNDS", 3)

    @scenario(2)
    async def _(fleet):
        first, second, third = training(3, count=50_000)
        for model in (first, second):
            await deliver(fleet, model, channel="quiet")
        for _ in range(12):
            await deliver(fleet, random.randbytes(1000), channel="busy")

        assert (await deliver(fleet, first, channel="quiet")).wire_bytes == 0
        assert (await deliver(fleet, third, channel="quiet")).wire_bytes < 2 * 0.6 * len(third)
        assert [each.round for each in history.rounds(fleet.home / ROOT, None)] == [2, 12, 13, 14, 15, 16]


@pytest.mark.parametrize("is_retained", [True, False])
def test_an_absent_device_catches_up_in_every_channel_up_to_the_limit(scenario, is_retained):
    @scenario(2)
    async def _(fleet):
        fleet.broker.retains, metadata = is_retained, b'{"a":"' + b"x" * (MAX_METADATA_BYTES - 8) + b'"}'
        await fleet.kill("d2")
        models = {f"c{number}": b"%d" % number for number in range(MAX_CHANNELS)}
        for channel, model in models.items():
            await fleet.publish(model, channel=channel, metadata=metadata)
        with pytest.raises(UsageError, match="limit of 64 channels"):
            await fleet.publish(b"one more", channel="another")
        await restart(fleet, ROOT)

        fleet.start("d2")
        await asyncio.sleep(60)

        assert held(fleet, "d2") == models
        await restart(fleet, ROOT)
        assert [channel.behind for channel in fleet.service.describe().channels.values()] == [0] * MAX_CHANNELS


def test_a_removed_channel_goes_from_absent_devices_too_and_no_replay_brings_it_back(scenario):
    @scenario(2)
    async def _(fleet):
        for channel in ("stays", "goes"):
            await deliver(fleet, channel.encode(), channel=channel)
        old = [message for message in fleet.broker.history if message[0].endswith("d2/config")]
        await fleet.kill("d2")

        await fleet.service.remove_channel("goes")
        await restart(fleet, ROOT)
        fleet.start("d2")
        await asyncio.sleep(20)
        await restart(fleet, "d2")
        for message in old:
            fleet.broker.clients["d2"].offer(*message)
        await asyncio.sleep(20)

        assert [held(fleet, name) for name in fleet.devices] == [{"stays": b"stays"}] * 2
        assert list(fleet.home.glob("d?/**/goes")) == []
        assert (list(fleet.service.describe().channels), len(list(fleet.home.glob(f"{ROOT}/models/*")))) == (
            ["stays"],
            1,
        )
        await deliver(fleet, b"anew", channel="goes")


def test_a_held_model_outlasts_its_channel_until_it_is_let_go(scenario):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet, b"model", channel="run", expires=100)
        model = fleet.latest("d1", "run")
        await asyncio.sleep(90)
        assert list(fleet.service.describe().channels) == ["run"]

        await asyncio.sleep(60)
        assert (fleet.service.describe().channels, model.path.read_bytes()) == ({}, b"model")
        assert fleet.latest("d1", "run") is None
        model.release()
        await asyncio.sleep(20)

        assert not model.path.exists()


def test_a_device_gets_the_standing_model_when_it_joins_or_gains_the_label(scenario):
    @scenario(2, lambda number: {"labels": ["camera"] * (number == 1)})
    async def _(fleet):
        await fleet.publish(b"old", channel="all", standing=True)
        await fleet.publish(b"for all", channel="all", standing=True)
        await fleet.publish(b"a canary", ["d1"], channel="all")
        await fleet.publish(tree := random_tree(0, 5, 9000), labels=["camera"], channel="detector", standing=True)
        await fleet.publish(b"for nobody yet", labels=["lidar"], channel="detector", standing=True)
        await fleet.service.cancel(await fleet.publish(b"cancelled", labels=["x"], channel="other", standing=True))
        await restart(fleet, ROOT)

        await join(fleet, "d3", labels=["lidar", "x"])
        with fleet.admin() as admin:
            admin.change(["d2"], lambda enrolment: enrolment.labels.append("camera"))
        await fleet.service.membership.reload()
        await asyncio.sleep(20)

        assert held(fleet, "d1") == {"all": b"a canary", "detector": tree}
        assert held(fleet, "d2") == {"all": b"for all", "detector": tree}
        assert held(fleet, "d3") == {"all": b"for all", "detector": b"for nobody yet"}
        assert fleet.service.describe().channels["all"].standing == [2]


def test_a_revoked_device_gets_no_standing_model(scenario):
    @scenario(2)
    async def _(fleet):
        with fleet.admin() as admin:
            admin.revoke(["d2"])
        await fleet.publish(b"secret", standing=True)
        await restart(fleet, ROOT)

        assert (held(fleet, "d1"), held(fleet, "d2"), list(fleet.record(1)[2])) == ({"default": b"secret"}, {}, ["d1"])


@pytest.mark.parametrize("channels", [1, 3])
def test_a_download_limit_holds_over_all_channels_and_slows_nobody_else(scenario, channels):
    @scenario(8, lambda number: {"settings": "download_limit_mbit: 0.4\n" * (number == 1)})
    async def _(fleet):
        began, size, least = now(), 3_000_000, 3_000_000 / payload_rate(0.4)
        numbers = [await fleet.publish(random.randbytes(size // channels), channel=f"c{n}") for n in range(channels)]
        assert all("d1" not in tree.values() for tree in fleet.record(1)[0].plan.trees)

        await asyncio.sleep(1.5 * size / RATE)
        assert [list((await fleet.progress(number)).missing) for number in numbers] == [["d1"]] * channels
        for number in numbers:
            await fleet.progress(number, 300)

        assert 0.93 * least < now() - began < 1.15 * least
        await fleet.service.save()
        assert history.errors(fleet.home / ROOT, None) == []


@pytest.mark.parametrize("keep", [1, 4])
def test_keep_models_counts_in_each_channel(scenario, keep):
    @scenario(1, lambda _: {"settings": f"keep_models: {keep}\n"})
    async def _(fleet):
        for number in range(12):
            await deliver(fleet, b"%d" % number, channel="ab"[number % 2])
        await asyncio.sleep(1)

        assert [model.round for model in Models(fleet.home / "d1", "a").all()] == [11, 9, 7, 5][:keep]


def test_a_device_that_missed_a_removal_drops_the_old_models_when_the_channel_begins_again(scenario):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet, b"to be purged", channel="x")
        await fleet.kill("d1")
        await fleet.service.remove_channel("x")
        await fleet.publish(b"clean", channel="x")

        fleet.start("d1")
        await asyncio.sleep(20)

        assert [model.round for model in Models(fleet.home / "d1", "x").all()] == [2]


def test_a_removal_that_waits_for_a_program_outlasts_a_new_key_and_a_restart(scenario):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet, b"model", channel="x")
        model = fleet.latest("d1", "x")
        await fleet.service.remove_channel("x")
        await asyncio.sleep(5)
        with fleet.admin() as admin:
            admin.rotate_key()
        await fleet.service.membership.reload()
        await asyncio.sleep(5)
        await fleet.kill("d1")
        model.release()

        fleet.start("d1")
        await asyncio.sleep(20)

        assert list(fleet.home.glob("d1/**/x")) == []


@pytest.mark.parametrize("channel", ["removed", "another"])
def test_a_restored_coordinator_learns_of_rounds_in_any_channel_and_uses_no_number_twice(scenario, channel):
    @scenario(1)
    async def _(fleet):
        await fleet.kill(ROOT)
        shutil.copytree(fleet.home / ROOT, fleet.home / "backup")
        fleet.start(ROOT)
        await deliver(fleet, b"one", channel="removed" if channel == "removed" else "kept")
        if channel == "removed":
            await deliver(fleet, b"two", channel=channel)
            await fleet.service.remove_channel(channel)
        await asyncio.sleep(5)
        for name in (ROOT, "d1"):
            await fleet.kill(name)
        shutil.rmtree(fleet.home / ROOT)
        shutil.copytree(fleet.home / "backup", fleet.home / ROOT)
        fleet.start(ROOT)
        assert await fleet.publish(b"new", channel=channel) == 1

        fleet.start("d1")
        await asyncio.sleep(30)

        assert (held(fleet, "d1")[channel], fleet.latest("d1", channel).round > 1) == (b"new", True)


def test_a_snapshot_that_has_lost_its_manifest_is_named_and_publishing_again_mends_it(scenario):
    @scenario(1)
    async def _(fleet):
        await fleet.kill("d1")
        number = await fleet.publish(tree := random_tree(0, 5, 9000))
        next(fleet.home.glob(f"{ROOT}/models/*.manifest")).unlink()
        fleet.start("d1")
        assert "publish it again" in (await fleet.progress(number, 20)).missing["d1"]

        await deliver(fleet, tree)
