import os
import sqlite3
from contextlib import closing

import pytest

from coordinator.rounds.retention import MAX_BASES
from tests.harness import mount_disk, until


def snapshots(fleet):
    return set(os.listdir(fleet.folder / "models"))


def test_delivered_rounds_leave_only_a_few_bases_and_an_absent_device_keeps_its_own(make_fleet):
    fleet = make_fleet(MAX_BASES + 3)
    fleet.kill("d1")
    awaited = fleet.coordinator.publish(b"for the absent one", ["d1"]).sha256

    delivered = [fleet.send(device.encode(), [device]).sha256 for device in fleet.ids[1:]]

    until(lambda: snapshots(fleet) == {awaited, *delivered[-MAX_BASES:]})
    fleet.cli("revoke", "d1")
    until(lambda: snapshots(fleet) == set(delivered[-MAX_BASES:]))


def test_bases_give_way_on_a_full_disk_and_then_the_rounds_that_hold_it_are_named(make_fleet):
    fleet = make_fleet(3, start=False)
    mount_disk(fleet, fleet.folder / "models", "2800k")
    fleet.start()
    for device in fleet.ids:
        fleet.send(fleet.file(1_000_000), [device])
    for device in ("d1", "d2"):
        fleet.kill(device)
        fleet.coordinator.publish(fleet.file(1_000_000), [device])

    message = fleet.cli("publish", file := fleet.file(1_000_000), "--to", "d3", status=1).stderr

    assert all(part in message for part in ("round 4: 1.0 MB, for d1", "round 5: 1.0 MB, for d2", "treecast cancel"))
    fleet.cli("cancel", "--round", 4)
    fleet.send(file, ["d3"])


def overwrite(path, offset, length):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xfe" * length)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


DAMAGE = {
    "missing": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, 5000),
    "not a database": lambda path: overwrite(path, 0, 200),
    "bad pages": lambda path: overwrite(path, 4096, 30_000),
    "a bad record": lambda path: execute(path, "UPDATE devices SET enrolment = x'c1'"),
    "a lost table": lambda path: execute(path, "DROP TABLE devices"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_registry_is_named_with_the_way_out(make_fleet, how):
    fleet = make_fleet(1, start=False)

    DAMAGE[how](fleet.folder / "registry.db")

    for words in (["status"], ["serve", "--no-broker"], ["revoke", "d1"]):
        assert "Restore it from a backup" in fleet.cli(*words, status=1).stderr
