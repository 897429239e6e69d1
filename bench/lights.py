"""Many light clients in one process: the real control protocol over TLS, with no relay and no disk.

python -m bench.lights FOLDER...  prints the time at which all of them have verified a new round.
"""

import asyncio
import ipaddress
import logging
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from edge_agent import settings
from treecast_core.protocol.messages import PROTOCOL, Assignments, Held, Position, Status, decode, encode
from treecast_core.protocol.mqtt import MqttBroker, Session
from treecast_core.protocol.names import Topics
from treecast_core.protocol.trust import Trust
from treecast_core.relay.wire.opening import Opener
from treecast_core.system import daemon, sockets
from treecast_core.system.bundle import device_credentials

PARALLEL_DIALS = 16


class PatientBroker(MqttBroker):
    """Real devices each have a processor for their handshake. These share one, so they take turns."""

    turns = asyncio.Semaphore(PARALLEL_DIALS)

    async def dial(self, host):
        async with self.turns:
            return await super().dial(host)


class Light:
    def __init__(self, folder, address, on_round):
        chosen, self.credentials = settings.load(folder), device_credentials(folder)
        self._trust = Trust(chosen.fleet, self.credentials.fingerprint(), bytes.fromhex(chosen.signing_key))
        self._id, self._topics, self._address, self._on_round = chosen.id, Topics(chosen.fleet), address, on_round
        self._broker = PatientBroker(
            chosen.fleet, chosen.broker, lambda: ["127.0.0.1"], self.credentials.broker_context(chosen.broker)
        )
        self._instance, self._epoch, self._held, self._positions = os.urandom(8), b"", (), ()

    async def run(self):
        will = self._topics.status(self._id), encode(Status(self._instance))
        await self._broker.run(Session(self._id, [self._topics.key, self._topics.config(self._id)], will), self)

    def on_connect(self):
        pass

    def on_message(self, topic, payload):
        if topic == self._topics.key:
            self._epoch = self._trust.accept_keys(payload).epoch
            self.report()
        else:
            target = self._trust.accept_assignment(decode(payload, Assignments).items[0])
            config, before = target.config, self._held
            self._held = (Held(config.round, config.sha256),)
            self._positions = (Position(config.channel, config.round, target.place.revision),)
            if self._held != before:
                self._on_round(config.round)

    def report(self):
        rest = {"held": self._held, "positions": self._positions, "key_digest": self._trust.key_digest}
        status = Status(self._instance, True, self._epoch, (self._address,), protocol=PROTOCOL, **rest)
        self._broker.publish(self._topics.status(self._id), encode(status), retain=True)


async def _answer_dials(listener, lights, tasks):
    """Each light has a loopback address of its own, so the coordinator finds it reachable and plans real trees."""

    async def answer(sock):
        light = lights[str(sockets.parse_ip(sock.getsockname()[0]))]
        with suppress(OSError):
            (await Opener(light.credentials).accept(sock)).close()

    while True:
        tasks.create_task(answer(await sockets.accept(listener)))


async def _main(folders):
    logging.disable(logging.WARNING)
    listener, lights, counts = sockets.listen(0, ""), {}, Counter()

    def on_round(number):
        counts[number] += 1
        if counts[number] == len(folders):
            print(time.time(), flush=True)
            for light in lights.values():
                asyncio.get_running_loop().call_later(2, light.report)

    for index, folder in enumerate(folders):
        host = str(ipaddress.ip_address("127.1.0.1") + index)
        lights[host] = Light(Path(folder), (host, listener.getsockname()[1]), on_round)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_answer_dials(listener, lights, tasks))
        for light in lights.values():
            tasks.create_task(light.run())


if __name__ == "__main__":
    daemon.run(lambda: _main(sys.argv[1:]))
