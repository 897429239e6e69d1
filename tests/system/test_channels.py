"""Channels, folders and `accept_model`, as users meet them."""

import json
import os
import shutil
import signal
import sys
import threading

import numpy
import pytest

from coordinator import UsageError
from edge_agent import Models
from tests.folders import random_tree, read_model, write_tree
from tests.harness import damage, mount_disk, until
from tests.harness.processes import is_running

TREE = {"config.json": b"{}", "bin/run.sh": b"#!/bin/sh", "empty/inner": None, "nothing": b"", "é x/ü": b"text"}
PICKY = """
import os, sys
text = open(sys.argv[1] if os.path.isfile(sys.argv[1]) else sys.argv[1] + "/config.json", "rb").read()
if text.startswith(b"bad"):
    sys.exit(f"loading...\\ncannot load it in {sys.argv[2]}")
"""


def test_two_channels_as_the_commands_show_them(make_fleet):
    fleet = make_fleet(2)
    fleet.cli("publish", fleet.file(1000, "plain.bin"))
    metadata = [
        f"--metadata={pair}"
        for pair in ("lr=0.01", "epochs=3", "version=1.10", "note=<b> a=b", "on=true", "git=1234e56", "eps=1e-8")
    ]
    fleet.cli("publish", "-", "--name", "net.onnx", "--channel", "detector", "--to", "d1", *metadata, input="weights")

    model = json.loads(fleet.agent_cli("latest", "d1", "--channel", "detector", "--json").stdout)
    assert model["metadata"] == {
        "lr": 0.01,
        "epochs": 3,
        "version": "1.10",
        "note": "<b> a=b",
        "on": True,
        "git": "1234e56",
        "eps": 1e-8,
    }
    assert str((fleet.home / "d1/current/detector").resolve()) == model["path"]
    assert (model["path"].endswith("/net.onnx"), fleet.latest("d1").round) == (True, 1)
    assert "have a model: default" in fleet.agent_cli("latest", "d2", "--channel", "detector", status=1).stderr
    assert "detector:2,default:1" in fleet.cli("status").stdout
    assert [device["round"] for device in fleet.json("status", "--channel", "detector")["devices"]] == [2, None]
    assert [
        (each["round"], each["channel"], each["delivered"], each["snapshot_kept"]) for each in fleet.json("rounds")
    ] == [
        (1, "default", 2, True),
        (2, "detector", 1, True),
    ]
    assert "1 of 1" in fleet.cli("rounds", "--channel", "detector").stdout
    assert fleet.json("show", "--channel", "default")["name"] == "plain.bin"
    fleet.cli("report", "--channel", "detector", "--out", page := fleet.home / "page.html")
    assert "&lt;b&gt; a=b" in page.read_text()
    assert fleet.metric('treecast_channel_devices{channel="detector"}') == 1
    assert "round 2 is stored in detector" in fleet.agent_cli("check", "d1").stdout
    for command in (("status", "--channel"), ("rounds", "--channel"), ("cancel", "--channel"), ("remove-channel",)):
        assert "There are: default, detector" in fleet.cli(*command, "detecter", status=2).stderr
    assert "cannot tell" in fleet.cli("publish", page, "--channel", "Detector", status=2).stderr

    assert "no bytes" in fleet.cli("publish", "-", input="", status=2).stderr
    assert "is empty" in fleet.cli("publish", write_tree(fleet.home / "failed", {}), status=2).stderr

    fleet.cli("remove-channel", "detector")

    until(lambda: os.listdir(fleet.home / "d1/current") == ["default"] and not fleet.latest("d1", "detector"))


def test_metadata_keeps_its_types_and_what_cannot_travel_is_refused(make_fleet):
    fleet = make_fleet(1)
    fleet.send(b"model", metadata={"lr": numpy.float32(0.5), "betas": (0.9, 1), "optimiser": {"name": "é", "x": None}})
    assert fleet.latest("d1").metadata == {"lr": 0.5, "betas": [0.9, 1], "optimiser": {"name": "é", "x": None}}

    (nested := []).append(nested)
    for bad in ({"a": "x" * 5000}, {"a": float("nan")}, {1: 2}, {"a": b"x"}, {"a": nested}, ["a"]):
        with pytest.raises(UsageError, match="metadata"):
            fleet.coordinator.publish(b"model", metadata=bad)
    fleet.send(b"model")
    assert fleet.latest("d1").metadata == {}


def test_a_folder_of_links_arrives_as_files_and_then_only_what_changed_travels(make_fleet):
    fleet, files = make_fleet(3), random_tree(0, 300, 8000)
    blobs, folder = write_tree(fleet.home / "blobs", files), write_tree(fleet.home / "snapshot", TREE)
    (folder / "linked").symlink_to("../blobs")
    (folder / "weights").symlink_to("../blobs/part0/f0")
    assert "Expected time" in fleet.cli("publish", folder, "--dry-run").stdout

    fleet.cli("publish", f"{folder}/")

    fleet.assert_holding(folder)
    arrived = fleet.latest("d1").path
    assert (arrived.name, [path for path in arrived.rglob("*") if path.is_symlink()]) == ("snapshot", [])
    first = read_model(folder)
    (blobs / "part1/f1").unlink()
    write_tree(blobs, {"part0/added": b"new", "part2/f2": files["part2/f2"] + b"more"})
    assert fleet.send(folder).wire_bytes < 3 * 0.03 * sum(map(len, files.values()))
    assert fleet.send(write_tree(fleet.home / "again", first)).wire_bytes == 0
    for model in (write_tree(fleet.home / "void", {"only a folder": None}), b"a file", folder):
        fleet.send(model)
    assert fleet.errors() == []


def test_the_current_path_always_leads_to_a_whole_model(make_fleet):
    fleet, seen, done = make_fleet(1), [], threading.Event()
    versions = [{f"f{number}": b"%d" % version * 999 for number in range(50)} for version in range(6)]
    fleet.configure("d1", keep_models=9)
    fleet.kill("d1")
    fleet.start_agent("d1")
    fleet.wait_online().send(write_tree(fleet.home / "m", versions[0]))

    def reload():
        while not done.is_set():
            seen.append(read_model((fleet.home / "d1/current/default").resolve()) in versions)

    (reader := threading.Thread(target=reload)).start()
    for version in versions:
        fleet.send(write_tree(fleet.home / "m", version))
    done.set()
    reader.join()

    assert set(seen) == {True}
    assert read_model(fleet.home / "d1/current/default") == versions[-1]


def test_a_folder_needs_no_more_disk_than_its_size_and_resumes_after_a_kill(make_fleet):
    fleet = make_fleet(1, start=False, mbit=8)
    mount_disk(fleet, fleet.home / "d1/models", "3200k")
    folder = write_tree(fleet.home / "m", {"a": os.urandom(2_000_000), "b": os.urandom(1_000_000)})
    delivery = fleet.start().coordinator.publish(folder)
    partial = until(lambda: next(fleet.home.glob("d1/models/.incoming/*/model/a"), None))
    until(lambda: partial.read_bytes().count(0) < 500_000 and partial.stat().st_size)
    fleet.kill("d1")
    assert fleet.latest("d1") is None
    sent = fleet.metric("treecast_sent_bytes_total")

    fleet.start_agent("d1")

    fleet.wait_holding(folder)
    assert (fleet.metric("treecast_sent_bytes_total") - sent < 1_800_000, fleet.errors("disk")) == (True, [])
    assert fleet.latest("d1").sha256 == delivery.sha256


HARMS = {
    "d1": lambda path: damage(path / "part0/f0", 5),
    "d2": lambda path: shutil.rmtree(path / "part1"),
    "d3": lambda path: (path / "empty/inner").rmdir(),
    "d4": lambda path: (path.parent / ".treecast-manifest").unlink(),
}


def test_a_damaged_folder_is_refused_at_once_and_then_mended(make_fleet):
    fleet = make_fleet(len(HARMS))
    fleet.send(folder := write_tree(fleet.home / "m", TREE | random_tree(1, 9, 50_000)))
    for device, harm in HARMS.items():
        fleet.processes[device].send_signal(signal.SIGSTOP)
        harm(fleet.latest(device).path)
        assert fleet.latest(device) is None
        fleet.processes[device].send_signal(signal.SIGCONT)

    fleet.wait_holding(folder)


def test_disks_that_have_no_links_or_ignore_case(make_fleet):
    fleet = make_fleet(3, start=False).start({"d1": "has a FAT disk", "d2": "has a disk that ignores case"})
    folder = write_tree(fleet.home / "m", {"docs/README": b"one", "docs/readme": b"two"})

    for _ in range(2):
        result = fleet.coordinator.publish(folder).wait(quorum=2, grace=2)

    assert "cannot tell 'docs/readme' from 'README'" in result.missing["d2"]
    fleet.assert_holding(folder, "d1", "d3")
    assert not os.path.lexists(fleet.home / "d1/current/default")


def test_a_refused_model_is_relayed_but_never_shown_and_the_last_good_one_stays(make_fleet):
    fleet = make_fleet(4, start=False, mbit=8)
    log = fleet.home / "seen"
    for device in ("d1", "d2"):
        fleet.configure(device, accept_model=[sys.executable, "-c", PICKY, "{path}", "{channel}"], keep_models=1)
    fleet.configure("d1", on_model=["sh", "-c", f'echo "$0 $TREECAST_ROUND $TREECAST_METADATA" >> {log}', "{channel}"])
    good = write_tree(fleet.home / "good", TREE)
    fleet.start().send(good, channel="net", metadata={"a": 1})
    fleet.kill("d4")

    for _ in range(2):
        done = fleet.cli(
            "publish", "-", "--channel", "net", "--standing", input="bad" + os.urandom(200_000).hex(), status=1
        )

    assert "d1: accept_model refused it:" in done.stderr
    assert "loading... cannot load it in net" in done.stderr
    fleet.assert_holding(good, "d1", "d2", channel="net")
    assert read_model(fleet.home / "d1/current/net") == TREE
    assert "(in net)" in fleet.device("d1").problem
    assert "cannot load it" in fleet.agent_cli("check", "d1", status=1).stdout
    bad = fleet.latest("d3", "net").path.read_bytes()
    fleet.kill("d3")
    until(lambda: not fleet.device("d3").online)
    sent = fleet.metric("treecast_sent_bytes_total")
    fleet.start_agent("d4")
    fleet.wait_holding(bad, "d4", channel="net")
    assert fleet.metric("treecast_sent_bytes_total") - sent < len(bad) / 4
    fleet.send(b"fixed", ["d1"], channel="net")
    until(lambda: log.read_text().splitlines() == ['net 1 {"a": 1}', "net 4 {}"])
    assert list(fleet.home.glob("d1/models/net/.trial-*")) == []


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('echo warming up; sleep 1000 & echo $! > "$1"; wait', "time limit (accept_timeout: 1 s): warming up"),
        ('chmod u+w "$0"; printf x > "$0"', "the model changed"),
    ],
)
def test_a_command_that_hangs_or_spoils_the_model_accepts_nothing(make_fleet, script, words):
    fleet = make_fleet(1, start=False)
    fleet.configure(
        "d1", accept_model=["sh", "-c", script, "{path}", str(child := fleet.home / "pid")], accept_timeout=1
    )

    result = fleet.start().coordinator.publish(b"model").wait()

    assert (words in result.missing["d1"], fleet.latest("d1")) == (True, None)
    until(lambda: not (child.exists() and is_running(int(child.read_text()))))


def test_a_model_whose_trial_was_cut_short_is_tried_again_with_no_second_transfer(make_fleet, monkeypatch):
    monkeypatch.setattr("coordinator.api.STALL_SECONDS", 1)
    fleet = make_fleet(1, start=False)
    script = 'touch "$0/started"; until [ -e "$0/go" ] || [ ! -e "$0" ]; do sleep 0.05; done'
    fleet.configure("d1", accept_model=["sh", "-c", script, str(fleet.home)])
    delivery = fleet.start().coordinator.publish(folder := write_tree(fleet.home / "m", random_tree(0, 9, 50_000)))
    try:
        until((started := fleet.home / "started").exists)
        fleet.kill("d1")
        started.unlink()
        sent = fleet.metric("treecast_sent_bytes_total")
        fleet.start_agent("d1")
        until(lambda: "still trying" in delivery.wait(timeout=0).missing["d1"] and started.exists())
        assert Models(fleet.home / "d1").all() == []
    finally:
        threading.Timer(2, (fleet.home / "go").touch).start()

    assert delivery.wait().quorum_met
    fleet.assert_holding(folder)
    assert fleet.metric("treecast_sent_bytes_total") == sent


def test_a_folder_that_does_not_fit_takes_no_room_from_another_channel(make_fleet):
    fleet = make_fleet(1, start=False)
    mount_disk(fleet, fleet.home / "d1/models", "2000k")
    tiny_files = write_tree(fleet.home / "m", {str(number): b"x" for number in range(300)} | {"z": bytes(1_100_000)})

    result = fleet.start().coordinator.publish(tiny_files, channel="large").wait()

    assert "the disk is full: the model needs 2.3 MB" in result.missing["d1"]
    fleet.send(fleet.file(1_500_000))


def test_a_cloned_repository_travels_without_its_git_folder(make_fleet):
    fleet = make_fleet(1)
    (fleet.home / "clone/.git").mkdir(parents=True)
    for name in (".git/config", ".gitattributes", "weights"):
        (fleet.home / "clone" / name).write_text(name)

    fleet.cli("publish", fleet.home / "clone")

    assert sorted(path.name for path in fleet.latest("d1").path.iterdir()) == [".gitattributes", "weights"]
