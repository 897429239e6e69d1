"""Devices behind routers of their own, and a coordinator with one port."""

import statistics

from bench import rivals
from bench.cases.broadcast import OF_BOUND
from bench.cases.replies import Round
from bench.fleet import running
from bench.net import Link, Net, bound, bound_up, uniform
from bench.results import Figure, case

SIZE = 5e6
FLEETS = 3


def _behind(routers):
    return [Link(10), *(Link(10, router=router) for router in routers)]


def _row(what, times, most):
    return Figure(what, statistics.median(times), OF_BOUND, most, beside=f"worst of {len(times)}: {max(times):.3g}")


@case
def home_routers():
    links, first, later, up = _behind(["home"] * 18), [], [], []
    for _ in range(FLEETS):
        with Net(links) as net, running(net) as fleet:
            for times in (first, later):
                times.append(fleet.publish(fleet.random_file(SIZE)) / bound(links, SIZE))
            current = Round(fleet).ready()
            up.append(current.average() / bound_up(links, current.size))
    yield _row("18 devices, each behind a home router, 5 MB", later, 1.3)
    yield _row("the same, first round", first, 1.6)
    yield _row("`average` of the CNN through them", up, None)


@case
def strict_routers():
    links, times = _behind(["home"] * 18 + ["strict"] * 3), []
    for _ in range(FLEETS):
        with Net(links) as net, running(net) as fleet:
            times += [fleet.publish(fleet.random_file(SIZE)) / (4 * bound(links, SIZE)) for _ in range(2)]
    yield _row("21 of which 3 are behind strict routers, so that the coordinator must send 4 copies", times, 1.3)
    with Net(_behind(["strict"] * 18)) as net, running(net) as fleet:
        seconds, star = fleet.publish(file := fleet.random_file(SIZE)), rivals.star(net, file)
    yield Figure("18, all behind strict routers, first round", seconds / star, "x star", 1.1)


@case
def one_port():
    times = []
    for options in (("--port", 443), ()):
        with Net(uniform(32)) as net, running(net, init=options) as fleet:
            times.append(statistics.median(fleet.publish(fleet.random_file(SIZE)) for _ in range(5)))
    yield Figure("32 devices and one port, 5 MB, median of five rounds", times[0] / times[1], "x three ports", 1.05)
