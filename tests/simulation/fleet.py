"""The production coordinator and agents, started and stopped in the simulated world."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, closing
from pathlib import Path

from coordinator import fetching, settings
from coordinator.admin import setup
from coordinator.admin.enrolment import Admin, describe
from coordinator.control import Gather, GatherProgress, Piece, Publish, Selection, Watch
from coordinator.packing import Folder
from coordinator.registry import Registry
from coordinator.service.service import Service, Storage
from edge_agent import Models
from edge_agent import settings as agent_settings
from edge_agent.service.agent import Agent
from edge_agent.service.location import Location
from edge_agent.storage.state import StateFile
from tests.folders import write_tree
from tests.simulation.world import FakeBroker, FakeConnection, FakeDisk, FakeEncoder, Host
from treecast_core.protocol.names import ROOT
from treecast_core.system.bundle import device_credentials

CODER_SPEED = 10**8


class SimulatedFleet:
    def __init__(self, home, root_rate=200e3, retains=True):
        self.home, self.broker, self.hosts, self.running = home, FakeBroker(retains), {}, {}
        self.agents = {}
        self.chosen = settings.CoordinatorSettings(fleet="sim", host=ROOT)
        setup.init(home / ROOT, self.chosen)
        Host(self.hosts, ROOT, b"", root_rate, 0.005)

    @property
    def devices(self):
        return [name for name in self.hosts if name != ROOT]

    def admin(self):
        return closing(Admin(self.home / ROOT))

    def add(self, name, rate=200e3, latency=0.002, hidden=False, site="", metered=False, labels=(), settings=""):
        with self.admin() as admin:
            admin.enroll([name], self.home, describe(site, metered, list(labels)))
        with (self.home / name / "agent.yaml").open("a") as file:
            file.write(settings)
        return Host(self.hosts, name, device_credentials(self.home / name).fingerprint(), rate, latency, hidden, site)

    def start(self, name):
        host, folder = self.hosts[name], self.home / name
        connection, disks = FakeConnection(self.broker, host), [FakeDisk(host), FakeDisk(host)]
        if name == ROOT:
            storage = Storage(folder, Registry(folder), disks[0], Registry(folder), disks[1])
            program = self.service = Service(self.chosen, storage, connection, host, CODER_SPEED)
        else:
            state_file = StateFile(folder, agent_settings.load(folder), host.certificate)
            program = self.agents[name] = Agent(
                state_file,
                connection,
                host,
                disks[0],
                lambda: Location(((name, host.port),), host.lan, is_proxied=host.router == "proxy"),
                CODER_SPEED,
                FakeEncoder(),
            )
        self.running[name] = asyncio.create_task(program.run()), disks

    async def kill(self, name):
        task, disks = self.running.pop(name)
        await asyncio.sleep(0)
        for disk in disks:
            disk.is_alive = False
        assert task.cancel(), task.result()
        await asyncio.wait([task])
        assert task.cancelled(), task.result()

    @asynccontextmanager
    async def started(self):
        for name in self.hosts:
            self.start(name)
        try:
            yield
        finally:
            for name in list(self.running):
                await self.kill(name)

    async def publish(self, model, to=None, labels=(), **options):
        """Bytes, or a folder as `write_tree` takes it."""
        request = Publish("model", Selection(frozenset(to or ()), labels=frozenset(labels)), **options)
        with (self.home / "model").open("w+b", buffering=0) as file, tempfile.TemporaryDirectory() as scratch:
            if isinstance(model, dict):
                folder = Folder(write_tree(Path(scratch), model), self.home / ROOT / "keys")
                request.manifest = folder.manifest
                folder.write_stream(file)
            else:
                file.write(model)
            file.seek(0)
            return (await self.service.publish(request, file.fileno())).round

    async def progress(self, number, seconds=0):
        """Once all devices have the round, or after that long."""
        return await self.service.watch(Watch(number, len(self.devices), seconds, names=True))

    def reply(self, name, number, update, weight=1, metrics=None):
        Models(self.home / name).reply(number, update, weight, metrics)
        self.agents[name].look_for_replies()

    async def gather(self, number, sink, needed=None, grace=0, timeout=None, bits=None, max_bytes=None):
        """Returns who is missing. The sink has the rest."""
        is_sum = isinstance(sink, fetching.MeanFile)
        request = Gather(number, is_sum, needed or len(self.record(number)[2]), grace, timeout, max_bytes, bits)
        sink.prepare(request)

        async def send(update):
            if not isinstance(update, GatherProgress):
                sink.write(update) if isinstance(update, Piece) else sink.count(update)

        gathered = await self.service.gather(request, send)
        self.service.acknowledge(number, sink.counted)
        await self.service.save()
        return gathered.missing

    async def average(self, number, **options):
        """The arrays, the weights and the missing."""
        with fetching.MeanFile(None) as sink:
            missing = await self.gather(number, sink, **options)
            return sink.deliver(), {name: each.weight for name, each in sink.counted.items()}, missing

    async def collect(self, number, **options):
        """The files and the missing."""
        sink = fetching.CopiesFolder(self.home / "collected", number)
        missing = await self.gather(number, sink, **options)
        return sink.deliver(), missing | sink.refused

    def latest(self, name, channel="default"):
        return Models(self.home / name, channel).latest()

    def record(self, number):
        with closing(Registry(self.home / ROOT)) as registry:
            return registry.round(number)
