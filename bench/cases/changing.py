"""Links that are unequal, changing and lossy. Each row is over several fleets, drawn afresh in every run."""

import random
import statistics

from bench import rivals
from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import Net, scattered, wild
from bench.results import Figure, case
from bench.weather import Calm, Weather

FLEETS = 5
ROUNDS = 2  # The first of a new fleet counts as much as the next.
SIZE = 9e6


def _race(what, make_links, make_sky):
    ours, theirs = [], []
    for seed in random.sample(range(1 << 30), FLEETS):
        links = make_links(seed)
        sky = make_sky(links, seed)
        least = sky.bound(SIZE)
        with Net(links) as net, running(net) as fleet:
            for _ in range(ROUNDS):
                file = fleet.random_file(SIZE)
                with sky.over(net):
                    ours.append(fleet.publish(file) / least)
            theirs.append(rivals.best_swarm(net, file, lambda sky=sky, net=net: sky.over(net)) / least)
        print(f"    seed {seed}:", *(f"{each:.2f}" for each in ours[-ROUNDS:]), f"against {theirs[-1]:.2f}", flush=True)
    beside = f"worst {max(ours):.2f}; libtorrent {statistics.median(theirs):.2f}, worst {max(theirs):.2f}"
    return Figure(what, statistics.median(ours), OF_BOUND, beside=beside)


@case
def scattered_links():
    yield _race("24 scattered uplinks", lambda seed: scattered(24, seed), Calm)


@case
def changing_links():
    yield _race("the same, changing every few seconds", lambda seed: scattered(24, seed), Weather)


@case
def wild_links():
    yield _race("15 that are also distant and lossy", lambda seed: wild(15, seed), Weather)
