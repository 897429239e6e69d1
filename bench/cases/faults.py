"""Rounds in which something breaks, and slow links on which nothing may seem to."""

import signal
import statistics
import threading
import time

from bench import rivals
from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import Link, Net, bound, stop, uniform
from bench.results import Figure, case

SIZE = 9e6
FLEETS = 5
HARM_AFTER_SECONDS = 3


def _harmed_round(harm, *, is_first, lost):
    with Net(uniform(32)) as net, running(net) as fleet:
        if not is_first:
            fleet.publish(fleet.random_file(2e6))
        victims, file = fleet.nearest_relays(3), fleet.random_file(SIZE)
        threading.Timer(HARM_AFTER_SECONDS, lambda: [harm(fleet, host) for host in victims]).start()
        return fleet.publish(file, "--quorum", 29 if lost else 32)


def _harmed_swarm(harm, setting, *, lost):
    """A swarm has no top relays, so it loses any three."""
    with Net(uniform(32)) as net, running(net) as fleet:

        def during():
            time.sleep(HARM_AFTER_SECONDS)
            for host in (1, 2, 3):
                harm(fleet, host)

        return rivals.swarm(net, fleet.random_file(SIZE), setting, during, lost=(1, 2, 3) if lost else ())


@case
def harmed_relays():
    least = bound(uniform(32), SIZE)
    for what, harm, lost, median, worst in (
        ("unplugged", lambda fleet, host: fleet.net.unplug(host), True, 1.2, 1.3),
        ("frozen", lambda fleet, host: fleet.processes[host].send_signal(signal.SIGSTOP), True, 1.2, 1.3),
        ("uplink cut to 5%", lambda fleet, host: fleet.net.set_uplink(host, 0.5), False, 1.4, 1.6),
    ):
        times = [_harmed_round(harm, is_first=run % 2 == 0, lost=lost) / least for run in range(FLEETS)]
        print("   ", *(f"{each:.2f}" for each in times), flush=True)
        beside = ""
        if what != "frozen":  # To a swarm, that is the same as unplugged.
            swarm = min(_harmed_swarm(harm, setting, lost=lost) for setting in ("tcp", "tuned"))
            beside = f"libtorrent {swarm / least:.2f}, one run"
        yield Figure(what, statistics.median(times), OF_BOUND, median, beside=beside, worst=(max(times), worst))


@case
def killed_device():
    with Net(uniform(32)) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(2e6))
        (victim,), file = fleet.nearest_relays(1), fleet.random_file(SIZE)
        before, delivery = net.received(victim), fleet.coordinator.publish(file)
        while net.received(victim) - before < 0.6 * SIZE:
            time.sleep(0.05)
        stop(fleet.processes[victim])
        fleet.start(victim)
        assert delivery.wait().quorum_met
        fleet.check(file, fleet.ids.values())
        yield Figure(
            "received by a device that is killed at 60%", (net.received(victim) - before) / SIZE, "copies", 1.3
        )


@case
def healthy_slow_links():
    for what, links, size in (
        ("256 kbit/s", uniform(8, 0.256), 600e3),
        ("a 300 ms round trip", [Link(10, delay_ms=75)] * 9, 6e6),
    ):
        with Net(links) as net, running(net) as fleet:
            times = [fleet.publish(fleet.random_file(size)) / bound(links, size) for _ in range(2)]
            beside = f"the rounds took {times[0]:.2f} and {times[1]:.2f} x bound"
            yield Figure(f"repairs in two rounds at {what}, 8 devices", len(fleet.errors()), "", 0.0, beside=beside)
