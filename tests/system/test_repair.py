"""In a binary tree of five, d1 feeds d3 and d4."""

import os
import resource
import shutil
import signal
import subprocess
from glob import glob

import pytest

from coordinator import history
from tests.harness import damage, mount_disk, until

OTHERS = ["d2", "d3", "d4", "d5"]
SIZE = 800_000
REPORTED_AS = {
    "killed": "parent_lost",
    "frozen": "parent_lost",
    "silent": "parent_lost",
    "heartbeats": "parent_stalled",
    "trickles": "parent_stalled",
    "lies": "bad_chunk",
    "oversized": "bad_frame",
}


@pytest.mark.parametrize("broker_down", [False, True], ids=["broker up", "broker down"])
@pytest.mark.parametrize("fault", REPORTED_AS)
def test_the_subtree_of_a_bad_relay_still_finishes(make_fleet, fault, broker_down):
    signals = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
    fleet = make_fleet(5, start=False, mbit=4).start({} if fault in signals else {"d1": fault})
    file = fleet.file(SIZE if fault in signals else SIZE // 2)
    delivery = fleet.coordinator.publish(file, topology="binary")
    for device in fleet.ids:
        fleet.partial(device)
    if broker_down:
        fleet.broker.stop()
    if fault in signals:
        fleet.wait_written("d3", 20_000)
        fleet.processes["d1"].send_signal(signals[fault])

    fleet.wait_holding(file, *OTHERS)

    if broker_down:
        fleet.broker.start()
    if broker_down or fault == "frozen":
        until(lambda: {"d1"} == {error.sender for error in fleet.errors(REPORTED_AS[fault])})
    assert {error.sender for error in fleet.errors("bad_chunk")} <= {"d1"}  # Nobody passed a bad chunk on.
    until(lambda: set(OTHERS) <= set(delivery.wait(quorum=4, timeout=1).delivered))


@pytest.mark.parametrize("moment", ["in a write", "before the sync", "before the rename", "after the rename"])
def test_an_agent_that_dies_keeps_its_last_model_and_resumes_with_what_it_had(make_fleet, moment):
    fleet = make_fleet(1, mbit=8)
    fleet.send(b"previous")
    fleet.kill("d1")
    doomed, file = fleet.start_agent("d1", f"dies {moment}"), fleet.file(SIZE)
    delivery = fleet.coordinator.publish(file)
    assert doomed.wait(60) == 9
    assert fleet.holds("d1", file if moment == "after the rename" else b"previous")
    sent_before = fleet.metric("treecast_sent_bytes_total")

    fleet.start_agent("d1")

    fleet.wait_holding(file)
    until(lambda: delivery.wait(timeout=1).quorum_met)
    sent_again = fleet.metric("treecast_sent_bytes_total") - sent_before
    assert sent_again <= (SIZE - 15 * 8192 if moment == "in a write" else 0)
    until(lambda: not list((fleet.home / "d1/incoming").iterdir()))


def test_a_partial_file_that_rots_is_caught_by_the_whole_file_check(make_fleet):
    fleet = make_fleet(1, mbit=2)
    delivery = fleet.coordinator.publish(file := fleet.file(SIZE))
    fleet.wait_written("d1", 50_000)
    damage(fleet.partial("d1"), 10_000)

    result = delivery.wait()

    fleet.assert_holding(file)
    assert [error.chunk for error in fleet.errors("stored_chunk")] == [1]
    assert result.wire_bytes < 1.1 * SIZE


def test_a_relay_whose_stored_model_rots_passes_nothing_bad_on_and_heals(make_fleet):
    fleet = make_fleet(2, mbit=40)
    fleet.kill("d2")
    until(lambda: not fleet.device("d2").online)
    fleet.coordinator.publish(file := fleet.file(12_000_000)).wait(quorum=1)
    # This is in every stripe, and long gone from the relay's memory.
    damage(fleet.latest("d1").path, *range(6_000_000, 6_300_000, 16384))
    fleet.start_agent("d2")

    fleet.wait_holding(file)

    assert {error.device for error in fleet.errors("stored_chunk")} == {"d1"}
    assert fleet.errors("bad_chunk") == []


def test_a_damaged_snapshot_fails_the_round_with_its_cause_and_publishing_again_heals_it(make_fleet):
    fleet = make_fleet(1, mbit=8)
    delivery = fleet.coordinator.publish(file := fleet.file(4 * SIZE))
    damage(fleet.folder / "models" / delivery.sha256, 4 * SIZE - 100)

    assert "publish it again" in delivery.wait().missing["d1"]
    assert "Round 1 is stuck: the coordinator's copy of the file is damaged" in fleet.cli("status").stdout
    assert [error.device for error in fleet.errors("stored_chunk")] == ["coordinator"]
    fleet.send(file)
    assert "stuck" not in fleet.cli("status").stdout


@pytest.mark.parametrize("trouble", ["quota", "full", "read-only"])
def test_a_device_that_cannot_store_says_why_is_bypassed_and_recovers(make_fleet, trouble):
    fleet = make_fleet(5, start=False)
    home = fleet.home / "d1"
    if trouble != "quota":
        shutil.copytree(home, fleet.home / "saved")
        mount_disk(fleet, home, "400k")
        shutil.copytree(fleet.home / "saved", home, dirs_exist_ok=True)
    fleet.start().send(b"previous")

    def set_disk(*, broken):
        if trouble == "quota":
            resource.prlimit(fleet.processes["d1"].pid, resource.RLIMIT_FSIZE, (100_000 if broken else -1, -1))
        else:
            options = "rw,size=9m" if not broken else "ro" if trouble == "read-only" else "rw"
            until(lambda: subprocess.run(["mount", "-o", f"remount,{options}", home]).returncode == 0)

    set_disk(broken=True)
    result = fleet.json("publish", file := fleet.file(SIZE), "--topology", "binary", status=1)

    assert result["delivered"] == OTHERS
    assert {"quota": "too large", "full": "disk is full", "read-only": "Read-only"}[trouble] in result["missing"]["d1"]
    assert fleet.holds("d1", b"previous")
    until(lambda: fleet.errors("disk"))
    set_disk(broken=False)
    fleet.wait_holding(file)


@pytest.mark.parametrize("victim", ["broker", "coordinator"])
def test_a_waiting_publish_rides_out_a_restart(make_fleet, victim):
    fleet = make_fleet(4, mbit=2)
    file = fleet.file(SIZE)
    publish = fleet.spawn("publish", fleet.processes["coordinator"].args[0], "publish", "--dir", fleet.folder, file)
    fleet.wait_written("d4", 50_000)

    fleet.broker.stop()
    if victim == "coordinator":
        fleet.kill("coordinator")
        fleet.start_coordinator()
    fleet.broker.start()

    assert publish.wait(120) == 0
    fleet.assert_holding(file)


def test_a_device_that_was_off_gets_its_target_from_a_broker_that_lost_everything(make_fleet):
    fleet = make_fleet(2)
    fleet.kill("d2")
    fleet.coordinator.publish(b"for both").wait(quorum=1)
    fleet.send(b"for one", ["d1"])
    fleet.broker.stop()
    fleet.broker.start()

    fleet.start_agent("d2")

    fleet.wait_holding(b"for both", "d2")


@pytest.mark.parametrize("devices_are_on", [True, False])
def test_a_coordinator_restored_from_an_old_backup_goes_on_from_the_latest_round(make_fleet, devices_are_on):
    fleet = make_fleet(2)
    fleet.send(b"one")
    fleet.cli("backup", fleet.home / "backup.tar.gz")
    for model in (b"two", b"three", b"four"):
        fleet.send(model)
    for name in ("coordinator", *([] if devices_are_on else fleet.ids)):
        fleet.kill(name)
    fleet.broker.stop()
    shutil.rmtree(fleet.folder)
    fleet.folder.mkdir()
    subprocess.run(["tar", "xzf", fleet.home / "backup.tar.gz", "-C", fleet.folder], check=True)
    fleet.broker.start()
    fleet.start_coordinator()
    if devices_are_on:
        fleet.wait_online().assert_holding(b"four")

    delivery = fleet.coordinator.publish(b"five")
    for device in [] if devices_are_on else fleet.ids:
        fleet.start_agent(device)

    fleet.wait_holding(b"five")
    assert until(lambda: (result := delivery.wait(timeout=1)).quorum_met and result).round == 5


def test_a_newer_round_takes_over_some_devices_and_the_rest_finish_the_older(make_fleet):
    fleet = make_fleet(5, mbit=4)
    older = fleet.coordinator.publish(file := fleet.file(2 * SIZE), topology="binary")
    fleet.wait_written("d3", 20_000)

    fleet.send(b"newer", ["d1", "d2"])

    assert older.wait().missing == dict.fromkeys(["d1", "d2"], "given the newer round 2")
    fleet.assert_holding(file, "d3", "d4", "d5")
    assert not list(fleet.home.glob("d1/incoming/*"))


def test_cancel_stops_a_round_and_leaves_the_previous_model(make_fleet):
    fleet = make_fleet(2, mbit=1)
    fleet.send(b"previous")
    delivery = fleet.coordinator.publish(fleet.file(4 * SIZE))
    fleet.wait_written("d1", 10_000)

    fleet.cli("cancel")

    assert delivery.wait().missing == dict.fromkeys(fleet.ids, "the round was cancelled")
    until(lambda: not list(fleet.home.glob("d?/incoming/*")))
    fleet.assert_holding(b"previous")
    assert not (fleet.folder / "models" / delivery.sha256).exists()
    for _ in ("from serve", "from the registry"):
        assert "0 behind their target" in fleet.cli("status").stdout
        fleet.kill("coordinator")
    fleet.start_coordinator()
    assert "0 behind their target" in fleet.cli("status").stdout
    fleet.send(b"next")


def test_a_transfer_outlasts_the_keep_alive_many_times(make_fleet):
    fleet = make_fleet(1, start=False, mbit=0.6).start({"d1": "keeps alive briefly"})

    fleet.send(fleet.file(SIZE))

    assert len(history.past_round(fleet.folder, 1).outcomes["d1"].timeline) > 10
    assert (fleet.home / "d1.log").read_text().count("Connected to the broker") == 1


def test_a_device_that_thinks_it_is_1970_takes_part(make_fleet):
    if not (library := glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        pytest.skip("libfaketime is not installed")
    fleet = make_fleet(3)
    fleet.kill("d1")
    clock = {
        "LD_PRELOAD": library[0],
        "FAKETIME": "@1970-01-01 00:00:30",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "TZ": "UTC",
    }
    fleet.start_agent("d1", env=os.environ | clock | {"FAKETIME_FORCE_MONOTONIC_FIX": "0"})
    until(lambda: "1970-01-01" in (fleet.home / "d1.log").read_text().rpartition("Device d1")[0])
    until(lambda: (fleet.home / "d1.log").read_text().count("Connected to the broker") == 2)

    fleet.wait_online().send(fleet.file(100_000), topology="binary")
