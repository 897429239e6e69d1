import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.harness import free_port, run, until
from tests.harness.processes import is_running

ROOT = Path(__file__).parents[2]


def test_each_set_up_command_prints_the_next_and_nothing_is_overwritten(tmp_path):
    folder = tmp_path / "my fleet"

    assert f"treecast enroll --dir '{folder}'" in run("treecast", "init", "--dir", folder, "--host", "::1").stderr
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "never overwrites" in run("treecast", "init", "--dir", folder, "--host", "other", status=2).stderr
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before

    enroll = "treecast", "enroll", "--dir", folder, "--out", tmp_path
    assert f"treecast-agent run --dir {tmp_path}/007" in run(*enroll, "007", "no").stderr
    assert {stat.S_IMODE(key.stat().st_mode) for key in tmp_path.rglob("*.key")} == {0o600}
    assert "--replace" in run(*enroll, "new", "no", status=2).stderr
    assert "reserved" in run(*enroll, "new", "Coordinator", status=2).stderr
    assert "not a valid device id" in run(*enroll, "../up", status=2).stderr
    assert not (tmp_path / "new").exists()
    assert "no model" in run("treecast-agent", "latest", "--dir", tmp_path / "no", status=1).stderr
    assert "007" in run("treecast", "status", "--dir", folder).stdout
    assert "serve` is not running" in run("treecast", "publish", "--dir", folder, __file__, status=1).stderr
    assert "no port or scheme" in run("treecast", "init", "--dir", tmp_path / "x", "--host", "h:1", status=2).stderr


def test_neither_end_takes_the_others_folder_for_its_own(make_fleet):
    fleet = make_fleet(1, start=False)
    before = set(fleet.home.rglob("*"))

    for words in (["join", "TOKEN"], ["run"], ["wait"], ["check"]):
        assert "the coordinator's folder" in run("treecast-agent", *words, "--dir", fleet.folder, status=2).stderr
    for words in (["init", "--host", "a"], ["publish", __file__]):
        assert "the agent's folder" in run("treecast", *words, "--dir", fleet.home / "d1", status=2).stderr
    assert set(fleet.home.rglob("*")) == before


@pytest.mark.parametrize("setting", ["relay_port", "join_port", "metrics_port", "broker.port"])
def test_a_port_in_use_is_named_with_its_setting(make_fleet, setting):
    fleet = make_fleet(0, start=False, supervised=True)
    port = fleet.settings.broker.port if setting == "broker.port" else getattr(fleet.settings, setting)

    with socket.create_server(("127.0.0.1", port)):
        message = fleet.cli("serve", status=2).stderr

    assert f"port {port}" in message
    assert setting in message


def test_an_agent_says_when_its_folder_or_its_chosen_port_is_taken(make_fleet):
    fleet = make_fleet(1)
    assert "already running" in fleet.agent_cli("run", "d1", status=1).stderr

    fleet.kill("d1")
    fleet.configure("d1", relay_port=fleet.settings.relay_port)
    assert "change relay_port" in fleet.agent_cli("run", "d1", status=2).stderr


def test_serve_restarts_its_mosquitto_and_never_leaves_it_behind(make_fleet):
    fleet = make_fleet(1, supervised=True)
    serve = psutil.Process(fleet.processes["coordinator"].pid)
    serve.children()[0].kill()

    fleet.send(b"after the restart")

    (mosquitto,) = serve.children()
    serve.kill()
    until(lambda: not is_running(mosquitto.pid))


def test_a_device_enrolled_while_serve_runs_takes_part_under_an_announced_name(make_fleet):
    fleet = make_fleet(0)
    fleet.cli("enroll", "--out", fleet.home, "007")
    fleet.configure("007", relay_port=(port := free_port()), announce=f"localhost:{port}")
    fleet.start_agent("007")
    fleet.wait_online("007")

    assert fleet.send(b"hello").delivered == ["007"]
    assert fleet.device("007").reachable


def test_the_two_ends_never_import_each_other_and_the_agent_stays_light():
    def imported(*modules):
        code = f"import sys, {', '.join(modules)}; print(*{{name.split('.')[0] for name in sys.modules}})"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not imported("edge_agent.cli", "edge_agent.service.main") & {
        "coordinator",
        "rich",
        "numpy",
        "flwr",
        "jinja2",
    }
    for package, banned in (
        ("coordinator", ("edge_agent", "flwr")),
        ("edge_agent", ("coordinator", "flwr")),
        ("treecast_core", ("coordinator", "edge_agent", "flwr")),
    ):
        lines = [line.split() for path in (ROOT / package).rglob("*.py") for line in path.read_text().splitlines()]
        names = {line[1].split(".")[0] for line in lines if len(line) > 1 and line[0] in ("import", "from")}
        assert "treecast_core" in names
        assert not names & set(banned)


def test_a_running_agent_does_not_load_what_paho_needs_only_for_proxies(make_fleet):
    fleet = make_fleet(1)
    fleet.kill("d1")
    fleet.start_agent("d1", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})

    fleet.wait_online().send(b"model")

    imported = (fleet.home / "d1.log").read_text()
    assert ("paho.mqtt.client" in imported, "http.client" in imported) == (True, False)
