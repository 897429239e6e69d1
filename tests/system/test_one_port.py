"""One port for everything, and operators on other machines."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import yaml

from coordinator import Coordinator, TreecastError, settings
from coordinator.rounds import snapshots
from edge_agent import Models
from tests.folders import random_tree, write_tree
from tests.harness import free_port, until
from tests.harness.disks import mount_disk
from tests.harness.fleet import run
from treecast_core.system.bundle import device_credentials

# As a system that is not Linux would run the command.
ELSEWHERE = """
import os, socket, sys
for name in ("O_PATH", "posix_fadvise", "posix_fallocate", "memfd_create", "sched_getaffinity"):
    vars(os).pop(name, None)
del socket.AF_UNIX, socket.send_fds
from coordinator.cli import main
main()
"""


def test_joining_the_broker_and_chunks_share_one_port(make_fleet):
    fleet = make_fleet(1, supervised=True, port=(one := free_port()), relay_port=0, join_port=one)
    port = fleet.settings.port
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        fleet.agent_cli("join", "d2", fleet.cli("token").stdout, "--id", "d2")
        agent = psutil.Process(fleet.start_agent("d2").pid)
        fleet.wait_online("d1", "d2").send(fleet.file(300_000))

    assert "FAIL" not in fleet.agent_cli("check", "d2").stdout
    serve = psutil.Process(fleet.processes["coordinator"].pid)
    listening = [
        each.laddr
        for process in (serve, *serve.children())
        for each in process.net_connections()
        if each.status == "LISTEN"
    ]
    assert {address.port for address in listening if address.ip != "127.0.0.1"} == {port}
    assert fleet.settings.broker.port not in {each.raddr.port for each in agent.net_connections() if each.raddr}
    fleet.cli("revoke", "d2")
    until(
        lambda: (
            "FAIL broker"
            in subprocess.run(
                [*agent.cmdline()[:2], "check", *agent.cmdline()[3:]], capture_output=True, text=True
            ).stdout
        )
    )
    fleet.wait_online("d1")


def test_init_with_one_port_turns_the_others_off_and_an_old_fleet_can_add_one(make_fleet, tmp_path):
    run("treecast", "init", "--dir", tmp_path / "new", "--host", "example.org", "--port", 443)
    chosen = settings.load(tmp_path / "new")
    assert (chosen.port, chosen.relay_port, chosen.join_port) == (443, 0, 443)

    fleet = make_fleet(1, start=False)
    path, port = fleet.folder / "coordinator.yaml", free_port()
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"port": port}))
    fleet.enroll("d2")
    fleet.ids.append("d2")

    fleet.start().send(b"for both")

    assert (fleet.home / "d2/agent.yaml").read_text().count(f"port: {port}") == 2


def test_an_operator_publishes_averages_collects_and_looks_but_changes_no_membership(make_fleet):
    fleet = make_fleet(2)
    fleet.cli("operator", "laptop", "--out", folder := fleet.home / "operator")

    def remotely(command, *words, status=0):
        done = subprocess.run(
            [sys.executable, "-c", ELSEWHERE, command, "--dir", folder, *words], capture_output=True, text=True
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    remotely("publish", tree := write_tree(fleet.home / "tree", random_tree(0, 5, 300_000)), "--channel", "files")
    fleet.assert_holding(tree, channel="files")
    delivery = Coordinator(folder).publish({"w": np.zeros(500_000, "f4")})
    for number, name in enumerate(fleet.ids):
        (models := Models(fleet.home / name)).reply(models.wait_for(timeout=60), {"w": np.full(500_000, number, "f4")})
    assert delivery.average().arrays["w"] == pytest.approx(0.5)
    assert "2 of 2 replies count" in remotely("collect", "--out", fleet.home / "replies")
    assert "2 of 2 replies count" in remotely("average", "--out", fleet.home / "mean")
    for words in (["rounds", "--json"], ["show", "--json"], ["errors"], ["show", "--round", "1"]):
        assert remotely(*words) == fleet.cli(*words).stdout
    assert "2 replied" in remotely("status")
    remotely("report", "--out", fleet.home / "round.html")
    assert "No device 'nobody'" in remotely("publish", __file__, "--to", "nobody", status=2)
    assert "the fleet's keys" in remotely("publish", folder, status=2)
    for words in (
        ["enroll", "--out", fleet.home, "d9"],
        ["revoke", "d1"],
        ["token"],
        ["rotate-key"],
        ["operator"],
    ):
        assert "operator's folder" in remotely(*words, status=2)
    assert sorted(path.name for path in folder.rglob("*.*")) == [
        "ca.crt",
        "operator.crt",
        "operator.key",
        "operator.yaml",
    ]
    fleet.kill("coordinator")
    assert "Cannot reach" in remotely("status", status=1)


def test_a_revoked_operator_and_a_device_are_refused(make_fleet):
    fleet = make_fleet(1)
    for name in ("laptop", "stolen"):
        fleet.cli("operator", name, "--out", fleet.home / name)
    assert fleet.cli("operator").stdout.split() == ["laptop", "stolen"]
    (fleet.folder / "keys/operators/damaged.crt").write_text("half a certif")
    device, coordinator = device_credentials(fleet.home / "d1"), Coordinator(fleet.home / "laptop")
    for source, name in ((device.key, "operator.key"), (device.certificate, "operator.crt")):
        (fleet.home / "stolen/keys" / name).write_bytes(source.read_bytes())
    with pytest.raises(TreecastError, match="refuses this operator"):
        Coordinator(fleet.home / "stolen").online()

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(coordinator.publish(b"model").average, timeout=100)
        until(lambda: fleet.view().notes)
        fleet.cli("revoke", "laptop")
        with pytest.raises(TreecastError, match="refuses this operator"):
            waiting.result()
    assert fleet.device("d1").online


def test_spare_snapshots_give_way_to_an_operators_model(make_fleet):
    fleet = make_fleet(1)
    fleet.cli("operator", "laptop", "--out", folder := fleet.home / "operator")
    mount_disk(fleet, fleet.folder / snapshots.FOLDER, snapshots.HEADROOM_BYTES + 25_000_000)
    fleet.send(fleet.file(10_000_000), channel="earlier")

    assert Coordinator(folder).publish(fleet.file(10_000_000)).wait().quorum_met
    with pytest.raises(TreecastError, match="Make room there"):
        Coordinator(folder).publish(fleet.file(20_000_000))
