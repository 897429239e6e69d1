"""The way up: `average` and `collect` on real updates. Every mean is checked against NumPy's."""

import itertools
import json
import os
import random
import statistics
import threading
import time
from contextlib import nullcontext

import numpy as np
import psutil
from safetensors.numpy import load_file

from bench import rivals, training
from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import GOODPUT, Link, Net, bound_up, scattered, sites, uniform
from bench.results import Figure, case
from bench.weather import Weather
from coordinator.planning.model import Job, Network, Node
from coordinator.replies import grouping
from edge_agent import Models
from treecast_core.arrays import pads
from treecast_core.relay.content.chunks import choose_chunk_size
from treecast_core.relay.summing.addends import add

RUNS = 3


class Round:
    """The CNN on every device, each of which has one of the real updates to reply with."""

    def __init__(self, fleet):
        self.fleet, (self.model, updates) = fleet, training.updates()
        self.updates = dict(zip(fleet.ids.values(), itertools.cycle(random.sample(updates, len(updates)))))
        self.size = self.model.stat().st_size
        self.delivery = fleet.coordinator.publish(self.model)
        assert self.delivery.wait().quorum_met

    def reply(self, *names):
        for name in names or self.updates:
            Models(self.fleet.home / name).reply(self.delivery.round, *self.updates[name])

    def ready(self):
        """Replies, and lets the devices' encoders load."""
        self.reply()
        time.sleep(1 + len(self.updates) / 8)
        return self

    def average(self, **options):
        began = time.perf_counter()
        mean = self.delivery.average(**options)
        seconds = time.perf_counter() - began
        assert mean.quorum_met, mean.missing
        self.check(mean.arrays, mean.weights, options.get("bits"))
        return seconds

    def average_by_command(self):
        began, out = time.perf_counter(), self.fleet.home / "mean.safetensors"
        result = json.loads(self.fleet.cli("average", "--round", self.delivery.round, "--out", out, "--json"))
        seconds = time.perf_counter() - began
        self.check(load_file(out), result["weights"])
        return seconds

    def check(self, arrays, weights, bits=None):
        model, replies = load_file(self.model), {name: load_file(self.updates[name][0]) for name in weights}
        for key, base in model.items():
            exact = sum(replies[name][key].astype("f8") * weight for name, weight in weights.items()) / sum(
                weights.values()
            )
            allowed = 2.0**-22 * max(abs(each[key]).max() for each in (model, *replies.values()))
            if bits:
                allowed += max(np.ptp(each[key] - base) for each in replies.values()) / 4
            assert abs(arrays[key] - exact).max() <= allowed, key

    @property
    def files(self):
        return {host: self.updates[name][0] for host, name in self.fleet.ids.items()}


def _figure(what, values, most, beside="", unit=OF_BOUND):
    beside = "; ".join(filter(None, [f"worst of {len(values)}: {max(values):.3g}", beside]))
    return Figure(what, statistics.median(values), unit, most, beside=beside)


def _lose_three(net, current):
    def unplug():
        for host in random.sample(net.hosts[1:], 3):
            net.unplug(host)

    (timer := threading.Timer(3, unplug)).start()
    seconds = current.average(quorum=len(current.updates) - 3)
    timer.join()
    return seconds


def _spread_out(current):
    """Seconds from the last reply."""
    names, last = random.sample(list(current.updates), len(current.updates)), []

    def reply_in_turn():
        began = time.perf_counter()
        for name, at in zip(names, sorted(random.uniform(0, 12) for _ in names), strict=True):
            time.sleep(max(0, began + at - time.perf_counter()))
            current.reply(name)
        last.append(time.perf_counter())

    (thread := threading.Thread(target=reply_in_turn)).start()
    began = time.perf_counter()
    seconds = current.average()
    thread.join()
    return began + seconds - last[0]


@case
def averaging():
    links, rows = uniform(32), {name: [] for name in ("default", "command", "8 bits", "spread", "lost")}
    for run in range(RUNS):
        with Net(links) as net, running(net) as fleet:
            current = Round(fleet).ready()
            rows["default"].append(current.average())
            rows["8 bits"].append(current.average(bits=8))
            rows["command"].append(current.average_by_command())
            if not run:
                began = time.perf_counter()
                files = current.delivery.collect(fleet.home / "replies").files
                collecting = time.perf_counter() - began
                assert all(path.read_bytes() == current.updates[name][0].read_bytes() for name, path in files.items())
                star = rivals.star_up(net, current.files)
                (gloo,) = rivals.gloo(net, current.size // 4, [("reduce", "float32")])
            rows["spread"].append(_spread_out(Round(fleet)))
            rows["lost"].append(_lose_three(net, Round(fleet).ready()))
        print("   ", {name: round(times[-1], 2) for name, times in rows.items()}, flush=True)
    least = bound_up(links, current.size)
    rows = {name: [seconds / least for seconds in times] for name, times in rows.items()}
    others = f"a star {star / least:.2f}, Gloo's `reduce` {gloo / least:.2f}"
    yield _figure("`average` of the CNN, 32 devices", rows["default"], 0.95, others)
    yield _figure("the same as a command", rows["command"], 0.95)
    yield _figure("with `bits=8`", rows["8 bits"], 0.35)
    yield _figure("three devices unplugged after 3 s", rows["lost"], 2)
    yield _figure("replies spread over 12 s, from the last one", rows["spread"], 1.25)
    yield Figure(
        "`collect`", star / collecting, "x star", at_least=1.5, beside=f"{collecting:.1f} s, star {star:.1f} s"
    )


def _averages(links, runs=RUNS):
    times = []
    for _ in range(runs):
        with Net(links) as net, running(net) as fleet:
            current = Round(fleet).ready()
            times.append(current.average() / bound_up(links, current.size))
    return times


@case
def averaging_even_links():
    yield _figure("10 Mbit/s both ways", _averages(uniform(32, down=10)), 1.1)


@case
def averaging_many():
    yield Figure("128 devices at 2 Mbit/s", _averages(uniform(128, 2), runs=1)[0], OF_BOUND, 1.15)


@case
def averaging_sites():
    with (
        Net(links := sites(4, 5), routers=False) as net,
        running(net, lambda host: ("--site", f"s{links[host].site}")) as fleet,
    ):
        current = Round(fleet).ready()
        before = [net.out_of_site(site) for site in range(1, 5)]
        seconds = current.average()
        most = max(net.out_of_site(site) - sent for site, sent in enumerate(before, 1))
    beside = f"with packet headers; {seconds / bound_up(links, current.size):.2f} x bound"
    yield Figure("out of each of 4 sites of 5 devices, the most", most / current.size, "copies", 1.1, beside=beside)


def _against_star(links, seed=None):
    with Net(links) as net, running(net) as fleet:
        conditions = nullcontext if seed is None else lambda: Weather(links, seed).over(net)
        current = Round(fleet).ready()
        with conditions():
            seconds = current.average()
        star = rivals.star_up(net, current.files, conditions)
    print(f"    {seconds:.1f} s, star {star:.1f} s", flush=True)
    return seconds / star


@case
def averaging_against_star():
    ratios = [_against_star(scattered(24, seed), seed) for seed in random.sample(range(1 << 30), RUNS)]
    yield Figure("24 scattered uplinks that change", statistics.median(ratios), "x star", 1.1, worst=(max(ratios), 1.1))
    yield Figure("a coordinator with 400 Mbit/s", _against_star([Link(400, 400), *[Link(10)] * 32]), "x star", 1.1)


def _peak_mib(process):
    """Of a process and its children together, each at its own peak."""
    family = [process, *process.children()]
    lines = (line for each in family for line in open(f"/proc/{each.pid}/status") if "python" in each.exe())  # noqa: SIM115
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


@case
def averaging_large():
    model = {"weights": np.random.default_rng().standard_normal(250_000_000, np.float32)}
    with Net([Link(5000, 5000)] * 4) as net, running(net) as fleet:
        delivery = fleet.coordinator.publish(model)
        assert delivery.wait().quorum_met
        for number, name in enumerate(fleet.ids.values()):
            Models(fleet.home / name).reply(delivery.round, {"weights": model["weights"] + np.float32(number / 64)})
        mean = delivery.average()
        assert abs(mean.arrays["weights"] - model["weights"] - 1 / 64).max() < 1e-5
        serve, *devices = (_peak_mib(psutil.Process(process.pid)) for process in fleet.processes.values())
    beside = f"`average` took {mean.seconds:.0f} s"
    yield Figure("1 GB from 3 devices: peak RSS of an agent and its encoder", max(devices), "MiB", 128, beside=beside)
    yield Figure("of `serve`", serve, "MiB", 300)


@case
def many_pads():
    size, rate = int(training.updates()[0].stat().st_size * 28 / 32), 10e6 / 8 * GOODPUT
    chunk_size = choose_chunk_size(size)
    secrets = [os.urandom(32) for _ in range(grouping.MAX_GROUP)]
    streams = [pads.addends([bytes(size)], chunk_size, secret) for secret in secrets]
    sums = [[add(addends)] for addends in zip(*streams, strict=True)]
    for count in (1000, 10_000):
        began = time.process_time()
        for _ in range(count // len(secrets)):
            unpadder = pads.Unpadder(secrets, size, chunk_size)
            assert not any(any(unpadder.open(sums[start : start + 16])[::997]) for start in range(0, len(sums), 16))
        cpu = time.process_time() - began
        nodes = {f"d{number}": Node(f"d{number}", rate) for number in range(count)}
        groups = grouping.form_groups(
            Network(rate, list(nodes.values())), Job(size, chunk_size), dict.fromkeys(nodes, len(secrets))
        )
        depth = max(_depth(tree) for group in groups for tree in group.trees)
        trees = size / rate + depth * (len(groups[0].trees) * chunk_size / rate + 0.025)
        inflow = len(groups) * size / (1e9 / 8 * GOODPUT)
        beside = (
            f"modelled: {len(groups)} groups, {depth} deep, take {max(trees, inflow):.1f} s with 1 Gbit/s at the root"
        )
        yield Figure(f"taking {count:,} pads off the CNN", cpu, "s of CPU", beside=beside)


def _depth(tree):
    def of(name):
        return 1 + of(tree[name]) if name in tree else 0

    return max(map(of, tree))
