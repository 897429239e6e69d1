"""Each archive holds a coordinator and a device as a release left them. Its keys protect nothing. Never remake one."""

import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from coordinator.admin import mosquitto
from coordinator.settings import load
from tests.weights import training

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
