"""Random bytes on equal links."""

import statistics
import time

from bench import rivals, training
from bench.fleet import running
from bench.net import Link, Net, bound, uniform
from bench.results import Figure, case
from edge_agent import Models

OF_BOUND = "x bound"


@case
def equal_links():
    links, size = uniform(32), 10e6
    least = bound(links, size)
    with Net(links) as net, running(net) as fleet:
        first = fleet.publish(fleet.random_file(size))
        before = net.sent(0)
        striped = fleet.publish(fleet.random_file(size))
        copies = (net.sent(0) - before) / size
        binary = fleet.publish(file := fleet.random_file(size), "--topology", "binary")
        time.sleep(6)
        idle = max(fleet.memory_mib(host) for host in fleet.ids)
        swarm, star = rivals.best_swarm(net, file), rivals.star(net, fleet.random_file(size / 10)) * 10
    others = f"libtorrent {swarm / least:.2f}, star (on 1 MB) {star / least:.1f}"
    beside = f"{striped:.1f} s; first round {first / least:.2f}, {others}"
    yield Figure("10 MB of random bytes, 32 devices", striped / least, OF_BOUND, 1.15, beside=beside)
    yield Figure("the same, `binary`", binary / least, OF_BOUND, 2.25)
    yield Figure("all that the coordinator's host sends, `striped`", copies, "copies", 1.2)
    yield Figure("agent RSS when idle after these rounds, the largest", idle, "MiB", 40)


@case
def small_file():
    links = uniform(32)
    with Net(links) as net, running(net) as fleet:
        fleet.publish(file := fleet.random_file(1e6))
        times = sorted(fleet.publish_from_python(fleet.random_file(1e6)) for _ in range(9))
        swarm = rivals.best_swarm(net, file)
    seconds = statistics.median(times)
    beside = f"{seconds:.2f} s, median of 9 from {times[0]:.2f} to {times[-1]:.2f}; libtorrent {swarm:.2f} s"
    what = "1 MB of random bytes, 32 devices, from Python"
    yield Figure(what, swarm / seconds, "x libtorrent", at_least=2.2, beside=beside)


@case
def pretrained():
    from safetensors.numpy import load_file

    links, (model,) = uniform(8, 40), training.models("resnet18")
    with Net(links) as net, running(net) as fleet:
        seconds = fleet.publish(model)
        tensors = load_file(Models(fleet.home / "d008").latest().path)
    beside = f"{seconds:.1f} s; what arrived loads as {len(tensors)} tensors"
    what = "ResNet-18 (47 MB), 8 devices at 40 Mbit/s, first round"
    yield Figure(what, seconds / bound(links, model.stat().st_size), OF_BOUND, beside=beside)


@case
def other_sizes():
    """Fleets and files that nothing was tuned to, each beside the star."""
    far = [Link(10, delay_ms=25)] * 9
    for what, links, sizes in [
        *((f"{count} at 10 Mbit/s", uniform(count), (10e3, 4e6)) for count in (1, 2, 3, 50)),
        ("8 with a 100 ms round trip", far, (10e3, 4e6)),
    ]:
        with Net(links) as net, running(net) as fleet:
            fleet.publish(fleet.random_file(1e6))
            for size in sizes:
                times = [fleet.publish_from_python(file := fleet.random_file(size)) for _ in range(3)]
                seconds = statistics.median(times)
                if size < 1e6:
                    beside = f"star {rivals.star(net, file) * 1000:.0f} ms"
                    yield Figure(f"10 kB to {what}, from Python", seconds * 1000, "ms", beside=beside)
                else:
                    yield Figure(f"4 MB to {what}, from Python", seconds / bound(links, size), OF_BOUND)
