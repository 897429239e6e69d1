"""Unequal links, NAT, sites and limits."""

import time
from dataclasses import replace

from bench import rivals
from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import Link, Net, behind_nat, bound, mixed, sites, uniform
from bench.results import Figure, case
from edge_agent.service import greeter
from treecast_core.relay.links import IDLE_LINK_SECONDS


def _rounds(fleet, size, count):
    return [fleet.publish(fleet.random_file(size)) for _ in range(count)]


@case
def unequal_links():
    links, size = mixed(32), 8e6
    least = bound(links, size)
    with Net(links) as net, running(net) as fleet:
        first, _, third = _rounds(fleet, size, 3)
        swarm, star = rivals.best_swarm(net, file := fleet.random_file(size)), rivals.star(net, file)
    beside = f"libtorrent {swarm / least:.2f}, star {star / least:.1f}"
    yield Figure("uplinks of 2, 4, 8 and 20 Mbit/s, 8 MB, third round", third / least, OF_BOUND, 1.3, beside=beside)
    yield Figure("the same, very first round", first / least, OF_BOUND, 2)


@case
def other_fleets():
    far = [replace(link, delay_ms=10) for link in mixed(12, root=20)]
    with Net(far) as net, running(net) as fleet:
        times = [seconds / bound(far, 6e6) for seconds in _rounds(fleet, 6e6, 3)]
    what = "12 uplinks of 2 to 20 Mbit/s, a 40 ms round trip, 6 MB, third round"
    yield Figure(what, times[2], OF_BOUND, beside=f"first round {times[0]:.2f}")
    with Net([Link(10), Link(10, 2), *uniform(14)]) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(2e6))
        seconds = fleet.publish(fleet.random_file(8e6), "--quorum", 15)
    yield Figure("the other 15, when one device has a 2 Mbit/s downlink", seconds / bound(uniform(15), 8e6), OF_BOUND)


@case
def some_behind_nat():
    links, size = behind_nat(uniform(32), 3), 10e6
    with Net(links) as net, running(net) as fleet:
        times = [seconds / bound(links, size) for seconds in _rounds(fleet, size, 2)]
        swarm = rivals.best_swarm(net, fleet.random_file(size)) / bound(links, size)
    beside = f"first round {times[0]:.2f}, libtorrent {swarm:.2f}"
    yield Figure("32 equal devices, a third behind NAT, 10 MB", times[1], OF_BOUND, 1.35, beside=beside)


@case
def four_sites():
    links, size = sites(4, 8), 4e6

    def copies(net, send):
        before = [net.into_site(site) for site in (1, 2, 3, 4)]
        seconds = send()
        return max(net.into_site(site) - count for site, count in enumerate(before, 1)) / size, seconds

    with Net(links) as net, running(net, enrol=lambda host: ("--site", f"site{links[host].site}")) as fleet:
        ours, seconds = copies(net, lambda: fleet.publish(fleet.random_file(size)))
        swarm, _ = copies(net, lambda: rivals.swarm(net, fleet.random_file(size), "tcp"))
        star, _ = copies(net, lambda: rivals.star(net, fleet.random_file(size)))
    beside = f"in {seconds / bound(links, size):.2f} x bound; libtorrent (tcp) {swarm:.1f} copies, star {star:.1f}"
    yield Figure("into each of 4 sites of 8, named by `--site`, first round", ours, "copies", 1.2, beside=beside)
    with Net(links, routers=True) as net, running(net) as fleet:
        inferred, _ = copies(net, lambda: fleet.publish(fleet.random_file(size)))
    yield Figure("the same, unnamed, all on 192.168.1.x behind NAT routers", inferred, "copies", 1.2)


@case
def stars():
    with Net(behind_nat(uniform(16, 20), 1)) as net, running(net) as fleet:
        first, second = _rounds(fleet, 2e6, 2)
        star = rivals.star(net, fleet.random_file(2e6))
    beside = f"first round {first / star:.2f}"
    yield Figure("16 devices, all behind NAT, 2 MB", second / star, "x star", 1.1, beside=beside)


def _restart_coordinator(fleet):
    fleet.processes[0].terminate()
    fleet.processes[0].wait()
    fleet.start(0)
    fleet.wait_online()


@case
def limits():
    links = uniform(2, 50)
    with Net(links) as net, running(net, lambda host: ["--metered"] * (host == 2)) as fleet:
        settings = fleet.home / "c/coordinator.yaml"
        settings.write_text(settings.read_text().replace("upload_limit_mbit: null", "upload_limit_mbit: 8"))
        _restart_coordinator(fleet)
        file, before = fleet.random_file(10e6), net.sent(0)
        seconds = fleet.publish_from_python(file)
        yield Figure(
            "sent under a limit of 8 Mbit/s, with headers", (net.sent(0) - before) * 8e-6 / seconds, "Mbit/s", 8.4
        )
        # What happens once must not be scaled up to a day: links closing, the greeting, IPv6 looking for a router.
        _restart_coordinator(fleet)
        for host in ("hub", *net.hosts):
            net.run(host, "sysctl", "-qw", "net.ipv6.conf.all.disable_ipv6=1")
        time.sleep(6 + greeter.SPREAD_SECONDS + IDLE_LINK_SECONDS)
        before, cpu, span = net.sent(2) + net.received(2), fleet.cpu_seconds(2), 120
        time.sleep(span)
        daily = (net.sent(2) + net.received(2) - before) * 86400 / span / 1e6
        yield Figure(f"an idle metered device, over {span} s", daily, "MB a day", 1)
        yield Figure("its CPU in that time", 100 * (fleet.cpu_seconds(2) - cpu) / span, "%", 0.1)
