"""Every command and API call, start-up included, on a small fleet and on large ones."""

import statistics
import sys
import time

from bench.fleet import BIN, light_fleet, running
from bench.net import Link, Net, stop
from bench.results import Figure, case
from edge_agent import Models


def _ms(action, *arguments, repeats=3):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action(*arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def _on_the_server(fleet, settle):
    """Changes are timed once, and `settle` waits until the fleet has taken in a round."""
    cli, home, device, small = fleet.cli, fleet.home, fleet.ids[1], fleet.random_file(10e3)
    large = fleet.random_file(100e6)
    yield "`publish --dry-run`, 100 MB", _ms(cli, "publish", large, "--dry-run")
    yield "`publish --no-wait`, 100 MB", _ms(cli, "publish", large, "--no-wait", repeats=1)
    settle()
    yield "`Coordinator.publish`, 10 kB", _ms(fleet.coordinator.publish, small, repeats=1)
    settle()
    yield "`Coordinator.online`", _ms(fleet.coordinator.online)
    for words in (["status"], ["rounds"], ["show"], ["show", "--json"], ["errors"], ["token"]):
        yield f"`{' '.join(words)}`", _ms(cli, *words)
    yield "`report`", _ms(cli, "report", "--out", home / "report.html")
    for what, *words in (
        ("`enroll`, one more", "enroll", "--out", home, "late"),
        ("`set`", "set", "--label", "a", device),
        ("`backup`", "backup", home / "backup.tar.gz"),
        ("`cancel`", "cancel"),
        ("`rotate-key`", "rotate-key"),
        ("`revoke`", "revoke", "late"),
        ("`remove-channel`", "remove-channel", "default"),
    ):
        yield what, _ms(cli, *words, repeats=1)


def _on_a_device(fleet):
    def agent(command, *words, folder=fleet.home / fleet.ids[1]):
        fleet.net.run(1, BIN / "treecast-agent", command, "--dir", folder, *words)

    def restart():
        stop(fleet.processes[1])
        while len(fleet.ids) == len(fleet.coordinator.online()):
            time.sleep(0.01)
        fleet.start(1)
        fleet.wait_online(poll_seconds=0.01)

    for command in ("latest", "wait", "check"):
        yield f"`treecast-agent {command}`", _ms(agent, command)
    yield "`treecast-agent run`, until it is online", _ms(restart)
    token = fleet.cli("token").strip()
    yield "`treecast-agent join`", _ms(lambda: agent("join", token, folder=fleet.home / "joined"), repeats=1)
    yield "`Models.latest`", _ms(Models(fleet.home / fleet.ids[1]).latest)
    yield (
        "`init`",
        _ms(fleet.net.run, 0, BIN / "treecast", "init", "--dir", fleet.home / "new", "--host", "a", repeats=1),
    )
    yield "`demo`", _ms(fleet.net.run, 0, BIN / "treecast", "demo", repeats=1)
    yield "Python's own start", _ms(fleet.net.run, 0, sys.executable, "-c", "")


@case
def commands():
    with Net([Link(1000, 1000)] * 4) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(10e3))
        others = dict(_on_a_device(fleet))
        small = dict(_on_the_server(fleet, lambda: time.sleep(4)))
    large = {}
    for count in (1000, 10_000):
        with light_fleet(count) as (fleet, lights):
            large[count] = dict(_on_the_server(fleet, lambda: (lights.stdout.readline(), time.sleep(8))))
    for what, ms in small.items():
        beside = "; ".join(f"{count:,} devices: {found[what]:.0f} ms" for count, found in large.items())
        yield Figure(what, ms, "ms", beside=beside)
    for what, ms in others.items():
        yield Figure(what, ms, "ms")
