"""Two bare relays with one link between them."""

import asyncio
import random
from contextlib import asynccontextmanager
from hashlib import sha256

from coordinator.admin.signer import Signer
from tests.simulation.world import FakeDisk, Host
from treecast_core.protocol.messages import Assignment, Kind, Peer, Place, RoundConfig, Route, encode
from treecast_core.protocol.trust import Label, Trust, open_assignment
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.relay.events import Fault
from treecast_core.relay.node import Relay
from treecast_core.relay.receiving.intake import MAX_UNWRITTEN_BYTES, WINDOW_BYTES
from treecast_core.relay.sending.streams import SendStream
from treecast_core.relay.sending.upload import Offer

SIGNER, CHUNK = Signer.generate(), 256 << 10


class Node:
    def __init__(self, hosts, name, folder):
        self.name, self.folder, self.offers, self.events = name, folder, {}, []
        self.host = Host(hosts, name, sha256(name.encode()).digest(), 10e6, 0.001)
        trust = Trust("f", self.host.certificate, SIGNER.public_key)
        self.relay = Relay(
            self.host,
            trust,
            lambda place: self.offers.get(place.round),
            lambda _: None,
            self.events.append,
            cache_bytes=4 << 20,
            upload_limit=0,
        )

    def fetch(self, tasks, source, number, size, disk_rate=1e9):
        """Starts a transfer of random bytes from `source`, and returns the file that it fills."""
        data = random.Random(number).randbytes(size)
        digests = chunks.digest([data], CHUNK)
        config = RoundConfig(
            "f", number, 0, "m", size, digests.file, CHUNK, sha256(digests.chunks).digest(), digests.file
        )
        route = Route((Peer(source.name, ((source.name, 1),)),), (), 1)
        place = Place(sha256(encode(config)).digest(), number, 1, self.host.certificate, (route,))
        signed = Assignment(SIGNER.sign(Label.CONFIG, encode(config)), SIGNER.sign(Label.PLACE, encode(place)))
        (whole := self.folder / f"{number}.whole").write_bytes(data)
        served = ChunkFile(config, whole, FakeDisk(source.host))
        served.compare_disk(digests.chunks)
        source.offers[number] = Offer(served, place.config_sha256)
        disk = Host({}, "disk", b"", 0, 0)
        disk.disk_rate = disk_rate
        (path := self.folder / f"{number}.part").touch()
        file = ChunkFile(config, path, FakeDisk(disk))

        async def run():
            with self.relay.download(file, open_assignment(SIGNER.public_key, signed), tuple) as download:
                await download.run()

        tasks.append(asyncio.create_task(run()))
        return file


@asynccontextmanager
async def linked_pair(folder):
    hosts = {}
    one, other = Node(hosts, "one", folder), Node(hosts, "other", folder)
    tasks = [asyncio.create_task(node.relay.run()) for node in (one, other)]
    await asyncio.sleep(0.1)
    await one.relay.links.connect(Peer("other", (("other", 1),)))
    try:
        yield one, other, tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def is_whole(file):
    return file.path.read_bytes() == file.path.with_suffix(".whole").read_bytes()


def faults(node):
    return [(event.kind, event.detail) for event in node.events if isinstance(event, Fault)]


def test_a_slow_disk_stops_its_own_stream_and_no_other_on_the_link(tmp_path, simulate):
    async def steps():
        async with linked_pair(tmp_path) as (one, other, tasks):
            slow = one.fetch(tasks, other, 1, 30_000_000, disk_rate=200e3)
            await asyncio.sleep(5)
            beside, back = one.fetch(tasks, other, 2, 20_000_000), other.fetch(tasks, one, 3, 20_000_000)
            await asyncio.sleep(4)

            assert (is_whole(beside), is_whole(back), len(one.relay.links.all())) == (True, True, 1)
            assert slow.verified_bytes < 9 * 200e3 + MAX_UNWRITTEN_BYTES + WINDOW_BYTES + CHUNK
            await asyncio.sleep(200)
            assert (is_whole(slow), faults(one), faults(other)) == (True, [], [])

    simulate(steps())


def test_a_parent_that_ignores_credit_is_left(tmp_path, simulate, monkeypatch):
    monkeypatch.setattr(SendStream, "has_credit", True)

    async def steps():
        async with linked_pair(tmp_path) as (one, other, tasks):
            one.fetch(tasks, other, 1, 30_000_000, disk_rate=200e3)
            await asyncio.sleep(5)

            assert faults(one)[0] == (Kind.BAD_FRAME, "it sent more than its credit")

    simulate(steps())
