"""One fault each, where real time would take too long or could not be steered."""

import asyncio
import errno
import os
import random
import shutil
import tarfile
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from coordinator.admin import setup
from coordinator.admin.enrolment import describe
from coordinator.registry import Registry
from edge_agent.service import transfer
from edge_agent.storage import scrubber
from edge_agent.storage.layout import Seal
from tests.harness import damage
from tests.simulation.fleet import SimulatedFleet
from tests.weights import training
from treecast_core.protocol.messages import Bulletin, KeyMessage, Status, Traffic, decode
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content import sources
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.system.daemon import now

MODEL = random.Random(0).randbytes(300_000)


@pytest.fixture
def scenario(tmp_path, simulate):
    """scenario(3)(steps) runs `steps(fleet)` once the devices d1, d2 and d3 are online."""

    def with_devices(count, **options):
        async def run(steps):
            fleet = SimulatedFleet(tmp_path)
            for number in range(1, count + 1):
                fleet.add(f"d{number}", **options)
            async with fleet.started():
                await asyncio.sleep(10)
                await steps(fleet)

        return lambda steps: simulate(run(steps))

    return with_devices


async def deliver(fleet, model=MODEL, **options):
    progress = await fleet.progress(await fleet.publish(model, **options), 120)
    assert progress.missing == {}
    return progress


async def errors(fleet):
    await fleet.service.save()
    with closing(Registry(fleet.home / ROOT)) as registry:
        return registry.errors()


def problem_of(fleet, name):
    return next(device.problem for device in fleet.service.describe().devices if device.id == name)


@pytest.mark.parametrize("lost", ["config", "last status"])
def test_what_the_broker_drops_is_sent_again(scenario, lost):
    def is_lost(topic, payload):
        if lost == "config":
            return topic.endswith("d2/config")
        return topic.endswith("d2/status") and bool(decode(payload, Status).held)

    @scenario(2)
    async def _(fleet):
        fleet.broker.drops = is_lost
        number = await fleet.publish(MODEL)
        assert list((await fleet.progress(number, 12)).missing) == ["d2"]

        fleet.broker.drops = lambda *_: False

        assert (await fleet.progress(number, 30)).missing == {}


def test_a_device_that_missed_a_rotation_is_sent_the_key_again(scenario):
    @scenario(1)
    async def _(fleet):
        fleet.broker.drops = lambda topic, _: topic.endswith("/key")
        with fleet.admin() as admin:
            admin.rotate_key()
        await fleet.service.membership.reload()
        await asyncio.sleep(60)
        fleet.broker.drops = lambda *_: False

        await deliver(fleet)


def test_an_idle_fleet_says_next_to_nothing(scenario):
    @scenario(3)
    async def _(fleet):
        await deliver(fleet)
        await asyncio.sleep(30)
        fleet.broker.history.clear()

        await asyncio.sleep(3600)

        assert sorted(topic.split("/", 3)[3] for topic, _ in fleet.broker.history) == sorted(
            [f"{name}/status" for name in fleet.devices] * 4
        )


@pytest.mark.parametrize("rate", [10**10, 1], ids=["boasting", "belittling"])
def test_one_device_with_false_reports_does_not_make_the_plan_a_star(scenario, rate):
    @scenario(12)
    async def _(fleet):
        liar = fleet.record((await deliver(fleet, os.urandom(1_000_000))).round)[0].plan.trees[0]
        liar = next(child for child, parent in liar.items() if parent == ROOT)
        lies = Traffic(rate, is_uplink_full=True, receive_rate=rate, silent_parents=tuple(fleet.devices[:8]))
        fleet.hosts[liar].forge = lambda status: replace(status, traffic=lies)
        for _ in range(4):
            began = now()
            await deliver(fleet, os.urandom(1_000_000))

            assert now() - began < 0.2 * 12 * 1_000_000 / fleet.hosts[ROOT].rate  # A star's time is the whole of that.


def revoked_in_bulletin(fleet):
    return decode(decode(fleet.broker.retained["treecast/sim/key"], KeyMessage).bulletin.payload, Bulletin).revoked


def test_a_publish_just_after_a_revocation_leaves_the_device_out(scenario):
    @scenario(2)
    async def _(fleet):
        with fleet.admin() as admin:
            admin.revoke(["d2"])

        assert list(fleet.record(await fleet.publish(MODEL))[2]) == ["d1"]


def test_peers_hear_of_a_revocation_that_came_while_a_round_was_starting(scenario):
    @scenario(2)
    async def _(fleet):
        publishing = asyncio.create_task(fleet.publish(MODEL))
        await asyncio.sleep(0.0015)  # It has looked at the registry, and is copying the file.
        with fleet.admin() as admin:
            admin.revoke(["d2"])
        assert "d2" in fleet.record(await publishing)[2]

        await fleet.service.membership.reload()

        assert revoked_in_bulletin(fleet) == (fleet.hosts["d2"].certificate,)


def test_a_device_that_is_enrolled_again_after_a_revocation_is_missing_for_that_reason(scenario):
    @scenario(2)
    async def _(fleet):
        await fleet.kill("d2")
        number = await fleet.publish(MODEL)
        for change in ("revoke", "replace"):
            with fleet.admin() as admin:
                admin.revoke(["d2"]) if change == "revoke" else admin.enroll(
                    ["d2"], fleet.home, describe(None, False, []), replace=True
                )
            await fleet.service.membership.reload()

        assert "enrolled again" in (await fleet.progress(number, 10)).missing["d2"]


def test_a_disk_that_corrupts_writes_blames_no_parent_and_is_tried_ever_less_often(scenario, monkeypatch):
    write, spoilt = ChunkFile._write, []

    def spoiling(file, batch):
        if "d2" in file.path.parts and 3 in batch and len(spoilt) < 7:
            spoilt.append(now())
            batch = batch | {3: bytes(len(batch[3]))}
        write(file, batch)

    monkeypatch.setattr(ChunkFile, "_write", spoiling)

    @scenario(2)
    async def _(fleet):
        assert (await fleet.progress(await fleet.publish(MODEL), 300)).missing == {}
        assert {(error.device, error.kind) for error in await errors(fleet)} == {("d2", "stored_chunk")}
        assert spoilt[-1] - spoilt[-2] > 30


def test_a_model_that_cannot_be_put_in_place_is_not_hashed_again_at_each_try(scenario, monkeypatch):
    hashed = Mock()
    hashed.whole.side_effect, hashed.in_chunks.side_effect = ChunkFile.hash_on_disk, transfer.chunks.digest_model
    monkeypatch.setattr(ChunkFile, "hash_on_disk", lambda file: hashed.whole(file))
    monkeypatch.setattr(transfer.chunks, "digest_model", hashed.in_chunks)

    @scenario(1)
    async def _(fleet):
        number = await fleet.publish(MODEL)
        await asyncio.sleep(0.5)
        (obstacle := fleet.home / "d1/models" / f"1-{fleet.record(1)[0].config.sha256.hex()}").touch()
        assert "cannot store" in (await fleet.progress(number, 60)).missing["d1"]

        obstacle.unlink()

        assert ((await fleet.progress(number, 5)).missing, len(hashed.mock_calls)) == ({}, 1)


def test_rot_that_changes_no_time_stamp_is_found_within_a_day_and_costs_one_chunk(scenario, monkeypatch):
    monkeypatch.setattr(scrubber, "HASH_SECONDS", 600)
    look = Seal.of
    monkeypatch.setattr(Seal, "of", lambda path: (seal := look(path)) and Seal(seal.name, seal.size, 0, 0))

    @scenario(1)
    async def _(fleet):
        await deliver(fleet)
        sent = fleet.service.statistics().sent_bytes
        damage(fleet.latest("d1").path, 100_000)
        await asyncio.sleep(500)
        assert await errors(fleet) == []

        await asyncio.sleep(250)

        assert fleet.latest("d1").path.read_bytes() == MODEL
        assert fleet.service.statistics().sent_bytes - sent < 12_000


@pytest.mark.parametrize("hidden", [False, True], ids=["a peer has it", "nobody can give it"])
def test_a_lost_model_whose_snapshot_is_gone_comes_from_a_peer_or_is_named(scenario, hidden):
    @scenario(2, hidden=hidden)
    async def _(fleet):
        await deliver(fleet)
        await fleet.kill(ROOT)
        shutil.rmtree(fleet.home / ROOT / "models")
        fleet.start(ROOT)

        fleet.latest("d1").path.unlink()
        await asyncio.sleep(60)

        assert (fleet.latest("d1") is None) == hidden
        assert ("no longer has the file" in (problem_of(fleet, "d1") or "")) == hidden


def test_a_restart_does_nothing_for_delivered_rounds_until_a_device_needs_one(scenario, monkeypatch):
    read, real = [], Registry.round
    monkeypatch.setattr(Registry, "round", lambda registry, number: read.append(number) or real(registry, number))

    @scenario(4)
    async def _(fleet):
        for name in fleet.devices:
            await fleet.publish(name.encode(), [name])
        await asyncio.sleep(10)
        await fleet.kill(ROOT)
        fleet.broker.history.clear()
        fleet.broker.retained.clear()
        fleet.start(ROOT)
        await asyncio.sleep(30)
        assert (read, [topic for topic, _ in fleet.broker.history if topic.endswith("/config")]) == ([], [])

        await fleet.kill("d3")
        for folder in ("state", "models"):
            shutil.rmtree(fleet.home / "d3" / folder)
        fleet.start("d3")
        await asyncio.sleep(10)

        assert (read, fleet.latest("d3").path.read_bytes()) == ([3], b"d3")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_clock_bends_no_timeline(scenario, monkeypatch, step, restart):
    @scenario(1)
    async def _(fleet):
        number = await fleet.publish(MODEL * 4)
        await asyncio.sleep(3)
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + step)
        if restart:
            await fleet.kill(ROOT)
            fleet.start(ROOT)
        await fleet.progress(number, 60)
        await fleet.service.save()

        outcome = fleet.record(number)[2]["d1"]
        moments = [at for at, _ in outcome.timeline]
        assert moments[0] >= 0 and moments == sorted(moments)
        assert outcome.finished < (3700 if restart and step > 0 else 30)  # Only the wall clock can time an outage.


def test_a_device_of_another_protocol_is_named_gets_no_place_and_catches_up_once_upgraded(scenario):
    @scenario(3)
    async def _(fleet):
        fleet.hosts["d1"].forge = lambda status: replace(status, protocol=1)
        await fleet.kill("d1")
        fleet.start("d1")
        await asyncio.sleep(5)

        progress = await fleet.progress(number := await fleet.publish(MODEL), 20)

        assert (progress.delivered_ids, progress.hopeful, fleet.latest("d1")) == (["d2", "d3"], 0, None)
        assert "needs an upgrade" in progress.missing["d1"] == problem_of(fleet, "d1")
        fleet.hosts["d1"].forge = None
        await fleet.kill("d1")
        fleet.start("d1")
        assert (await fleet.progress(number, 20)).missing == {}


@pytest.mark.parametrize(("codings", "is_coded"), [((3,), True), ((2, 4), False)])
def test_a_device_is_sent_only_codings_that_it_says_it_can_decode(scenario, codings, is_coded):
    first, second = training(2, count=60_000)

    @scenario(1)
    async def _(fleet):
        fleet.hosts["d1"].forge = lambda status: replace(status, codings=codings)
        await deliver(fleet, first)

        assert ((await deliver(fleet, second)).wire_bytes < len(second)) == is_coded


def test_a_restored_backup_neither_rolls_a_device_back_nor_keeps_nagging_it(scenario):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet, b"one")
        await asyncio.sleep(5)
        setup.back_up(fleet.home / ROOT, fleet.home / "backup")
        for model in (b"two", b"three", b"four"):
            await deliver(fleet, model)
        await fleet.kill(ROOT)
        shutil.rmtree(fleet.home / ROOT)
        with tarfile.open(fleet.home / "backup") as archive:
            archive.extractall(fleet.home / ROOT, filter="data")
        fleet.start(ROOT)
        await asyncio.sleep(30)
        fleet.broker.history.clear()

        await asyncio.sleep(300)

        assert (fleet.latest("d1").path.read_bytes(), fleet.broker.history) == (b"four", [])


def test_an_edited_model_is_not_sealed_again_while_it_cannot_be_hashed(scenario, monkeypatch):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet)
        damage(fleet.latest("d1").path, 0)
        assert fleet.latest("d1") is None
        with monkeypatch.context() as patch:
            patch.setattr(sources, "hash_model", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
            await asyncio.sleep(30)
            assert fleet.latest("d1") is None

        await asyncio.sleep(30)

        assert fleet.latest("d1").path.read_bytes() == MODEL


def test_a_hold_outlasts_the_mending_of_its_model(scenario):
    @scenario(1)
    async def _(fleet):
        await deliver(fleet)
        (held := fleet.latest("d1")).path.unlink()
        await asyncio.sleep(30)
        for model in (b"two", b"three", b"four"):
            await deliver(fleet, model)
        await asyncio.sleep(30)

        assert held.path.read_bytes() == MODEL


@pytest.mark.parametrize(
    "harm", [lambda path: damage(path, 10), lambda path: os.truncate(path, 100)], ids=["edit", "cut"]
)
def test_what_changes_on_disk_after_it_was_read_back_is_fetched_again(scenario, harm):
    @scenario(1)
    async def _(fleet):
        number = await fleet.publish(model := MODEL * 4)
        await asyncio.sleep(4)
        harm(next(fleet.home.glob("d1/incoming/*.part")))

        assert (await fleet.progress(number, 60)).missing == {}
        assert fleet.latest("d1").path.read_bytes() == model
