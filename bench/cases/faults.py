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

SIZE = 10e6
HARM_AFTER_SECONDS = 3


def _harmed_round(harm, *, lost):
    with Net(uniform(32)) as net, running(net) as fleet:
        fleet.publish(fleet.random_file(2e6))
        victims, file = fleet.nearest_relays(3), fleet.random_file(SIZE)
        threading.Timer(HARM_AFTER_SECONDS, lambda: [harm(fleet, host) for host in victims]).start()
        return fleet.publish(file, "--quorum", 29 if lost else 32)


@case
def harmed_relays():
    least = bound(uniform(32), SIZE)
    with Net(uniform(32)) as net, running(net) as fleet:

        def unplug_three():
            time.sleep(HARM_AFTER_SECONDS)
            for host in (1, 2, 3):
                net.unplug(host)

        swarm = rivals.swarm(net, fleet.random_file(SIZE), "tuned", unplug_three, lost=(1, 2, 3))
    unplugged = _harmed_round(lambda fleet, host: fleet.net.unplug(host), lost=True)
    yield Figure("unplugged", unplugged / least, OF_BOUND, 1.6, beside=f"libtorrent (tuned) {swarm / least:.2f}")
    frozen = _harmed_round(lambda fleet, host: fleet.processes[host].send_signal(signal.SIGSTOP), lost=True)
    yield Figure("frozen", frozen / least, OF_BOUND, 1.6)
    slowed = [_harmed_round(lambda fleet, host: fleet.net.set_uplink(host, 0.5), lost=False) / least for _ in range(3)]
    beside = f"median of {', '.join(f'{each:.2f}' for each in slowed)}"
    yield Figure("uplink cut to 5%", statistics.median(slowed), OF_BOUND, 1.8, beside=beside)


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
