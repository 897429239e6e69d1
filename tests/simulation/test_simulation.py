"""Random fleets and faults, replayable by seed with PYTHONHASHSEED=0. TREECAST_SEEDS sets how many are run."""

import asyncio
import os
import random
from hashlib import sha256

import pytest

from coordinator.rounds.retention import MAX_BASES
from edge_agent.storage.store import Store
from tests.folders import random_tree, read_model
from tests.simulation.fleet import SimulatedFleet
from tests.weights import training
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content import chunk_file
from treecast_core.relay.receiving import download, intake

SECONDS_TO_CONVERGE = 1000  # A device whose every message was dropped speaks again after a quarter of an hour.
MODELS = list(training(4, count=60_000))
FILES = random_tree(0, 12, 20_000) | {"empty": None, "run.sh": b"#!/bin/sh", "nothing": b""}
FOLDERS = [FILES | {"weights": MODELS[0]}, FILES | {"added": b"new", "weights": b"header" + MODELS[1]}, {}]
LARGE_MODELS = list(training(2, count=1_500_000))


class Simulation(SimulatedFleet):
    def __init__(self, home, seed):
        self.rng = rng = random.Random(seed)
        self.is_large = seed % 20 == 1
        self.speed = 20 if self.is_large else 1
        super().__init__(home, self.speed * rng.choice([50e3, 200e3, 2e6]), retains=seed % 5 > 0)
        self.targets, self.published, self.recipients, self.committed = {}, {}, {}, {}
        self.channels = ["default", "a", "b"][: 1 + seed % 3]
        self.removed = set()  # Like the keys of `targets` and `committed`, these are a device and a channel.
        self.cancelled, self.revoked, self.mending = set(), set(), []
        for number in range(rng.randint(2, 5 if self.is_large else 9)):
            rate, latency = self.speed * rng.choice([40e3, 200e3, 200e3, 1e6]), rng.choice([0.002, 0.02, 0.07])
            site = rng.choice(["", "", "", "north", "south"])
            host = self.add(f"d{number}", rate, latency, rng.random() < 0.25, site, rng.random() < 0.1)
            host.router = ["home", "home", "strict", "firewall"][(seed + number) % 4]
            if rng.random() < 0.3:
                host.disk_latency, host.disk_rate = 0.05, self.speed * 30e3

    def on_commit(self, store, config, path):
        """The safety properties, checked at the one place where a model comes into sight."""
        device = store.folder.name
        assert read_model(path) == self.published[config.round], "a wrong byte was accepted"
        assert config.round >= self.committed.get((device, config.channel), 0), "an older round was accepted"
        assert device in self.recipients[config.round], "a device got a round that was not meant for it"
        self.committed[device, config.channel] = config.round
        return path

    async def publish_something(self):
        rng, view = self.rng, self.service.describe()
        small = [*MODELS, *FOLDERS, rng.randbytes(rng.choice([0, 5000, 300_000]))]
        model = rng.choice([*LARGE_MODELS, rng.randbytes(14_000_000)] if self.is_large else small)
        allowed = [name for name in self.devices if name not in self.revoked]
        to = rng.choice([None, rng.sample(allowed, rng.randint(1, len(allowed)))])
        online = [device.id for device in view.devices if device.online and device.id in (to or allowed)]
        sample = 1 + len(online) // 2 if len(online) > 2 and not self.mending and rng.random() < 0.5 else None
        number = (view.round or 0) + 1
        self.published[number], self.recipients[number] = model, to or allowed
        topology = rng.choice(["striped", "striped", "binary"])
        channel = rng.choice(self.channels)
        assert await self.publish(model, to, topology=topology, sample=sample, seed=1, channel=channel) == number
        named = set(self.record(number)[2])
        assert len(named) == sample if sample else named == set(to or allowed)
        self.recipients[number] = named
        self.targets |= {(name, channel): number for name in named}
        self.removed -= self.targets.keys()

    async def operate(self, action, name):
        """What an operator does. A command's word to `serve` may come late, or never."""
        channels = [channel for device, channel in self.targets if device == name]
        if action == "publish":
            await self.publish_something()
        elif action == "cancel" and channels:
            self.cancelled.add((await self.service.cancel(self.targets[name, self.rng.choice(channels)])).round)
        elif action == "remove a channel" and channels:
            await self.service.remove_channel(channel := self.rng.choice(channels))
            self.removed |= {key for key in self.targets if key[1] == channel}
            self.targets = {key: number for key, number in self.targets.items() if key not in self.removed}
        elif action == "rotate":
            with self.admin() as admin:
                admin.rotate_key()
            await self.service.membership.reload()
        elif action in ("revoke", "forget") and channels and len(self.revoked) + 1 < len(self.devices):
            with self.admin() as admin:
                getattr(admin, action)([name])
            self.revoked.add(name)
            self.targets = {key: number for key, number in self.targets.items() if key[0] != name}
            self.removed = {key for key in self.removed if key[0] != name}
            if self.rng.random() < 0.5:
                await self.service.membership.reload()

    async def harm(self):
        """Breaks one thing, and notes how to mend it."""
        rng, name = self.rng, self.rng.choice(self.devices)
        host, fault = self.hosts[name], rng.choice(FAULTS)
        if fault in ("kill", "power cut", "kill coordinator"):
            if (name := ROOT if fault == "kill coordinator" else name) in self.running:
                self.hosts[name].plugged &= fault != "power cut"
                await self.kill(name)
                for state in (self.home / name).glob("state/*") if rng.random() < 0.3 else ():
                    os.truncate(state, rng.randrange(50))
                self.mending.append(lambda: (self.hosts[name].plug(), self.start(name)))
        elif fault == "unplug":
            host.plugged = False
            await asyncio.sleep(0.6)
            self.mending.append(host.plug)
        elif fault in ("lies", "heartbeats"):
            host.fault = fault
            self.mending.append(lambda: (setattr(host, "fault", None), host.plug()))
        elif fault in ("rate", "disk_rate"):
            factor = 4 if fault == "rate" else max(4, getattr(host, fault) / 20e3 / self.speed)
            setattr(host, fault, getattr(host, fault) / factor)
            self.mending.append(lambda: setattr(host, fault, getattr(host, fault) * factor))
        elif fault == "broker":
            self.broker.crash()
            self.mending.append(lambda: setattr(self.broker, "up", True))
        elif fault == "drops":
            self.broker.drops = lambda *_: rng.random() < 0.3
            self.mending.append(lambda: setattr(self.broker, "drops", lambda *_: False))
        elif fault == "replay":
            old = [message for message in self.broker.history if message[0].endswith(f"{name}/config")]
            if old and name in self.broker.clients:
                self.broker.clients[name].offer(*rng.choice(old))
        elif fault == "rot":
            for partial in (self.home / name).glob("incoming/**/*.part"):
                if partial.is_file() and self.is_far_from_whole(partial):
                    with partial.open("r+b") as file:
                        file.seek(rng.randrange(partial.stat().st_size))
                        file.write(b"?")
        elif fault == "damage a model":
            if model := self.latest(name, rng.choice(self.channels)):
                file = model.path / "weights" if model.path.is_dir() else model.path
                if file.exists() and file.stat().st_size and file.stat().st_nlink == 1:
                    file.unlink() if rng.random() < 0.5 else os.truncate(file, 1000)
        elif ROOT in self.running:
            await self.operate(fault, name)

    def is_far_from_whole(self, partial):
        """Rot between the last check and the rename is beyond any program."""
        return partial.stat().st_size and sha256(partial.read_bytes()).hexdigest() != partial.stem

    def stragglers(self):
        """Those that lack their target, that the coordinator believes to lack it, or that keep a removed channel."""
        devices = self.service.describe().devices
        believed = {(device.id, channel): held.round for device in devices for channel, held in device.channels.items()}
        due = {key: number for key, number in self.targets.items() if number not in self.cancelled}
        lacking = [
            key
            for key, number in due.items()
            if believed.get(key) != number or not (model := self.latest(*key)) or model.round != number
        ]
        facts = {device.id: device.facts for device in self.service.statistics().fleet.enrolled()}
        return lacking + [key for key in self.removed if self.latest(*key) or key[1] in facts[key[0]].channels]

    async def run(self):
        async with self.started():
            await asyncio.sleep(self.rng.uniform(0, 3))
            await self.publish_something()
            for _ in range(self.rng.randint(2, 16)):
                await asyncio.sleep(self.rng.expovariate(1.2))
                if self.mending and self.rng.random() < 0.25:
                    self.mending.pop(self.rng.randrange(len(self.mending)))()
                await self.harm()
            await asyncio.sleep(self.rng.choice([0, 3, 30]))
            for mend in self.mending:
                mend()
            for _ in range(SECONDS_TO_CONVERGE):
                await asyncio.sleep(1)
                if not self.stragglers():
                    break
            assert self.stragglers() == [], "these did not finish once the faults had stopped"
            assert len(list((self.home / ROOT).glob("models/" + "?" * 64))) <= len(self.channels) * (MAX_BASES + 1)


FAULTS = ["kill", "power cut", "kill coordinator", "unplug", "lies", "heartbeats", "rate", "disk_rate", "broker"]
FAULTS += ["drops", "replay", "rot", "damage a model", "cancel", "rotate", "revoke", "forget", "remove a channel"]
FAULTS += ["publish"] * 6


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREECAST_SEEDS", 100))))
def test_no_wrong_byte_no_older_round_and_all_finish_once_faults_stop(seed, tmp_path, monkeypatch, simulate):
    random.seed(seed)
    simulation, commit, add = Simulation(tmp_path, seed), Store.commit, chunk_file.ChunkFile.add
    if seed % 2 == 0:  # Small files then meet backpressure too.
        monkeypatch.setattr(download, "WINDOW_BYTES", 64 << 10)
        monkeypatch.setattr(intake, "WINDOW_BYTES", 64 << 10)
        monkeypatch.setattr(intake, "MAX_UNWRITTEN_BYTES", 32 << 10)
        monkeypatch.setattr(chunk_file, "WRITE_BATCH_BYTES", 16 << 10)

    def add_within_bounds(file, index, data):
        add(file, index, data)
        allowed = intake.MAX_UNWRITTEN_BYTES + 3 * download.WINDOW_BYTES + download.DECODE_BATCH_BYTES
        assert sum(map(len, file._unwritten.values())) <= allowed, "a slow disk fills the memory"

    monkeypatch.setattr(Store, "commit", lambda *call: simulation.on_commit(*call[:2], commit(*call)))
    monkeypatch.setattr(chunk_file.ChunkFile, "add", add_within_bounds)

    simulate(simulation.run())
