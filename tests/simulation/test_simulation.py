"""Random fleets and faults, replayable by seed with PYTHONHASHSEED=0. TREECAST_SEEDS sets how many are run."""

import asyncio
import os
import random
import time
from contextlib import closing
from hashlib import sha256

import pytest

from coordinator import settings
from coordinator.admin import setup
from coordinator.admin.enrolment import Admin, describe
from coordinator.control import Publish
from coordinator.registry import Registry
from coordinator.service.service import Service
from edge_agent import Models
from edge_agent import settings as agent_settings
from edge_agent.service.agent import Agent
from edge_agent.storage.state import Memory
from edge_agent.storage.store import Store
from tests.simulation.world import FakeBroker, FakeConnection, Host, VirtualLoop
from tests.weights import training
from treecast_core.protocol.names import ROOT
from treecast_core.system.bundle import device_credentials

CODER_SPEED = 10**8
SECONDS_TO_CONVERGE = 300
MODELS = list(training(4, count=60_000))


class Simulation:
    def __init__(self, home, seed):
        self.home, self.rng = home, (rng := random.Random(seed))
        self.broker, self.hosts, self.running = FakeBroker(retains=seed % 5 > 0), {}, {}
        self.targets, self.published, self.committed, self.mending = {}, {}, {}, []
        self.chosen = settings.CoordinatorSettings(fleet="sim", host=ROOT)
        setup.init(home / ROOT, self.chosen)
        Host(self.hosts, ROOT, b"", rng.choice([50e3, 200e3, 2e6]), 0.005)
        self.devices = [f"d{number}" for number in range(rng.randint(2, 9))]
        with closing(Admin(home / ROOT)) as admin:
            for name in self.devices:
                site = rng.choice(["", "", "", "north", "south"])
                admin.enroll([name], home, describe(site, rng.random() < 0.1, []))
                certificate, rate = device_credentials(home / name).fingerprint(), rng.choice([40e3, 200e3, 200e3, 1e6])
                Host(self.hosts, name, certificate, rate, rng.choice([0.002, 0.02, 0.07]), rng.random() < 0.25, site)

    def start(self, name):
        host, folder = self.hosts[name], self.home / name
        connection = FakeConnection(self.broker, host)
        if name == ROOT:
            program = self.service = Service(
                folder, self.chosen, Registry(folder), connection, host, (None, None), CODER_SPEED
            )
        else:
            memory = Memory(folder, agent_settings.load(folder), host.certificate)
            program = Agent(memory, connection, host, None, lambda: (((name, host.port),), b""), CODER_SPEED)
        self.running[name] = asyncio.create_task(program.run())

    async def stop(self, name):
        task = self.running.pop(name)
        await asyncio.sleep(0)
        assert task.cancel(), task.result()
        await asyncio.wait([task])
        assert task.cancelled(), task.result()

    def on_commit(self, store, config, path):
        """The safety properties, checked at the one place where a model comes into sight."""
        device = store._models.parent.name
        assert path.read_bytes() == self.published[config.round], "a wrong byte was accepted"
        assert config.round >= self.committed.get(device, 0), "an older round was accepted"
        self.committed[device] = config.round

    async def publish(self):
        rng = self.rng
        model = rng.choice([*MODELS, rng.randbytes(rng.choice([0, 5000, 300_000]))])
        to = rng.sample(self.devices, rng.choice([len(self.devices), rng.randint(1, len(self.devices))]))
        self.published[self.service.fleet.totals.last_round + 1] = model
        with (self.home / "model").open("w+b", buffering=0) as file:
            file.write(model)
            request = Publish("model", to, topology=rng.choice(["striped", "striped", "binary"]))
            started = await self.service.publish(request, file.fileno())
        self.targets |= dict.fromkeys(to, (started.round, sha256(model).hexdigest()))

    async def harm(self):
        """Breaks one thing, and notes how to mend it."""
        rng, name = self.rng, self.rng.choice(self.devices)
        host, fault = self.hosts[name], rng.choice(FAULTS)
        if fault in ("kill", "power cut", "kill coordinator"):
            if (name := ROOT if fault == "kill coordinator" else name) in self.running:
                self.hosts[name].plugged &= fault != "power cut"
                await self.stop(name)
                for state in (self.home / name).glob("state/v1-*") if rng.random() < 0.3 else ():
                    os.truncate(state, rng.randrange(50))
                self.mending.append(lambda: (self.hosts[name].plug(), self.start(name)))
        elif fault == "unplug":
            host.plugged = False
            await asyncio.sleep(0.6)
            self.mending.append(host.plug)
        elif fault in ("lies", "heartbeats"):
            host.fault = fault
            self.mending.append(lambda: (setattr(host, "fault", None), host.plug()))
        elif fault == "slow":
            host.rate /= 4
            self.mending.append(lambda: setattr(host, "rate", host.rate * 4))
        elif fault == "broker":
            self.broker.crash()
            self.mending.append(lambda: setattr(self.broker, "up", True))
        elif fault == "replay":
            old = [message for message in self.broker.history if message[0].endswith(f"{name}/config")]
            if old and name in self.broker.clients:
                self.broker.clients[name].offer(*rng.choice(old))
        elif fault == "rot":
            for partial in (self.home / name).glob("incoming/*.part"):
                if (size := partial.stat().st_size) and self.still_arriving(name):
                    with partial.open("r+b") as file:
                        file.seek(rng.randrange(size))
                        file.write(b"?")
        elif ROOT in self.running:
            await self.publish()

    def still_arriving(self, name):
        """Rot between the last check and the rename is beyond any program."""
        events = self.hosts[name].events
        return not events or (events.download and events.download._share.missing)

    def stragglers(self):
        latest = {name: Models(self.home / name).latest() for name in self.targets}
        return [
            name for name, model in latest.items() if not model or (model.round, model.sha256) != self.targets[name]
        ]

    async def run(self):
        for name in self.hosts:
            self.start(name)
        await asyncio.sleep(self.rng.uniform(0, 3))
        await self.publish()
        for _ in range(self.rng.randint(2, 14)):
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
        stragglers = self.stragglers()
        for name in list(self.running):
            await self.stop(name)
        assert stragglers == [], "these did not finish once the faults had stopped"


FAULTS = ["kill", "power cut", "kill coordinator", "unplug", "lies", "heartbeats", "slow", "broker", "replay", "rot"]
FAULTS += ["publish"] * 3


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREECAST_SEEDS", 300))))
def test_no_wrong_byte_no_older_round_and_all_finish_once_faults_stop(seed, tmp_path, monkeypatch):
    loop, crashes, commit = VirtualLoop(), [], Store.commit
    loop.set_exception_handler(lambda _loop, context: crashes.append(context))
    random.seed(seed)
    monkeypatch.setattr(os, "fsync", lambda _fd: None)
    monkeypatch.setattr(time, "time", lambda: 1e9 + loop.time())
    monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
    monkeypatch.setattr("treecast_core.relay.node.return_free_memory", lambda: None)
    simulation = Simulation(tmp_path, seed)
    monkeypatch.setattr(Store, "commit", lambda *call: simulation.on_commit(*call) or commit(*call))

    with closing(loop):
        loop.run_until_complete(simulation.run())

    assert crashes == []
