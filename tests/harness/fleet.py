import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import yaml

from coordinator import Coordinator, TreecastError, client, control, history
from coordinator.admin import setup
from coordinator.admin.enrolment import Admin, describe
from coordinator.settings import CoordinatorSettings
from edge_agent import Models
from tests.folders import read_model
from tests.harness.brokers import broker_kind
from tests.harness.waiting import free_port, until
from treecast_core.system.settings import BrokerSettings

BIN = Path(sys.executable).parent
ROGUE = Path(__file__).with_name("rogue.py")


def run(program, *words, status=0, **options):
    done = subprocess.run([BIN / program, *map(str, words)], capture_output=True, text=True, timeout=200, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Fleet(ExitStack):
    """`mbit` limits every uplink, so that a round lasts long enough to be disturbed.

    With `supervised`, `serve` runs Mosquitto itself; with `broker`, the settings name one that the test runs.
    """

    def __init__(self, home, devices, mbit=None, supervised=False, broker=None, **settings):
        super().__init__()
        self.home, self.folder, self.mbit, self.supervised = home, home / "c", mbit, supervised
        self.ids, self.processes = [f"d{number}" for number in range(1, devices + 1)], {}
        self._started_at = {}
        ports = {name: free_port() for name in ("relay_port", "join_port", "metrics_port")}
        self.settings = CoordinatorSettings(
            fleet="test",
            host="127.0.0.1",
            upload_limit_mbit=mbit,
            broker=broker or BrokerSettings(port=free_port()),
            **ports | settings,
        )
        setup.init(self.folder, self.settings)
        self.coordinator = Coordinator(self.folder)
        self.broker = None if supervised or broker else broker_kind()(self.folder, self.settings.broker.port)
        self.callback(self._check_logs)
        self.callback(lambda: self.broker and self.broker.stop())
        self.enroll(*self.ids)

    def _check_logs(self):
        logs = {path.stem: path.read_text() for path in sorted(self.home.glob("*.log"))}
        print(*(f"--- {name}\n{text[-5000:]}" for name, text in logs.items()), sep="\n")
        assert not [name for name, text in logs.items() if "Traceback" in text]

    def enroll(self, *devices):
        with closing(Admin(self.folder)) as admin:
            admin.enroll(devices, self.home, describe(None, False, []))
        for device in devices:
            self.configure(device, upload_limit_mbit=self.mbit)

    def configure(self, device, **values):
        path = self.home / device / "agent.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | values))

    def start(self, rogues=None):
        if self.broker:
            self.broker.start()
        self.start_coordinator()
        for device in self.ids:
            self.start_agent(device, (rogues or {}).get(device))
        return self.wait_online()

    def spawn(self, name, *words, **options):
        with (self.home / f"{name}.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "text": True, "start_new_session": True} | options
            process = self.processes[name] = subprocess.Popen(list(map(str, words)), **options)
        self.callback(_end, process)
        return process

    def start_coordinator(self):
        self.spawn(
            "coordinator", BIN / "treecast", "serve", "--dir", self.folder, *["--no-broker"] * (not self.supervised)
        )
        until(lambda: client.notify(self.folder, control.Flush()))

    def start_agent(self, device, rogue=None, **options):
        program = [sys.executable, ROGUE, rogue] if rogue else [BIN / "treecast-agent"]
        self._started_at[device] = time.time()
        return self.spawn(device, *program, "run", "--dir", self.home / device, **options)

    def kill(self, name):
        _end(self.processes[name])

    def wait_online(self, *devices):
        """Until they are connected, and the coordinator has tried to dial them."""

        def are_online():
            with suppress(TreecastError):
                online = [view for view in self.view().devices if view.online and view.reachable is not None]
                # The will of an agent that was just killed may still be on its way.
                known = {view.id for view in online if view.last_seen >= self._started_at.get(view.id, 0)}
                return known >= set(devices or self.ids)

        until(are_online)
        return self

    def view(self):
        return client.call(self.folder, control.Describe(), control.FleetView)

    def device(self, name):
        return next(view for view in self.view().devices if view.id == name)

    def cli(self, command, *words, **options):
        return run("treecast", command, "--dir", self.folder, *words, **options)

    def json(self, command, *words, **options):
        return json.loads(self.cli(command, *words, "--json", **options).stdout)

    def agent_cli(self, command, device, *words, **options):
        return run("treecast-agent", command, "--dir", self.home / device, *words, **options)

    def file(self, size, name="model.bin", seed=None):
        (path := self.home / name).write_bytes(random.Random(seed).randbytes(size))
        return path

    def send(self, model, to=None, **options):
        """Publishes, and checks that every recipient ends with exactly those bytes."""
        result = self.coordinator.publish(model, to, **options).wait(timeout=120)
        assert result.quorum_met, result.missing
        self.assert_holding(model, *result.delivered, channel=options.get("channel", "default"))
        return result

    def latest(self, device, channel="default"):
        return Models(self.home / device, channel).latest()

    def holds(self, device, model, channel="default"):
        with suppress(FileNotFoundError):
            latest = self.latest(device, channel)
            return latest and read_model(latest.path) == (read_model(model) if isinstance(model, Path) else model)

    def assert_holding(self, model, *devices, channel="default"):
        assert [device for device in devices or self.ids if not self.holds(device, model, channel)] == []

    def wait_holding(self, model, *devices, channel="default"):
        until(lambda: all(self.holds(device, model, channel) for device in devices or self.ids))

    def partial(self, device):
        return until(lambda: next((self.home / device).glob("incoming/*.part"), None))

    def wait_written(self, device, size):
        """Until about that many bytes of a random file are on the device's disk."""
        partial = self.partial(device)
        until(lambda: len(data := partial.read_bytes()) - data.count(0) >= size)

    def errors(self, kind=None):
        return [error for error in history.errors(self.folder, None) if kind in (None, error.kind)]

    def metric(self, name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.settings.metrics_port}/metrics") as page:
            return next(float(line.split()[1]) for line in page if line.startswith(f"{name} ".encode()))

    def parents(self, number=None):
        return history.past_round(self.folder, number).trees


def _end(process):
    with suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
