"""The way up, in whole fleets."""

import asyncio
import os
import random
import shutil
import zlib

import numpy as np
import pytest
import safetensors.numpy

from coordinator.gathering import averaging
from coordinator.rounds.snapshots import Snapshots
from tests.means import assert_mean, every_kind, trained
from tests.simulation.fleet import SimulatedFleet
from tests.simulation.world import FakeLink
from treecast_core.arrays import files
from treecast_core.errors import TreecastError
from treecast_core.protocol.names import ROOT
from treecast_core.relay.wire import frames
from treecast_core.system.daemon import now

RATE = 200e3


class Training(SimulatedFleet):
    def __init__(self, home, devices=8, options=lambda _number: {}, count=40_000):
        super().__init__(home, RATE)
        self.model, self.updates, self.weights = every_kind(0, count), {}, {}
        for number in range(devices):
            self.add(f"d{number}", **{"rate": RATE} | options(number))

    async def start_round(self, to=None):
        files.save(self.model, path := self.home / "arrays")
        self.size = path.stat().st_size
        await asyncio.sleep(15)
        self.number = await self.publish(path.read_bytes(), to)
        await self.progress(self.number, 0 if to else 600)

    def train(self, *names):
        for name in names or self.devices:
            self.updates[name], self.weights[name] = trained(self.model, int(name[1:])), 1000 + int(name[1:]) / 8
            self.reply(name, self.number, self.updates[name], self.weights[name], {"loss": "private-metric"})

    async def checked_average(self, **options):
        """Returns who is missing."""
        arrays, weights, missing = await self.average(self.number, **options)
        assert weights == {name: self.weights[name] for name in self.record(self.number)[2] if name not in missing}
        assert all(missing.values())
        if weights:
            assert_mean(arrays, self.model, self.updates, weights)
        return missing

    def kept(self):
        return [
            name
            for name in self.devices
            if any(path.stat().st_size for path in self.home.glob(f"{name}/replies/[0-9]*"))
        ]


def in_round(fleet, steps, *, train=True):
    async def run():
        async with fleet.started():
            await fleet.start_round()
            if train:
                fleet.train()
                await asyncio.sleep(2)
            return await steps()

    return run()


@pytest.fixture
def wire(monkeypatch):
    """Fills with the sender, the receiver and the frame of all that links carry."""
    sent, write = [], FakeLink.write

    def noting(link, data):
        reader = frames.FrameReader()
        reader.limit = len(data)
        sent.extend((link.twin.peer, link.peer, frame) for frame in reader.feed(data))
        write(link, data)

    monkeypatch.setattr(FakeLink, "write", noting)
    return sent


def addends(wire, matches):
    return b"".join(frame.data for *ends, frame in wire if isinstance(frame, frames.Addend) and matches(*ends))


def test_the_root_and_each_device_take_in_one_copy_and_the_time_is_that_of_one(tmp_path, simulate, wire):
    fleet = Training(tmp_path, 16, count=100_000)

    async def steps():
        began = now()
        assert await fleet.checked_average() == {}
        return now() - began

    assert simulate(in_round(fleet, steps)) < fleet.size / RATE
    assert all(len(addends(wire, lambda _, to, name=name: to == name)) < 1.3 * fleet.size for name in fleet.hosts)


def test_peers_and_the_broker_see_only_noise_and_no_pad_comes_twice(tmp_path, simulate, wire):
    fleet = Training(tmp_path)

    async def steps():
        await fleet.checked_average()
        for name in fleet.hosts:
            await fleet.kill(name)
            fleet.start(name)
        assert await fleet.checked_average() == {}

    simulate(in_round(fleet, steps))

    between_peers = [frame for *ends, frame in wire if ROOT not in ends and isinstance(frame, frames.Upward)]
    assert {type(frame) for frame in between_peers} == {frames.Fetch, frames.Addend}
    relayed = addends(wire, lambda *ends: ROOT not in ends)
    assert len(zlib.compress(relayed)) > len(relayed) > 10 * fleet.size
    secrets = [frame.secret for _, _, frame in wire if isinstance(frame, frames.Ready)]
    assert len(set(secrets)) == len(secrets) >= 16
    private = [b"private-metric", *secrets, *(np.array(weight, ">f8").tobytes() for weight in fleet.weights.values())]
    assert not any(each in payload for _, payload in fleet.broker.history for each in private)


def test_one_copy_leaves_a_site_and_a_metered_device_sends_only_its_own(tmp_path, simulate, wire):
    def options(number):
        return {"metered": number < 2, "site": "north" * (number > 6), "hidden": number % 3 == 0}

    fleet = Training(tmp_path, 12, options)
    north = {name for name, host in fleet.hosts.items() if host.site}

    assert simulate(in_round(fleet, fleet.checked_average)) == {}

    assert 0 < len(addends(wire, lambda source, to: source in north and to not in north)) < fleet.size
    assert not addends(wire, lambda _, to: to in ("d0", "d1"))


def test_devices_that_cannot_reach_each_other_send_straight_to_the_root(tmp_path, simulate, wire):
    fleet = Training(tmp_path, 4, lambda _: {"hidden": True})

    async def steps():
        await asyncio.sleep(600)
        return await fleet.checked_average()

    assert simulate(in_round(fleet, steps)) == {}
    assert fleet.record(1)[0].gatherings[0].setbacks == []


@pytest.mark.parametrize("setting", ["upload_limit_mbit", "download_limit_mbit"])
def test_limits_hold_on_the_way_up(setting, tmp_path, simulate, wire):
    fleet = Training(tmp_path, 4, lambda _: {"rate": 100 * RATE, "settings": f"{setting}: 0.4\n"}, count=100_000)

    async def steps():
        began = now()
        assert await fleet.checked_average() == {}
        return now() - began

    seconds, end = simulate(in_round(fleet, steps)), setting == "download_limit_mbit"
    most = max(len(addends(wire, lambda *ends, name=name: ends[end] == name)) for name in fleet.devices)
    assert 0 < most / seconds < 0.4e6 / 8 * 1.1


@pytest.mark.parametrize("fault", ["lies", "heartbeats", "unplugged"])
def test_a_bad_relay_costs_only_its_own_reply(fault, tmp_path, simulate, wire):
    fleet = Training(tmp_path, 12)

    async def steps():
        averaging = asyncio.create_task(fleet.checked_average())
        await asyncio.sleep(0.5)
        relay = next(to for _, to, frame in wire if isinstance(frame, frames.Addend) and to != ROOT)
        setattr(fleet.hosts[relay], *(("plugged", False) if fault == "unplugged" else ("fault", fault)))
        assert list(await averaging) == [relay]

    simulate(in_round(fleet, steps))


def test_a_quorum_does_not_wait_for_a_member_that_turns_out_to_be_slow(tmp_path, simulate):
    fleet = Training(tmp_path)

    async def steps():
        fleet.hosts["d3"].rate = RATE / 30
        assert list(await fleet.checked_average(needed=7, timeout=25)) == ["d3"]

    simulate(in_round(fleet, steps))


def test_late_replies_count_within_the_grace_and_the_rest_are_named(tmp_path, simulate):
    fleet = Training(tmp_path, 6)

    async def steps():
        averaging = asyncio.create_task(fleet.checked_average(needed=3, grace=15))
        for name in fleet.devices[:5]:
            await asyncio.sleep(4)
            fleet.train(name)
        assert await averaging == {"d5": "it has not replied"}

    simulate(in_round(fleet, steps, train=False))


def test_odd_replies_are_left_out_even_if_they_come_first(tmp_path, simulate):
    fleet = Training(tmp_path, 6)

    async def steps():
        averaging = asyncio.create_task(fleet.checked_average(max_bytes=2 * fleet.size))
        fleet.reply("d0", 1, {"weights": np.ones(3, "f4")})
        fleet.reply("d1", 1, b"not arrays")
        fleet.reply("d2", 1, bytes(2 * fleet.size + 1))
        await asyncio.sleep(10)
        fleet.train("d3", "d4", "d5")
        return await averaging

    missing = simulate(in_round(fleet, steps, train=False))

    assert list(missing) == ["d2", "d0", "d1"]
    assert "differ" in missing["d0"] and "not a safetensors" in missing["d1"] and "over the limit" in missing["d2"]


def test_a_reply_that_rots_on_disk_is_left_out(tmp_path, simulate):
    fleet = Training(tmp_path, 4)

    async def steps():
        with next(tmp_path.glob("d2/replies/1-*")).open("r+b") as file:
            file.seek(fleet.size // 2)
            file.write(b"rot")
        return await fleet.checked_average(), (await fleet.collect(1))[1]

    averaged, collected = simulate(in_round(fleet, steps))

    assert "changed on disk" in averaged.pop("d2") and "wrong hash" in collected.pop("d2")
    assert averaged == collected == {}


def test_a_device_replies_once_and_only_to_a_round_that_named_it(tmp_path, simulate):
    fleet = Training(tmp_path, 3)

    async def steps():
        with pytest.raises(TreecastError, match="already replied"):
            fleet.train("d0")
        await fleet.start_round(["d0", "d1"])
        await asyncio.sleep(5)
        fleet.train("d0", "d1")
        with pytest.raises(TreecastError, match="no model of round 2"):
            fleet.train("d2")
        stolen = next(tmp_path.glob("d1/replies/2-*"))
        (forged := tmp_path / "d2/replies" / stolen.name).write_bytes(stolen.read_bytes())
        await asyncio.sleep(15)
        assert await fleet.checked_average() == {}
        assert not forged.exists() or not forged.stat().st_size

    simulate(in_round(fleet, steps))


def test_a_link_among_the_replies_is_not_followed(tmp_path, simulate):
    fleet = Training(tmp_path, 1)

    async def steps():
        (path := next(tmp_path.glob("d0/replies/1-*"))).rename(tmp_path / "elsewhere")
        path.symlink_to(tmp_path / "elsewhere")
        return await fleet.collect(1)

    files, missing = simulate(in_round(fleet, steps))

    assert (files, list(missing)) == ({}, ["d0"])


@pytest.mark.parametrize("ending", ["next round", "two rounds, not taken", "cancel", "removal", "an hour"])
def test_a_reply_is_kept_until_it_is_no_longer_wanted(ending, tmp_path, simulate):
    fleet = Training(tmp_path, 3, count=10)

    async def steps():
        if ending == "two rounds, not taken":
            await fleet.publish(b"second")
        elif ending in ("next round", "an hour"):
            await fleet.checked_average()
        await asyncio.sleep(60)
        assert fleet.kept() == fleet.devices
        if "round" in ending:
            await fleet.publish(b"another")
        elif ending != "an hour":
            await (fleet.service.cancel(1) if ending == "cancel" else fleet.service.remove_channel("default"))
        await asyncio.sleep(3600 if ending == "an hour" else 15)
        assert fleet.kept() == []

    simulate(in_round(fleet, steps))


def test_collect_sends_differences_and_resumes_after_a_restart(tmp_path, simulate, wire):
    fleet = Training(tmp_path, 3, count=100_000)

    async def steps():
        for name in fleet.devices:
            fleet.updates[name] = fleet.model | {
                "weights": fleet.model["weights"] * np.float32(1 + 1e-5 * int(name[1]))
            }
            fleet.reply(name, 1, fleet.updates[name])
        _, late = await fleet.collect(1, timeout=0.9)
        await fleet.kill(ROOT)
        fleet.start(ROOT)
        return late, *await fleet.collect(1)

    late, collected, missing = simulate(in_round(fleet, steps, train=False))

    assert "on its way" in late["d2"] and missing == {}
    assert sorted(os.listdir(tmp_path / "collected")) == [f"1-{name}.safetensors" for name in fleet.devices]
    for name, path in collected.items():
        assert safetensors.numpy.load_file(path)["weights"].tobytes() == fleet.updates[name]["weights"].tobytes()
    assert any(frame.offset for _, _, frame in wire if isinstance(frame, frames.Order))
    assert len(addends(wire, lambda source, _: source == "d2")) < 0.6 * fleet.size


class Stormy(Training):
    def __init__(self, home, rng):
        def options(_number):
            site, rate = rng.choice(["", "", "", "north", "south"]), rng.choice([40e3, RATE, RATE, 1e6])
            limit = rng.choice(["", "", "", "upload_limit_mbit: 1\n", "download_limit_mbit: 1\n"])
            others = {"hidden": rng.random() < 0.25, "metered": rng.random() < 0.1, "settings": limit}
            return {"rate": rate, "latency": rng.choice([0.002, 0.02, 0.07]), "site": site} | others

        super().__init__(home, rng.randint(1, 9), options, rng.choice([10, 20_000]))
        for number, host in enumerate(self.hosts.values()):
            host.router = ["home", "home", "strict", "firewall"][number % 4]
        self.rng, self.mending, self.harmed = rng, [], set()

    async def harm(self):
        name = self.rng.choice(self.devices)
        host, fault = (
            self.hosts[name],
            self.rng.choice(["kill", "power cut", "unplug", "lies", "heartbeats", "rate", "broker"]),
        )
        self.harmed |= set() if fault in ("broker", "rate") else {name}
        if fault in ("kill", "power cut") and name in self.running:
            host.plugged &= fault != "power cut"
            await self.kill(name)
            self.mending.append(lambda: (host.plug(), self.start(name)))
        elif fault == "unplug":
            host.plugged = False
            await asyncio.sleep(0.6)
            self.mending.append(host.plug)
        elif fault in ("lies", "heartbeats"):
            host.fault = fault
            self.mending.append(lambda: (setattr(host, "fault", None), host.plug()))
        elif fault == "rate":
            host.rate = max(10e3, host.rate / 8)
        elif fault == "broker":
            self.broker.crash()
            self.mending.append(lambda: setattr(self.broker, "up", True))

    async def take(self, **options):
        """Returns who is missing."""
        if self.is_sum:
            return await self.checked_average(**options)
        collected, missing = await self.collect(self.number, **options)
        assert sorted([*collected, *missing]) == self.devices
        for name, path in collected.items():
            assert [each.tobytes() for each in files.load(path).values()] == [
                np.asarray(each).tobytes() for each in self.updates[name].values()
            ]
        return missing

    async def run(self):
        rng, self.is_sum = self.rng, self.rng.random() < 0.75
        late = rng.sample(self.devices, len(self.devices))
        taking = asyncio.create_task(self.take(timeout=900))
        while late:
            await asyncio.sleep(rng.choice([0, 0, 0.3, 3]))
            self.train(late.pop())
        for _ in range(rng.randint(0, 6)):
            await asyncio.sleep(rng.expovariate(1.5))
            if self.mending and rng.random() < 0.3:
                self.mending.pop(rng.randrange(len(self.mending)))()
            if rng.random() < 0.15:
                taking.cancel()
                await asyncio.wait([taking])
                await self.kill(ROOT)
                self.start(ROOT)
                taking = asyncio.create_task(self.take(timeout=900))
            await self.harm()
        assert (await taking).keys() <= self.harmed, "a sound device was left out"
        for mend in self.mending:
            mend()
        await asyncio.sleep(40)
        assert await self.take() == {}, "these did not count once the faults had stopped"


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREECAST_SEEDS", 40))))
def test_under_any_faults_the_result_is_exact_and_only_the_faulty_are_missing(seed, tmp_path, simulate):
    random.seed(seed)
    fleet = Stormy(tmp_path, random.Random(seed))

    simulate(in_round(fleet, fleet.run, train=False))


def test_a_reply_that_is_swapped_for_another_does_not_count(tmp_path, simulate):
    fleet = Training(tmp_path, 3)

    async def steps():
        for name, seconds in (("d0", 0), ("d1", 20)):
            next(tmp_path.glob(f"{name}/replies/1-*")).unlink()
            await asyncio.sleep(seconds)
            fleet.reply(name, 1, fleet.model, weight=1e9)
        assert sorted(await fleet.checked_average()) == ["d0", "d1"]

    simulate(in_round(fleet, steps))


def test_replies_that_have_been_deleted_are_not_waited_for(tmp_path, simulate):
    fleet = Training(tmp_path, 2)

    async def steps():
        await fleet.checked_average()
        await fleet.progress(await fleet.publish(b"next"), 60)
        await asyncio.sleep(1)
        began = now()
        return await fleet.checked_average(), now() - began

    missing, seconds = simulate(in_round(fleet, steps))

    assert ["deleted" in why for why in missing.values()] == [True, True] and seconds < 1


@pytest.mark.parametrize("bytes_per_number", [15, 17])
def test_replies_of_another_layout_need_sixteen_bytes_of_disk_for_each_number(
    bytes_per_number, tmp_path, simulate, monkeypatch
):
    fleet, update = Training(tmp_path, 3), {"lora": np.ones(10_000, "f4")}

    async def steps():
        free = averaging.SPARE_BYTES + bytes_per_number * 10_000
        monkeypatch.setattr(Snapshots, "has_room", lambda _self, size, without=(): size <= free)
        for name in fleet.devices:
            fleet.reply(name, 1, update)
        return (await fleet.average(1))[2]

    missing = simulate(in_round(fleet, steps, train=False))

    assert ["no room" in why for why in missing.values()] == [True] * (3 if bytes_per_number < 16 else 0)


def test_nobody_is_awaited_who_cannot_get_the_model(tmp_path, simulate):
    fleet = Training(tmp_path, 1)

    async def steps():
        await fleet.kill("d0")
        number = await fleet.publish(b"a task")
        await fleet.kill(ROOT)
        shutil.rmtree(tmp_path / ROOT / "models")
        fleet.start(ROOT)
        fleet.start("d0")
        await asyncio.sleep(30)
        return (await asyncio.wait_for(fleet.collect(number), 600))[1]

    assert "no longer has the file" in simulate(in_round(fleet, steps, train=False))["d0"]
