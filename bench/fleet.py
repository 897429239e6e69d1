"""The real product on a shaped network, driven through its commands."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench.net import Link, Net, stop
from coordinator import Coordinator, TreecastError
from edge_agent import Models
from treecast_core.relay.content.sources import hash_model

BIN = Path(sys.executable).parent


def _hashes(path):
    files = [path] if path.is_file() else (each for each in path.rglob("*") if each.is_file())
    return {file.relative_to(path): hash_model(file, None) for file in files}


class Fleet:
    def __init__(self, net, home):
        self.net, self.home = net, home
        self.coordinator = Coordinator(home / "c")
        self.ids = {host: f"d{host:03}" for host in net.hosts if host}
        self.processes = {}
        self.wire_bytes = 0  # What all devices received in the last `publish`.

    def cli(self, command, *words, **options):
        return self.net.run(0, BIN / "treecast", command, "--dir", self.home / "c", *words, **options).stdout

    def start(self, host):
        program = ("treecast-agent", "run") if host else ("treecast", "serve")
        with (self.home / f"{host}.log").open("a") as log:
            folder = self.home / self.ids.get(host, "c")
            self.processes[host] = self.net.spawn(host, BIN / program[0], program[1], "--dir", folder, stderr=log)

    def wait_online(self, poll_seconds=0.1):
        deadline = time.monotonic() + 240 + len(self.ids) / 20
        while time.monotonic() < deadline:
            try:
                if len(self.coordinator.online()) == len(self.ids):
                    return
            except TreecastError:
                pass
            time.sleep(poll_seconds)
        raise TimeoutError((self.home / "0.log").read_text())

    def random_file(self, size):
        path = self.home / f"{random.getrandbits(32):08x}.bin"
        with path.open("wb") as file:
            for start in range(0, int(size), 1 << 24):
                file.write(os.urandom(min(1 << 24, int(size) - start)))
            os.fsync(file.fileno())
        return path

    def publish(self, path, *options):
        """Seconds for the whole command. Every delivered copy is checked afterwards."""
        began = time.perf_counter()
        result = json.loads(self.cli("publish", path, "--json", *options))
        seconds = time.perf_counter() - began
        self.check(path, result["delivered"])
        self.wire_bytes = result["wire_bytes"]
        return seconds

    def publish_from_python(self, path):
        began = time.perf_counter()
        result = self.coordinator.publish(path).wait()
        seconds = time.perf_counter() - began
        assert result.quorum_met, result.missing
        self.check(path, result.delivered)
        return seconds

    def check(self, path, devices, channel="default"):
        expected = _hashes(path)
        for device in devices:
            assert _hashes(Models(self.home / device, channel).latest().path) == expected, device

    def nearest_relays(self, count):
        """The hosts that the next round's plan puts highest in its trees."""
        trees = json.loads(self.cli("publish", self.random_file(10e6), "--dry-run", "--json"))["trees"]
        relays = [[node["id"] for node in tree[1:] if node["children"]] for tree in trees]
        by_level = dict.fromkeys(name for level in zip(*relays, strict=False) for name in level)
        return [int(name[1:]) for name in by_level][:count]

    def errors(self):
        return json.loads(self.cli("errors", "--json"))

    def memory_mib(self, host, field="VmRSS"):
        lines = Path(f"/proc/{self.processes[host].pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def cpu_seconds(self, host):
        threads = psutil.Process(self.processes[host].pid).threads()
        stats = (Path(f"/proc/{self.processes[host].pid}/task/{thread.id}/schedstat") for thread in threads)
        return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9


@contextmanager
def running(net: Net, enrol=lambda host: (), settings=lambda host: "", init=()):
    """`enrol` gives a host's options for `treecast enroll`, and `settings` more lines for its agent.yaml."""
    with tempfile.TemporaryDirectory(prefix="treecast-bench-") as home:
        fleet = Fleet(net, Path(home))
        fleet.cli("init", "--host", net.ip(0), *init)
        groups = {}
        for host, name in fleet.ids.items():
            groups.setdefault(tuple(enrol(host)), []).append(name)
        for options, names in groups.items():
            fleet.cli("enroll", "--out", home, *options, *names)
        try:
            fleet.start(0)
            for host, name in fleet.ids.items():
                with (fleet.home / name / "agent.yaml").open("a") as file:
                    file.write(settings(host))
                fleet.start(host)
            fleet.wait_online()
            yield fleet
        except subprocess.CalledProcessError as error:
            error.add_note(f"{error.stdout}{error.stderr}{(fleet.home / '0.log').read_text()[-3000:]}")
            raise
        finally:
            for process in fleet.processes.values():
                stop(process)


@contextmanager
def light_fleet(count):
    """A coordinator, and the process that holds its light clients, all on loopback."""
    with Net([Link(10)]) as net, tempfile.TemporaryDirectory(prefix="treecast-bench-") as home:
        fleet = Fleet(net, Path(home))
        fleet.ids = {number: f"d{number:05}" for number in range(1, count + 1)}
        fleet.cli("init", "--host", "127.0.0.1")
        fleet.cli("enroll", "--out", home, *fleet.ids.values())
        fleet.start(0)
        words = sys.executable, "-m", "bench.lights", *fleet.ids.values()
        lights = net.spawn(0, *words, cwd=home, env={"PYTHONPATH": str(Path.cwd())}, stdout=subprocess.PIPE)
        fleet.wait_online(poll_seconds=1)
        time.sleep(5)
        yield fleet, lights
        stop(fleet.processes[0])
