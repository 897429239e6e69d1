"""Whole rounds, down and up: from Python and from Flower."""

import os
import re
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from bench import rivals, training
from bench.fleet import BIN, running
from bench.flower import Federation, rounds_in
from bench.net import Link, Net, stop, uniform
from bench.results import Figure, case
from edge_agent import Models

FAST = {"dtype": "bfloat16", "bits": 8}
TIMED_ROUNDS = 5
STAR_SHARE = 8  # A star's time is measured on this share of the bytes, since it grows in step with them.


def _rounds(fleet, model, dtype=None, bits=None):
    """Seconds for each round, of which the first has no base."""
    times = []
    for _ in range(1 + TIMED_ROUNDS):
        began = time.perf_counter()
        mean = fleet.coordinator.publish(model, dtype=dtype).average(bits=bits)
        times.append(time.perf_counter() - began)
        assert mean.quorum_met, mean.missing
        model = mean.arrays
    print("   ", [round(seconds, 2) for seconds in times], flush=True)
    return times[0], statistics.median(times[1:]), max(times[1:])


def _both_variants(net, fleet):
    base, updates = training.updates()
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    trainers = [
        net.spawn(host, sys.executable, "-m", "bench.trainer", fleet.home / name, base, *update, env=variables)
        for (host, name), update in zip(fleet.ids.items(), updates, strict=False)
    ]
    time.sleep(1 + len(trainers) / 2)
    try:
        return [_rounds(fleet, load_file(base), **options) for options in ({}, FAST)]
    finally:
        for trainer in trainers:
            stop(trainer)


@case
def small_whole_round():
    with Net(uniform(8)) as net, running(net) as fleet:
        exact, fast = _both_variants(net, fleet)
        (gloo,) = rivals.gloo(net, training.updates()[0].stat().st_size // 4, [("all_reduce", "float32")])
    for what, (_, median, worst) in (("8 devices, float32", exact), ("8 devices, 16 bits down and 8 up", fast)):
        beside = f"{median:.2f} s, worst {worst:.2f}; Gloo {gloo:.2f} s"
        yield Figure(what, gloo / median, "x Gloo on float32", beside=beside)


@case
def whole_round():
    size = training.updates()[0].stat().st_size
    with Net(uniform(32)) as net, running(net) as fleet:
        exact, fast = _both_variants(net, fleet)
        part = fleet.random_file(size / STAR_SHARE)
        star = STAR_SHARE * (rivals.star(net, part) + rivals.star_up(net, dict.fromkeys(fleet.ids, part)))
        gloo, gloo_16 = rivals.gloo(net, size // 4, [("all_reduce", "float32"), ("all_reduce", "bfloat16")])
    race = {
        "treecast, 16 bits down and 8 up": fast[1],
        "Gloo all_reduce, 16 bits": gloo_16,
        "treecast, float32": exact[1],
        "Gloo all_reduce, float32": gloo,
        "a star, float32": star,
    }
    times = "{1:.2f} s, worst {2:.2f}, first round {0:.2f}"
    beside = f"{times.format(*exact)}; Gloo {gloo:.2f} s"
    yield Figure("32 devices, float32", gloo / exact[1], "x Gloo", at_least=1.1, beside=beside, race=race)
    yield Figure("the same", star / exact[1], "x star", at_least=20, beside=f"star {star:.0f} s")
    beside = f"{times.format(*fast)}; Gloo on 16 bits {gloo_16:.2f} s"
    yield Figure("32 devices, 16 bits down and 8 up", gloo / fast[1], "x Gloo on float32", at_least=3, beside=beside)


def _train(fleet, seed, dtype=None, bits=None):
    """The last rounds' mean accuracy on digits that no device has. The seed fixes the start and the batches."""
    import torch

    torch.manual_seed(seed)
    net, loss, labels, _ = training.cnn()
    shards, accuracies = training.shards(labels[: training.HELD_OUT.start], len(fleet.ids)), []
    for _ in range(20):
        delivery = fleet.coordinator.publish(net.state_dict(), dtype=dtype)
        for name, shard in zip(fleet.ids.values(), shards, strict=True):
            model = (models := Models(fleet.home / name)).wait_for(after=delivery.round - 1)
            net.load_state_dict(model.state_dict())
            update = training.trained(net, loss, shard, lambda weights: torch.optim.SGD(weights, 0.06, 0.7), steps=6)
            models.reply(model, update, len(shard))
        net.load_state_dict(delivery.average(bits=bits).state_dict())
        accuracies.append(training.accuracy(net))
    return 100 * statistics.mean(accuracies[-3:])


@case
def fast_accuracy():
    with Net([Link(2000, 2000)] * 17) as net, running(net) as fleet:
        exact, fast = ([_train(fleet, seed, **options) for seed in range(3)] for options in ({}, FAST))
    beside = "; ".join(f"{one:.1f}% against {other:.1f}%" for one, other in zip(fast, exact, strict=True))
    what = "accuracy that 16 bits down and 8 up lose in 20 rounds on 16 devices, mean of three seeds"
    yield Figure(what, statistics.mean(exact) - statistics.mean(fast), "points", 0.5, beside=beside)


def _federation(net, fleet):
    agents = [fleet.home / name for name in fleet.ids.values()]
    return Federation(net.spawn, fleet.home, f"{net.ip(0)}:8000", fleet.home / "c", agents, [9100] * len(agents))


@case
def flower():
    with Net(uniform(8, down=10)) as net, running(net) as fleet:
        federation, seconds = _federation(net, fleet), {}
        for treecast in (True, False):
            rounds = rounds_in(federation.run(nodes=8, rounds=3, hidden=13_300, treecast=treecast))
            seconds[treecast] = statistics.mean(later[0] - earlier[0] for earlier, later in pairwise(rounds[1:]))
    beside = f"{seconds[True]:.1f} s against {seconds[False]:.1f} s, mean of rounds 2 and 3"
    what = "Flower, 4 MB, 8 nodes, 10 Mbit/s both ways, with training"
    yield Figure(what, seconds[False] / seconds[True], "x plain Flower", at_least=3, beside=beside)


@case
def flower_memory():
    peaks = {}
    for nodes in (2, 8):
        with Net([Link(5000, 5000)] * (1 + nodes)) as net, running(net) as fleet:
            log = _federation(net, fleet).run(Path(__file__).parents[1] / "flower_memory", nodes=nodes)
            assert f"summed {nodes} replies" in log, log
            peaks[nodes] = float(re.findall(r"peak of (\d+) kB", log)[0]) * 1024 / 100e6
    what = "growth of the ServerApp's peak RSS with 100 MB, from 2 nodes to 8"
    yield Figure(what, peaks[8] - peaks[2], "models", 1, beside=f"from {peaks[2]:.2f} to {peaks[8]:.2f}")


def _time_calls(fleet, model):
    """Seconds for each call and command, in a round of this model."""
    times, home = {}, fleet.home

    def timed(name, call, *arguments, **options):
        began = time.perf_counter()
        result = call(*arguments, **options)
        times[name] = time.perf_counter() - began
        return result

    delivery = timed("`publish` of arrays", fleet.coordinator.publish, model)
    assert delivery.wait().quorum_met
    first, second = (Models(home / name) for name in fleet.ids.values())
    arrays = timed("`Model.arrays`", first.latest().arrays)
    for values in arrays.values():
        values *= np.float32(1.001)
    timed("`Models.reply`", first.reply, delivery.round, arrays)
    save_file(arrays, home / "update.safetensors")
    words = (
        BIN / "treecast-agent",
        "reply",
        "--dir",
        second.folder,
        "--round",
        delivery.round,
        home / "update.safetensors",
    )
    timed("`treecast-agent reply`", fleet.net.run, 2, *words)
    time.sleep(1)
    assert timed("`Delivery.average`", delivery.average).quorum_met
    timed("`treecast average --bits 8`", fleet.cli, "average", "--bits", 8, "--out", home / "mean")
    timed("`treecast collect`", fleet.cli, "collect", "--out", home / "replies")
    return times


@case
def reply_calls():
    rng, times = np.random.default_rng(), []
    for count, length in ((10, 100), (10_000, 16), (1, 250_000_000)):
        with Net([Link(5000, 5000)] * 3) as net, running(net) as fleet:
            times.append(
                _time_calls(fleet, {f"layer.{n}.weight": rng.standard_normal(length, "f4") for n in range(count)})
            )
    for name, seconds in times[0].items():
        beside = f"10,000 tiny tensors: {times[1][name] * 1000:.0f} ms; one of 1 GB: {times[2][name]:.1f} s"
        yield Figure(f"{name}, 4 kB", seconds * 1000, "ms", beside=beside)
