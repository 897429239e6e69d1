"""Large files, and devices with little to spare."""

from contextlib import contextmanager
from pathlib import Path

from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import Link, Net, bound, stop, uniform
from bench.results import Figure, case


@case
def slow_child():
    fast = Link(2000, 2000)
    with Net([fast, fast, fast, Link(10, 20), fast]) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(1e9), "--topology", "binary", "--quorum", 3)
        peak = max(fleet.memory_mib(host, "VmHWM") for host in fleet.ids)
    yield Figure("peak agent RSS, 1 GB with one slow child", peak, "MiB", 64)


@case
def large_files():
    links = [Link(500, 500)] * 2
    with Net(links) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(1e6))
        tenth, whole = (fleet.publish(fleet.random_file(size)) / bound(links, size) for size in (70e6, 700e6))
    yield Figure(
        "700 MB to one device at 500 Mbit/s, hashing included", whole, OF_BOUND, 1.3, beside=f"70 MB: {tenth:.2f}"
    )
    with Net([Link(5000, 5000)] * 2) as net, running(net) as fleet:
        (short, small), (long, large) = (
            (fleet.publish(fleet.random_file(size)), fleet.memory_mib(1, "VmHWM")) for size in (500e6, 5e9)
        )
    yield Figure(
        "peak agent RSS, 5 GB", large, "MiB", 64, beside=f"in {long:.0f} s; 500 MB: {small:.0f} MiB in {short:.1f} s"
    )


@contextmanager
def _tenth_of_a_core(process):
    """By cgroup v2, or v1 where the cpu controller is mounted there."""
    v1 = Path("/sys/fs/cgroup/cpu")
    group = (v1 if (v1 / "cpu.cfs_quota_us").exists() else v1.parent) / f"treecast-bench-{process.pid}"
    group.mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if group.parent == v1 else "cpu.max")).write_text("10000")
        (group / "cgroup.procs").write_text(str(process.pid))
        yield
    finally:
        stop(process)
        group.rmdir()


@case
def weak_device():
    links, size = uniform(2), 10e6
    with Net(links) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(1e6))
        (relay,) = fleet.nearest_relays(1)
        with _tenth_of_a_core(fleet.processes[relay]):
            before, cpu = net.sent(relay), fleet.cpu_seconds(relay)
            seconds = fleet.publish_from_python(fleet.random_file(size))
            rate, load = (net.sent(relay) - before) * 8e-6 / seconds, (fleet.cpu_seconds(relay) - cpu) / seconds
    beside = f"of 10 Mbit/s; it used {load:.1%} of a core"
    yield Figure("relayed by an agent held to a tenth of a core", rate, "Mbit/s", at_least=9, beside=beside)
