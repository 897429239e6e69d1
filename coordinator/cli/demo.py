"""A whole fleet on loopback: real processes, a real Mosquitto and real TLS, in a folder that is removed afterwards."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click

from coordinator import control, history
from coordinator.admin import apparmor, mosquitto, setup
from coordinator.admin.enrolment import Admin, describe
from coordinator.api import Coordinator
from coordinator.cli import text
from coordinator.cli.progress import progress_display
from coordinator.settings import CoordinatorSettings
from treecast_core.errors import TreecastError, UsageError
from treecast_core.relay.content.sources import hash_model
from treecast_core.system.bundle import SETTINGS_FILE
from treecast_core.system.cli import say
from treecast_core.system.libc import die_with_parent
from treecast_core.system.settings import BrokerSettings
from treecast_core.system.sockets import listen

DEVICES = [f"pi-{number}" for number in range(1, 9)]
ROUNDS = 4
MIN_UPLINK_MBIT = 10
ROUND_SECONDS = 4  # A large file gets faster links, so that it takes about this long.
START_SECONDS = 60


def run_demo(file: Path | None) -> None:
    if file and not file.is_file():
        raise UsageError(f"{file} is not a file. Give a model file, or none to see some training.")
    mosquitto.find_program()
    mbit = max(MIN_UPLINK_MBIT, round(file.stat().st_size * 8 / 1e6 / ROUND_SECONDS) if file else 0)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=apparmor.DEMO_PREFIX)))
        say(f"Starting a broker, a coordinator and {len(DEVICES)} agents, each held to {mbit} Mbit/s up...")
        coordinator = _start_fleet(stack, home, mbit, with_trainers=not file)
        if file:
            _broadcast(coordinator, home, file, mbit)
        else:
            _train(coordinator, mbit)
    say("\nStopped and cleaned up. For your own fleet, begin with:\n  treecast init --host HOST")


def _start_fleet(stack: ExitStack, home: Path, mbit: int, *, with_trainers: bool) -> Coordinator:
    with listen(0, "") as one, listen(0, "") as other:
        broker_port, relay_port = one.getsockname()[1], other.getsockname()[1]
    coordinator = Coordinator(home / "coordinator")
    chosen = CoordinatorSettings(
        fleet="demo",
        host="127.0.0.1",
        relay_port=relay_port,
        join_port=0,
        metrics_port=0,
        upload_limit_mbit=mbit,
        broker=BrokerSettings(port=broker_port),
    )
    setup.init(coordinator.folder, chosen)
    with closing(Admin(coordinator.folder)) as admin:
        admin.enroll(DEVICES, home, describe(None, False, []))
    processes: dict[Path, subprocess.Popen[bytes]] = {}

    def start(log_file: Path, *arguments: str | Path) -> None:
        words = [sys.executable, "-Pm", *map(str, arguments)]
        with log_file.open("w") as log:
            # Not SIGKILL: `serve` must stop Mosquitto itself, since an AppArmor profile clears that one's signal.
            process = subprocess.Popen(
                words,
                stdout=log,
                stderr=log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "no_proxy": "*"},
                preexec_fn=die_with_parent(signal.SIGTERM),
            )
        processes[log_file] = stack.enter_context(process)
        stack.callback(process.terminate)

    start(home / "coordinator.log", "coordinator", "serve", "--dir", coordinator.folder)
    for device in DEVICES:
        with (home / device / SETTINGS_FILE).open("a") as settings:
            settings.write(f"upload_limit_mbit: {mbit}\n")
        start(home / f"{device}.log", "edge_agent", "run", "--dir", home / device)
    if with_trainers:
        start(home / "trainers.log", "edge_agent.demo_trainers", *(home / device for device in DEVICES))
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and all(process.poll() is None for process in processes.values()):
        with suppress(control.NotServing):
            if len(coordinator.online()) == len(DEVICES):
                return coordinator
        time.sleep(0.05)
    logs = [log for log, process in processes.items() if process.poll() is not None] or list(processes)
    raise TreecastError(f"The demo's fleet did not start. Its log:\n{''.join(log.read_text() for log in logs)}")


def _broadcast(coordinator: Coordinator, home: Path, model: Path, mbit: int) -> None:
    delivery = coordinator.publish(model)
    with progress_display(f"Round {delivery.round}") as on_progress:
        result = delivery.wait(on_progress=on_progress)
    past = history.past_round(coordinator.folder, result.round)
    stored = Path("models", f"{result.round}-{result.sha256}", past.record.config.name)
    copies = [path for device in DEVICES if (path := home / device / stored).exists()]
    if sum(hash_model(path, None).hex() == result.sha256 for path in copies) != len(DEVICES):
        raise TreecastError(f"Not every device has the file:\n{text.missing(result.missing)}")
    click.echo(f"\n{text.trees(past.trees)}\n")
    size = past.record.config.size
    in_turn = len(DEVICES) * size * 8 / (mbit * 1e6)
    click.echo(
        f"{text.result(result)}\nAll copies check out. Sending {text.size(size)} to each in turn needs {in_turn:.1f} s."
    )


def _train(coordinator: Coordinator, mbit: int) -> None:
    from treecast_core.arrays import toy

    model, test = toy.first_model(), toy.examples(len(DEVICES), 2000)
    size = sum(each.nbytes for each in model.values())
    star = 2 * len(DEVICES) * size * 8 / (mbit * 1e6)
    click.echo(f"\nA network of {text.size(size)} starts at an accuracy of {toy.accuracy(model, test):.0%}.")
    for _ in range(ROUNDS):
        began, delivery = time.monotonic(), coordinator.publish(model)
        with progress_display(f"Round {delivery.round}") as on_progress:
            mean = delivery.average(timeout=START_SECONDS, on_progress=on_progress)
        if not mean.quorum_met:
            raise TreecastError(f"Not every device has replied:\n{text.missing(mean.missing)}")
        model, seconds = mean.arrays, time.monotonic() - began
        click.echo(
            f"Round {mean.round}: accuracy {toy.accuracy(model, test):.0%}, down and up in {seconds:.1f} s. "
            f"The server took in {mean.wire_bytes / size:.1f} copies for {len(mean.weights)} replies."
        )
    click.echo(f"A star, whose server sends and takes each copy at {mbit} Mbit/s, would need {star:.1f} s a round.")
