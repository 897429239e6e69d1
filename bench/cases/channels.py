"""Folders, several channels at once, and what they cost a device."""

import os
import random
import shutil
import statistics
import time
from pathlib import Path

from bench import training
from bench.cases.broadcast import OF_BOUND
from bench.fleet import running
from bench.net import Net, bound, uniform
from bench.results import Figure, case
from edge_agent import Models

RUNS = 3


def _figure(what, times, most, beside=""):
    return Figure(what, statistics.median(times), OF_BOUND, most, beside=beside, worst=(max(times), most))


def _small_files(folder, count):
    """Returns their bytes in all. They are random, and so are their names."""
    size = 0
    for number in range(count):
        (path := folder / f"{number % 100:02}" / f"{random.getrandbits(32):08x}.bin").parent.mkdir(
            parents=True, exist_ok=True
        )
        size += path.write_bytes(os.urandom(random.randint(100, 4000)))
    os.sync()
    return size


@case
def small_files():
    links, times = uniform(8), []
    for _ in range(RUNS):
        with Net(links) as net, running(net) as fleet:
            size = _small_files(folder := fleet.home / "model", 10_000)
            times.append(fleet.publish(folder) / bound(links, size))
            next(folder.rglob("*.bin")).unlink()
            (folder / "00/added").write_bytes(b"new")
            again, wire_bytes = fleet.publish(folder), fleet.wire_bytes / len(fleet.ids)
            peak = max(fleet.memory_mib(host, "VmHWM") for host in fleet.ids)
            began = time.perf_counter()
            Models(fleet.home / "d001").latest()
            finding = time.perf_counter() - began
    yield _figure(
        "a folder of 10,000 files of 0.1 to 4 kB, 8 devices, first round", times, 1.3, f"peak agent RSS {peak:.0f} MiB"
    )
    yield Figure(
        "the same with one file added and one removed, received",
        wire_bytes / size * 100,
        "%",
        beside=f"in {again:.1f} s",
    )
    yield Figure("`Models.latest` for that folder", finding * 1000, "ms")


def _at_once(fleet, files):
    began = time.perf_counter()
    deliveries = [fleet.coordinator.publish(file, channel=channel) for channel, file in files.items()]
    assert all(delivery.wait().quorum_met for delivery in deliveries)
    seconds = time.perf_counter() - began
    for channel, file in files.items():
        fleet.check(file, fleet.ids.values(), channel)
    return seconds


@case
def two_channels():
    links, times = uniform(32), []
    for _ in range(RUNS):
        with Net(links) as net, running(net) as fleet:
            for _ in range(2):
                share = random.uniform(0.2, 0.8)
                files = {"a": fleet.random_file(12e6 * share), "b": fleet.random_file(12e6 * (1 - share))}
                times.append(_at_once(fleet, files) / bound(links, 12e6))
    yield _figure("two channels at once, 12 MB in all, 32 devices, first and second rounds", times, 1.2)


@case
def twenty_channels():
    links = uniform(8)
    with Net(links) as net, running(net) as fleet:
        for _ in range(2):
            seconds = _at_once(fleet, {f"c{number}": fleet.random_file(1e6) for number in range(20)})
        time.sleep(6)
        idle, peak = (max(fleet.memory_mib(host, field) for host in fleet.ids) for field in ("VmRSS", "VmHWM"))
    yield Figure("20 channels at once, 1 MB each, 8 devices", seconds / bound(links, 20e6), OF_BOUND)
    yield Figure("agent RSS when idle after two such rounds, the largest", idle, "MiB", 40)
    yield Figure("its peak", peak, "MiB", 64)


@case
def hugging_face_folder():
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file
    from transformers import AutoModel, AutoTokenizer

    def embedding(folder):
        return AutoModel.from_pretrained(folder)(
            **AutoTokenizer.from_pretrained(folder)("a sentence", return_tensors="pt")
        )[0]

    links = uniform(4, 40)
    cached = Path(snapshot_download(training.MINILM, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"]))
    with Net(links) as net, running(net) as fleet:
        first = fleet.publish(cached)
        assert embedding(Models(fleet.home / "d001").latest().path).equal(embedding(cached))
        tuned = shutil.copytree(cached, fleet.home / "tuned")
        tensors = load_file(cached / "model.safetensors")
        for name in [name for name in tensors if ".layer.5." in name]:
            tensors[name] = tensors[name] + 1e-4 * tensors[name].clone().normal_()
        (tuned / "model.safetensors").unlink()
        save_file(tensors, tuned / "model.safetensors", {"format": "pt", "note": "the last layer was changed"})
        second = fleet.publish(tuned)
        assert embedding(fleet.home / "d002/current/default").equal(embedding(tuned))
        size, changed = (tuned / "model.safetensors").stat().st_size, fleet.wire_bytes / len(fleet.ids)
    what = "the all-MiniLM-L6-v2 folder from the Hugging Face cache, 4 devices at 40 Mbit/s"
    yield Figure(
        what, first / bound(links, size), OF_BOUND, beside=f"{first:.1f} s; what arrived gives the same embedding"
    )
    yield Figure(
        "the same with one of its six layers changed, received",
        changed / 1e6,
        "MB",
        beside=f"of {size / 1e6:.0f} MB, in {second:.1f} s",
    )
