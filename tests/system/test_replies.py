"""The way up, with real processes."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy

from coordinator import TreecastError, UsageError, fetching
from edge_agent import Models
from tests.folders import write_tree
from tests.harness.fleet import BIN, run
from tests.harness.waiting import until
from tests.means import assert_mean, every_kind, trained
from treecast_core.system.libc import FolderWatch


def reply_all(fleet, delivery, model):
    """Returns each device's update."""
    updates = {name: trained(model, number) for number, name in enumerate(fleet.ids)}
    for number, name in enumerate(fleet.ids):
        models = Models(fleet.home / name)
        models.reply(
            models.wait_for(delivery.sha256, timeout=60), updates[name], 10 + number, {"loss": np.float32(number)}
        )
    return updates


def test_a_round_from_python_and_what_the_operator_sees_of_it(make_fleet):
    fleet, model = make_fleet(4), every_kind(0)
    delivery, seen = fleet.coordinator.publish(model), []
    updates = reply_all(fleet, delivery, model)
    arrived = fleet.latest("d1").arrays()
    assert [(key, each.tobytes()) for key, each in arrived.items()] == [
        (key, each.tobytes()) for key, each in model.items()
    ]

    mean = delivery.average(timeout=60, on_progress=seen.append)
    replies = fleet.coordinator.delivery().collect(fleet.home / "replies", timeout=60)

    assert_mean(mean.arrays, model, updates, mean.weights)
    for result in (mean, replies):
        assert (result.quorum_met, result.missing, result.weights) == (
            True,
            {},
            {"d1": 10, "d2": 11, "d3": 12, "d4": 13},
        )
        assert result.metrics["d3"] == {"loss": 2}
    for name, path in replies.files.items():
        assert safetensors.numpy.load_file(path)["weights"].tobytes() == updates[name]["weights"].tobytes()
    assert seen[0].recipients == 4
    assert "4 replied" in fleet.cli("status").stdout
    assert fleet.metric("treecast_replies_counted_total") == 8
    assert fleet.metric("treecast_received_bytes_total") >= mean.wire_bytes + replies.wire_bytes > 0
    fleet.cli("report", "--out", page := fleet.home / "round.html")
    assert "4 of 4 devices replied" in page.read_text() and "4 counted" in page.read_text()
    agent = psutil.Process(fleet.processes["d1"].pid)
    assert not [each for each in agent.memory_maps() if "numpy" in each.path]
    until(lambda: not agent.children())


def test_a_round_from_the_command_line_and_its_mistakes(make_fleet):
    fleet, home = make_fleet(2), lambda name: fleet.home / name
    base = {"w": np.zeros(1000, "f4"), "mask": np.array([-np.inf], "f4")}
    for name, change in {"one": 1, "four": 4, "nan": np.nan}.items():
        safetensors.numpy.save_file(base | {"w": base["w"] + change}, home(f"{name}.safetensors"))
    home("cut.safetensors").write_bytes(home("one.safetensors").read_bytes()[:-1])
    folder = write_tree(home("model"), {"config.json": b"{}", "model.safetensors": safetensors.numpy.save(base)})
    fleet.cli("publish", folder, "--channel", "text")
    assert fleet.latest("d1", "text").arrays().keys() == base.keys()

    def reply(device, file, *words, status=0):
        return fleet.agent_cli("reply", device, "--round", 1, home(file), *words, status=status).stderr

    assert "'w' has a NaN" in reply("d1", "nan.safetensors", status=2)
    assert "cut short" in reply("d1", "cut.safetensors", status=2)
    assert "Cannot read" in reply("d1", "absent", status=2)
    for weight in ("0", "-1", "nan", "inf"):
        assert "positive number" in reply("d1", "one.safetensors", f"--weight={weight}", status=2)
    assert "no model of round 7" in reply("d1", "one.safetensors", "--round", 7, status=1)
    home("mean").write_text("earlier")
    assert "d1: it has not replied" in fleet.cli("average", "--out", home("mean"), "--timeout", 0.2, status=1).stderr
    assert home("mean").read_text() == "earlier"
    assert "Cannot write" in fleet.cli("average", "--out", home("absent/mean"), status=2).stderr
    assert "no record of round 9" in fleet.cli("collect", "--round", 9, "--out", home("all"), status=1).stderr

    reply("d1", "one.safetensors", "--weight", 2, "--metric", "loss=0.5", "--metric", "note=ok")
    assert "already replied" in reply("d1", "four.safetensors", status=1)
    reply("d2", "four.safetensors")
    averaged = fleet.json("average", "--round", 1, "--out", home("mean"), "--bits", 16)
    collected = fleet.json("collect", "--channel", "text", "--out", home("all"))

    assert safetensors.numpy.load_file(home("mean"))["w"] == pytest.approx(2, abs=1e-3)
    assert averaged["metrics"] == collected["metrics"] == {"d1": {"loss": 0.5, "note": "ok"}, "d2": {}}
    assert collected["files"]["d2"] == str(home("all/1-d2.safetensors"))
    assert home("all/1-d2.safetensors").read_bytes() == home("four.safetensors").read_bytes()


def test_an_average_outlasts_a_reboot_a_frozen_relay_and_a_killed_broker_and_coordinator(make_fleet):
    fleet, model = make_fleet(4, mbit=4), every_kind(0, 100_000)
    delivery = fleet.coordinator.publish(model)
    updates = reply_all(fleet, delivery, model)
    fleet.kill("d1")
    fleet.start_agent("d1")
    with ThreadPoolExecutor() as pool:
        averaging = pool.submit(delivery.average, quorum=3, timeout=120)
        until(lambda: fleet.metric("treecast_received_bytes_total"))
        fleet.processes["d2"].send_signal(signal.SIGSTOP)
        fleet.broker.stop()
        fleet.kill("coordinator")
        fleet.start_coordinator()
        mean = averaging.result()

    assert list(mean.missing) == ["d2"]
    assert_mean(mean.arrays, model, updates, mean.weights)


def failing_log(_progress):
    raise BrokenPipeError


def test_an_interrupted_collect_resumes(make_fleet):
    fleet = make_fleet(1, mbit=8)
    fleet.send(b"a task")
    Models(fleet.home / "d1").reply(1, file := fleet.file(3_000_000, "log.tar"))
    words = BIN / "treecast", "collect", "--dir", fleet.folder, "--out", fleet.home / "out", "--json"
    collecting = fleet.spawn("collect", *words)
    until(lambda: any(path.stat().st_size > 500_000 for path in fleet.home.glob("out/.*.part")))
    collecting.kill()
    assert collecting.wait() == -signal.SIGKILL

    assert json.loads(subprocess.check_output(words))["wire_bytes"] < 2_600_000
    assert json.loads(subprocess.check_output(words))["wire_bytes"] == 0

    assert [(path.name, path.read_bytes()) for path in (fleet.home / "out").iterdir()] == [
        ("1-d1.tar", file.read_bytes())
    ]
    assert "not a safetensors" in fleet.coordinator.delivery(1).average().missing["d1"]
    with pytest.raises(BrokenPipeError):
        fleet.coordinator.delivery(1).collect(fleet.home / "other", on_progress=failing_log)
    with pytest.raises(UsageError, match="as arrays"):
        fleet.latest("d1").arrays()
    with pytest.raises(TreecastError, match="bits must be"):
        fleet.coordinator.delivery(1).average(bits=4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_the_server_keeps_changes_that_are_too_small_for_them(dtype, make_fleet):
    fleet, master = make_fleet(2), every_kind(0)
    with pytest.raises(UsageError, match="'huge' has numbers that are too large"):
        fleet.coordinator.publish({"huge": np.array([1e300])}, dtype=dtype)
    del master["double"]
    delivery = fleet.coordinator.publish(master, dtype=dtype)
    for name, loss in (("d1", 1), ("d2", 4)):
        model = next((models := Models(fleet.home / name)).follow())
        arrived = model.arrays()
        assert (arrived["weights"].dtype.name, arrived["steps"]) == (dtype, master["steps"])
        nudged = arrived["weights"].astype("f4") + np.float32(1e-6)
        models.reply(
            model, arrived | {"weights": nudged, "variance": arrived["variance"] * 0}, 4 / loss, {"loss": loss}
        )

    mean = delivery.average(timeout=60)

    assert mean.arrays["weights"] - master["weights"] == pytest.approx(1e-6, abs=2e-7)
    assert mean.arrays["scale"].tobytes() == master["scale"].tobytes() and mean.arrays["variance"].min() >= 0
    np.testing.assert_array_equal(mean.arrays["mask"], master["mask"])
    assert mean.metric("loss") == pytest.approx(1.6)
    assert list(delivery.average(devices=["d2"], timeout=60).weights) == ["d2"]


def test_a_reply_is_not_lost_if_the_caller_fails_to_store_it(make_fleet, monkeypatch):
    fleet = make_fleet(1)
    delivery = fleet.coordinator.publish(model := every_kind(0, 100))
    updates = reply_all(fleet, delivery, model)
    fleet.send(b"the next round")

    with monkeypatch.context() as patch, pytest.raises(TreecastError, match="Cannot store"):
        patch.setattr(fetching, "sync", failing_log)
        delivery.average(out=fleet.home / "mean")
    fleet.send(b"another channel", channel="other")  # A receipt would have arrived by now.
    mean = delivery.average()

    assert mean.quorum_met
    assert_mean(mean.arrays, model, updates, mean.weights)
    until(lambda: not any(path.stat().st_size for path in fleet.home.glob("d1/replies/1-*")))


def test_a_call_that_misses_its_quorum_leaves_all_replies_for_the_next(make_fleet):
    fleet = make_fleet(2)
    fleet.send(b"a task")
    words = "reply", "--round", "1", fleet.file(10), "--metric"
    run("treecast-agent", *words, "accuracy=1.00", "--dir", fleet.home / "d1")
    until(lambda: fleet.coordinator.delivery(1).collect(fleet.home / "first", timeout=1).files)
    run("treecast-agent", *words, "accuracy=.5", "--dir", fleet.home / "d2")
    fleet.send(b"the next task")

    replies = fleet.coordinator.delivery(1).collect(fleet.home / "second")

    assert replies.quorum_met and replies.metric("accuracy") == 0.75


def test_an_average_that_is_killed_while_it_waits_leaves_nothing(make_fleet):
    fleet = make_fleet(1)
    fleet.coordinator.publish(every_kind(0, 100)).wait()
    (out := fleet.home / "out").mkdir()
    averaging = fleet.spawn("average", BIN / "treecast", "average", "--dir", fleet.folder, "--out", out / "mean")
    until(lambda: any("being averaged" in note for note in fleet.view().notes))

    averaging.kill()
    averaging.wait()

    assert not list(out.iterdir())
    with pytest.raises(UsageError, match="'loss' is nan"):
        Models(fleet.home / "d1").reply(1, b"", metrics={"loss": np.float32("nan")})


def test_a_waiting_trainer_sleeps_until_its_model_comes(make_fleet, monkeypatch):
    monkeypatch.setattr("edge_agent.storage.models.WATCHED_POLL_SECONDS", 600)
    fleet, sleeps, sleep = make_fleet(1), [], FolderWatch.sleep
    monkeypatch.setattr(FolderWatch, "sleep", lambda watch, seconds: sleeps.append(seconds) or sleep(watch, seconds))
    fleet.send(b"first")

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Models(fleet.home / "d1").wait_for, after=1, timeout=100)
        until(lambda: sleeps and sleeps[-1] > 60)
        fleet.send(b"second")

        assert waiting.result(timeout=60).round == 2
