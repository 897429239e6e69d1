"""Rows that are taken over several fleets, drawn afresh in every run. A fleet's first round counts too."""

import random
import statistics
from dataclasses import dataclass, field

from bench import rivals, training
from bench.cases.broadcast import OF_BOUND
from bench.cases.coding import compressed
from bench.fleet import running
from bench.net import Link, Net, mixed, scattered, uniform, wild
from bench.results import Figure, case
from bench.weather import Calm, Weather

FLEETS = 5
SIZE = 9e6


def _seeds():
    return random.sample(range(1 << 30), FLEETS)


@dataclass
class _Row:
    ours: list = field(default_factory=list)
    theirs: list = field(default_factory=list)
    copies: list = field(default_factory=list)

    def add(self, seed, ours, theirs):
        print(f"    seed {seed}:", *(f"{each:.2f}" for each in ours), f"against {theirs:.2f}", flush=True)
        self.ours += ours
        self.theirs.append(theirs)

    def figure(self, what, median, worst, unit=OF_BOUND, rival="libtorrent"):
        beside = f"{rival} {statistics.median(self.theirs):.2f}, worst {max(self.theirs):.2f}"
        beside += f"; at most {max(self.copies):.2f} copies" if self.copies else ""
        return Figure(what, statistics.median(self.ours), unit, median, beside=beside, worst=(max(self.ours), worst))


def _race(make_links, make_sky, size=SIZE, rounds=2, swarm=None):
    row, swarm = _Row(), swarm or rivals.BestSwarm()
    for seed in _seeds():
        links = make_links(seed)
        sky, ours = make_sky(links, seed), []
        with Net(links) as net, running(net) as fleet:
            for _ in range(rounds):
                file = fleet.random_file(size)
                with sky.over(net):
                    ours.append(fleet.publish(file) / sky.bound(size))
                row.copies.append(fleet.wire_bytes / size / len(fleet.ids))
            theirs = swarm.time(net, file, conditions=lambda sky=sky, net=net: sky.over(net))
        row.add(seed, ours, theirs / sky.bound(size))
    return row


@case
def scattered_links():
    yield _race(lambda seed: scattered(24, seed), Calm).figure("24 scattered uplinks", 1.2, 1.35)


@case
def changing_links():
    row = _race(lambda seed: scattered(24, seed), Weather)
    yield row.figure("the same, changing every few seconds", 1.2, 1.35)
    yield Figure("received by all devices together, the most in those rounds", max(row.copies), "copies", 1.1)


@case
def changing_links_large():
    swarm = rivals.BestSwarm(margin=1)
    with Net(scattered(24, _seeds()[0])) as net, running(net) as fleet:  # A smaller file chooses its setting.
        swarm.time(net, fleet.random_file(SIZE))
    row = _race(lambda seed: scattered(24, seed), Weather, 40e6, rounds=1, swarm=swarm)
    yield row.figure("the same, 40 MB, first rounds only", 1.12, 1.2)


@case
def wild_links():
    row = _race(lambda seed: wild(15, seed), Weather)
    yield row.figure("15 that are also distant and lossy", min(1.4, round(statistics.median(row.theirs), 2)), 1.7)


@case
def five_speeds():
    def links(seed):
        return mixed(25, random.Random(seed).sample([1, 3, 7, 16, 30], 5))

    yield _race(links, Calm).figure("25 uplinks of 1, 3, 7, 16 and 30 Mbit/s", 1.2, 1.35)


@case
def equal_fleets():
    yield _race(lambda _: uniform(32), Calm).figure("32 equal uplinks", 1.1, 1.15)


@case
def ample_coordinator():
    row, links = _Row(), [Link(400, 400), *[Link(2, 10)] * 32]
    for seed in _seeds():
        with Net(links) as net, running(net) as fleet:
            first, second = (fleet.publish(fleet.random_file(SIZE)) for _ in range(2))
            star = rivals.star(net, fleet.random_file(SIZE))
        row.add(seed, [first / star], second / star)
    what = "a first round from a coordinator with 400 Mbit/s, to 32 devices with 10 down"
    yield row.figure(what, 1.05, 1.1, "x star", rival="second rounds")


@case
def wild_models():
    before, model = training.models("cnn-float32")[-2:]
    swarm, ours, theirs = rivals.BestSwarm(), [], []
    for seed in _seeds():
        sky = Weather(links := wild(15, seed), seed)
        with Net(links) as net, running(net) as fleet:
            for file in (before, model):
                with sky.over(net):
                    seconds = fleet.publish(file)
            ours.append(seconds)
            theirs.append(swarm.time(net, compressed(model, fleet.home), lambda sky=sky, net=net: sky.over(net)))
    leads = [their / our for our, their in zip(ours, theirs, strict=True)]
    race = {"treecast": statistics.median(ours), "libtorrent": statistics.median(theirs)}
    beside = "median of {} fleets, worst {:.2f}; {:.1f} s, libtorrent {:.1f} s".format(
        FLEETS, min(leads), *race.values()
    )
    what = "CNN, float32, 15 devices on changing, distant and lossy links"
    yield Figure(what, statistics.median(leads), "x libtorrent", at_least=2, beside=beside)
