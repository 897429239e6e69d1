"""Consecutive rounds of real training."""

import json
import statistics
import time

from bench import rivals, training
from bench.fleet import running
from bench.net import Link, Net, bound, uniform
from bench.results import Figure, case


def compressed(model, folder):
    import zstandard

    (path := folder / "model.zst").write_bytes(zstandard.compress(model.read_bytes()))
    return path


def _race(what, run, count, target):
    before, model = training.models(run)[-2:]
    with Net(uniform(count)) as net, running(net) as fleet:
        fleet.publish(before)
        seconds = fleet.publish(model)
        swarm = rivals.best_swarm(net, compressed(model, fleet.home))
    beside = f"{seconds:.2f} s; libtorrent {swarm:.2f} s"
    return Figure(what, swarm / seconds, "x libtorrent", at_least=target, beside=beside)


@case
def cnn():
    yield _race("CNN, float32 (6.7 MB), 32 devices", "cnn-float32", 32, 2)
    yield _race("CNN, bfloat16 (3.3 MB), 32 devices", "cnn-bfloat16", 32, 3)


@case
def same_difference():
    """Where the lead comes from. libtorrent is handed as many bytes as our coding leaves, and need not decode them."""
    before, model = training.models("cnn-float32")[-2:]
    with Net(uniform(32)) as net, running(net) as fleet:
        fleet.publish(before)
        seconds = fleet.publish(model)
        difference = fleet.wire_bytes / len(fleet.ids)
        swarm = rivals.best_swarm(net, fleet.random_file(difference))
    beside = f"{seconds:.2f} s; libtorrent {swarm:.2f} s for {difference / 1e6:.1f} MB"
    yield Figure(
        "CNN, float32, with libtorrent carrying our difference", swarm / seconds, "x libtorrent", beside=beside
    )


@case
def after_idling():
    """Links have closed by then, so the round pays for every handshake."""
    first, before, model = training.models("cnn-float32")[-3:]
    with Net(uniform(32)) as net, running(net) as fleet:
        fleet.publish(first)
        at_once = fleet.publish(before)
        time.sleep(600)
        seconds = fleet.publish(model)
        swarm = rivals.best_swarm(net, compressed(model, fleet.home))
    beside = f"{seconds:.2f} s, and {at_once:.2f} s with no pause; libtorrent {swarm:.2f} s"
    yield Figure("CNN, float32, after ten idle minutes", swarm / seconds, "x libtorrent", beside=beside)


@case
def untuned_model():
    yield _race("a GRU trained with Adam, float32 (6.6 MB), 16 devices", "gru-float32", 16, None)


@case
def minilm():
    yield _race("MiniLM, float32 (91 MB), 8 devices", "minilm-float32", 8, 3.5)


@case
def sampled():
    models = training.models("cnn-float32")
    with Net(uniform(32)) as net, running(net) as fleet:
        fleet.publish(models[0])
        times = [fleet.publish(model, "--sample", 10, "--seed", seed) for seed, model in enumerate(models[1:])]
    with Net(uniform(10)) as net, running(net) as fleet:
        swarm = rivals.best_swarm(net, compressed(models[-1], fleet.home))
    seconds = statistics.mean(times[-5:])
    beside = f"{seconds:.2f} s, mean of rounds 6 to 10; libtorrent {swarm:.2f} s"
    yield Figure("CNN, float32, a random 10 of 32 devices each round", swarm / seconds, "x libtorrent", beside=beside)


@case
def formats():
    for run in ("torch.save", "npz", "onnx", "float16", "int8"):
        with Net(uniform(1, 40)) as net, running(net) as fleet:
            before, model = training.models(run)
            fleet.publish(before)
            result = json.loads(fleet.cli("publish", model, "--json"))
            fleet.check(model, result["delivered"])
            yield Figure(
                f"the CNN as {run}, with a header that grows", model.stat().st_size / result["wire_bytes"], "x smaller"
            )


@case
def fast_link():
    links, models = [Link(1000, 1000)] * 2, training.models("minilm-float32")
    with Net(links) as net, running(net) as fleet:
        fleet.publish(models[0])
        coded = min(fleet.publish(model) for model in models[1:])
        raw = min(fleet.publish(fleet.random_file(models[0].stat().st_size)) for _ in range(2))
    beside = f"{coded / bound(links, models[0].stat().st_size):.2f} x bound"
    yield Figure(
        "MiniLM on a 1 Gbit/s link, faster than the coder", coded / raw, "x the time of random bytes", beside=beside
    )
