"""Each archive holds a coordinator and a device as a release left them. Its keys protect nothing. Never remake one."""

import asyncio
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from coordinator import history
from coordinator.admin import mosquitto
from coordinator.settings import load
from edge_agent import settings as agent_settings
from edge_agent.storage.state import StateFile
from tests.weights import training
from treecast_core.protocol.trust import Mark
from treecast_core.system.bundle import device_credentials
from treecast_core.system.disk import Disk

ARCHIVES = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_fleet_from_an_earlier_release_opens_whole_and_carries_on(make_fleet, archive):
    fleet, (_, second, third) = make_fleet(1, start=False), training(3, count=8000)
    here = {name: yaml.safe_load((fleet.home / name).read_text()) for name in ("c/coordinator.yaml", "d1/agent.yaml")}
    for name in ("c", "d1"):
        shutil.rmtree(fleet.home / name)
    with tarfile.open(archive) as stored:
        stored.extractall(fleet.home, filter="data")
    for name, fresh in here.items():
        ports = {key: value for key, value in fresh.items() if key.endswith("_port") or key == "broker"}
        (fleet.home / name).write_text(yaml.safe_dump(yaml.safe_load((fleet.home / name).read_text()) | ports))
    mosquitto.write_files(fleet.folder, load(fleet.folder))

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
    with tarfile.open(ARCHIVES[0]) as stored:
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
