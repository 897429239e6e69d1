"""Each archive holds a coordinator and a device as a release left them. Its keys protect nothing. Never remake one."""

import asyncio
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from coordinator import Coordinator, history
from coordinator.admin import mosquitto
from coordinator.settings import load
from edge_agent import settings as agent_settings
from edge_agent.storage.state import StateFile
from tests.folders import write_tree
from tests.weights import training
from treecast_core.protocol.trust import Mark
from treecast_core.system.bundle import device_credentials
from treecast_core.system.disk import Disk

STORED = Path(__file__).parents[1] / "stored"


def stored_fleet(make_fleet, archive):
    fleet = make_fleet(1, start=False)
    here = {name: yaml.safe_load((fleet.home / name).read_text()) for name in ("c/coordinator.yaml", "d1/agent.yaml")}
    for name in ("c", "d1"):
        shutil.rmtree(fleet.home / name)
    with tarfile.open(STORED / archive) as stored:
        stored.extractall(fleet.home, filter="data")
    for name, fresh in here.items():
        ports = {key: value for key, value in fresh.items() if key.endswith("_port") or key == "broker"}
        (fleet.home / name).write_text(yaml.safe_dump(yaml.safe_load((fleet.home / name).read_text()) | ports))
    mosquitto.write_files(fleet.folder, load(fleet.folder))
    return fleet


def test_a_fleet_in_format_1_opens_whole_and_carries_on(make_fleet):
    fleet, (_, second, third) = stored_fleet(make_fleet, "format-1.tar.gz"), training(3, count=8000)

    fleet.assert_holding(second)
    view = fleet.start().view()

    assert (view.round, view.revoked, view.devices[0].site, view.devices[0].labels) == (2, ["d2"], "lab", ["blue"])
    assert [(error.device, error.round) for error in fleet.errors("command")] == [("d2", 1), ("d2", 2)]
    assert fleet.json("show", "--round", 1)["size"] == len(second)
    assert "expires" in fleet.cli("token", "--list").stdout
    result = fleet.send(third)
    assert (result.round, result.wire_bytes < 0.6 * len(third)) == (3, True)
    assert (fleet.home / "d1/current/default").read_bytes() == third
    assert [each["channel"] for each in fleet.json("rounds")] == ["default"] * 3


def test_format_1_becomes_the_default_channel_with_its_counters_and_its_rotated_key(tmp_path):
    with tarfile.open(STORED / "format-1.tar.gz") as stored:
        stored.extractall(tmp_path, filter="data")
    folder = tmp_path / "d1"

    def opened():
        return StateFile(folder, agent_settings.load(folder), device_credentials(folder).fingerprint())

    async def save(state_file):
        with Disk() as disk:
            await state_file.save(disk)

    asyncio.run(save(before := opened()))

    assert not list(folder.glob("state/v1-*"))
    for each in (before, opened()):
        assert (each.trust.generation, each.trust.marks, each.trust.key) == (
            1,
            {"default": Mark(2, 1)},
            before.trust.key,
        )
        assert each.stored_target("default").config.round == 2
    (device,) = history.last_known_fleet(tmp_path / "c").devices
    assert (device.channels["default"].target, device.channels["default"].round) == (2, 2)


def test_a_fleet_in_format_2_opens_whole_and_carries_on(make_fleet):
    fleet, (first, second, third) = stored_fleet(make_fleet, "format-2.tar.gz"), training(3, count=8000)
    tree = {"sub/weights": first, "run.sh": b"#!/bin/sh", "empty": None}

    assert (fleet.holds("d1", second), fleet.holds("d1", tree, "net")) == (True, True)
    assert fleet.latest("d1", "net").metadata == {"lr": 0.5}
    channels = fleet.start().view().channels
    assert {name: (each.round, each.standing) for name, each in channels.items()} == {
        "default": (2, []),
        "net": (3, [3]),
    }
    fleet.cli("enroll", "--out", fleet.home, "late")
    fleet.start_agent("late")
    fleet.wait_holding(tree, "late", channel="net")
    result = fleet.send(write_tree(fleet.home / "next", tree | {"sub/weights": second}), ["d1"], channel="net")
    assert (result.round, result.wire_bytes < 0.6 * len(second)) == (5, True)
    assert fleet.send(third, ["d1"]).wire_bytes < 0.6 * len(third)


def test_a_stored_reply_and_an_operator_carry_on(make_fleet):
    fleet = stored_fleet(make_fleet, "format-2-replies.tar.gz").start()
    (fleet.home / "laptop/operator.yaml").write_text(
        f"coordinator: 127.0.0.1\ncoordinator_port: {fleet.settings.relay_port}"
    )

    mean = Coordinator(fleet.home / "laptop").delivery(1).average(timeout=60)

    assert (mean.weights, mean.metrics, list(mean.arrays)) == ({"d1": 3}, {"d1": {"loss": 0.5}}, ["w", "steps"])
    assert (mean.arrays["w"], mean.arrays["steps"]) == (pytest.approx([1.5, -2]), 8)
