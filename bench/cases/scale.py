"""Large fleets, each also at a tenth of the size."""

import json
import time
from contextlib import suppress

import psutil

from bench import model
from bench.cases.broadcast import OF_BOUND
from bench.fleet import light_fleet, running
from bench.net import Net, bound, stop, uniform
from bench.results import Figure, case
from coordinator import TreecastError
from coordinator.planning import planner
from coordinator.planning.model import Job, Network, Node


def _real(links, size):
    with Net(links) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(1e6))
        before = net.sent(0)
        return fleet.publish(fleet.random_file(size)), (net.sent(0) - before) / size


@case
def many_agents():
    fleets = {13: (uniform(13, 2), 4e6), 128: (uniform(128, 2), 4e6), 32: (uniform(32), 10e6)}
    real = {count: _real(*fleet) for count, fleet in fleets.items()}
    ratios = {count: real[count][0] / bound(*fleets[count]) for count in fleets}
    yield Figure("128 agents at 2 Mbit/s, 4 MB", ratios[128], OF_BOUND, 1.4, beside=f"13 agents: {ratios[13]:.2f}")
    yield Figure("sent by the coordinator's host", real[128][1], "copies", 1.3, beside=f"13 agents: {real[13][1]:.2f}")
    errors = ", ".join(f"{model.seconds(*fleets[count]) / real[count][0] - 1:+.0%} at {count}" for count in (32, 128))
    tenth, whole = (model.seconds(uniform(count), 50e6, 100) / bound(uniform(count), 50e6) for count in (1000, 10_000))
    beside = f"1,000 devices: {tenth:.2f}; the model is off by {errors} real agents"
    yield Figure(
        "modelled: 10,000 devices at 10 Mbit/s, 50 MB, a 100 Mbit/s broker", whole, OF_BOUND, 1.3, beside=beside
    )


@case
def planning():
    def timed(count, ups):
        nodes = [Node(f"d{n}", model.rate(ups[n % len(ups)]), reachable=n % 5 > 0) for n in range(count)]
        network, job, began = Network(model.rate(40), nodes), Job(50e6, 32 << 10), time.perf_counter()
        plan = planner.plan(network, job)
        return time.perf_counter() - began, network, job, plan

    ups = (2, 20, 4, 8)
    seconds, network, job, plan = timed(100_000, ups)
    yield Figure(
        "planning for 100,000 unequal devices", seconds, "s", 2, beside=f"10,000: {timed(10_000, ups)[0]:.2f} s"
    )
    lost = next(iter(plan.trees[0]))
    mended = planner.replan(Network(network.root_up, [node for node in network.nodes if node.id != lost]), job, plan)
    edges = {edge for old, new in zip(plan.trees, mended.trees, strict=True) for edge in old.items() ^ new.items()}
    yield Figure("devices affected when their top relay is lost", len({end for edge in edges for end in edge}), "")


def _light_fleet(count):
    with light_fleet(count) as (fleet, lights):

        def until_all_known():
            began = time.monotonic()
            with suppress(TreecastError):  # It is still starting.
                while len(fleet.coordinator.online()) == count:  # It has yet to notice the loss.
                    time.sleep(0.1)
            fleet.wait_online(poll_seconds=1)
            return time.monotonic() - began

        file, began = fleet.random_file(50e6), time.time()
        fleet.cli("publish", file, "--no-wait")
        found = {"configs": float(lights.stdout.readline()) - began}
        time.sleep(8)
        began = time.monotonic()
        devices = json.loads(fleet.cli("status", "--json"))["devices"]
        found["status"] = time.monotonic() - began
        assert all(device["round"] == 1 for device in devices)
        assert sum(device["reachable"] is True for device in devices) > 0.9 * count
        psutil.Process(fleet.processes[0].pid).children()[0].kill()
        found["broker"] = until_all_known()
        found["memory"] = fleet.memory_mib(0, "VmHWM")
        stop(fleet.processes[0])
        fleet.start(0)
        found["coordinator"] = until_all_known()
        return found


@case
def light_clients():
    tenth, whole = _light_fleet(1000), _light_fleet(10_000)
    for key, what, unit, target in (
        ("configs", "10,000 light clients have verified their config after `publish`", "s", 5),
        ("status", "`status --json` for them", "s", 1),
        ("memory", "the coordinator's peak RSS", "MiB", 300),
        ("broker", "all are known again after the broker is killed", "s", 60),
        ("coordinator", "the same after the coordinator is killed", "s", 60),
    ):
        yield Figure(what, whole[key], unit, target, beside=f"1,000: {tenth[key]:.3g} {unit}")
