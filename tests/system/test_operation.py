import re
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from msgspec.structs import replace

from coordinator import TreecastError, client, control
from tests.harness import run, until
from tests.harness.fleet import BIN
from treecast_core import __version__
from treecast_core.protocol.joining import Token


def join(fleet, folder, token, *words, status=0):
    return run("treecast-agent", "join", "--dir", fleet.home / folder, token, *words, status=status)


def test_one_token_enrols_many_devices_until_it_is_withdrawn_or_expires(make_fleet):
    fleet = make_fleet(1)
    token = fleet.cli("token", "--label", "batch").stdout
    assert token.count("\n") == 1

    default = join(fleet, "a", token).stdout.strip()
    join(fleet, "b", token, "--id", "b")
    assert f"'{default}' is taken" in join(fleet, "again", token, status=1).stderr  # So the default id is stable.
    assert "'d1' is taken" in join(fleet, "thief", token, "--id", "d1", status=1).stderr
    assert "already belongs" in join(fleet, "b", token, status=2).stderr
    assert "not a whole join token" in join(fleet, "cut", token[:40], status=2).stderr
    fleet.start_agent("a")
    fleet.start_agent("b")
    fleet.wait_online(default, "b")
    assert fleet.json("publish", fleet.file(9), "--label", "batch")["delivered"] == sorted([default, "b"])

    fleet.cli("token", "--withdraw", fleet.cli("token", "--list").stdout.split()[0])
    for dead in (token, fleet.cli("token", "--expires", "0s").stdout):
        assert "expired or was withdrawn" in join(fleet, "late", dead, "--id", "late", status=1).stderr


def test_a_device_does_not_join_an_impostor_and_guessing_is_slowed(make_fleet):
    fleet, impostor = make_fleet(0), make_fleet(0, name="impostor")
    token = Token.parse(fleet.cli("token").stdout)

    redirected = replace(token, port=impostor.settings.join_port)
    assert "not the coordinator" in join(fleet, "a", redirected, status=1).stderr
    assert not (fleet.home / "a/agent.yaml").exists()
    until(lambda: "Too many joins" in join(fleet, "a", replace(token, secret=b"guess"), status=1).stderr)


def test_a_token_in_the_image_joins_on_first_boot_even_if_the_coordinator_comes_later(make_fleet):
    fleet = make_fleet(0, start=False)
    (fleet.home / "image").mkdir()
    (fleet.home / "image/token").write_text(fleet.cli("token").stdout + "\r\n")
    fleet.start_agent("image")
    until(lambda: "Cannot reach" in (fleet.home / "image.log").read_text())

    fleet.start()

    until(fleet.coordinator.online)
    fleet.coordinator.publish(b"welcome")
    fleet.wait_holding(b"welcome", "image")
    assert not (fleet.home / "image/token").exists()


def test_clones_are_named_and_disturb_nobody(make_fleet):
    fleet = make_fleet(4, mbit=8)
    shutil.copytree(fleet.home / "d1", fleet.home / "clone", ignore=shutil.ignore_patterns(".bell"))
    fleet.start_agent("clone")

    until(lambda: "cloned" in (fleet.device("d1").problem or ""))
    fleet.coordinator.publish(file := fleet.file(600_000))

    fleet.wait_holding(file, *fleet.ids, "clone")
    assert {error.device for error in fleet.errors("cloned")} == {"d1"}
    assert all("d1" not in tree.values() for tree in fleet.parents())


def test_the_coordinator_moves_to_another_address_without_enrolling_again(make_fleet):
    fleet = make_fleet(1, supervised=True)
    fleet.kill("coordinator")
    settings = fleet.folder / "coordinator.yaml"
    settings.write_text(settings.read_text().replace("\nhost: 127.0.0.1", "\nhost: 127.0.0.2"))
    fleet.start_coordinator()
    fleet.wait_online().send(b"announced")
    fleet.kill("coordinator")
    config = fleet.folder / "mosquitto.conf"  # From now on the old address is dead.
    config.write_text(
        config.read_text().replace(f"{fleet.settings.broker.port}\n", f"{fleet.settings.broker.port} 127.0.0.2\n")
    )
    settings.write_text(settings.read_text().replace("  host: ''", "  host: 127.0.0.2"))
    fleet.spawn("mosquitto", "/usr/sbin/mosquitto", "-c", config)

    until(lambda: (fleet.home / "d1.log").read_text().count("Connected to the broker") == 3)


def test_a_metered_device_relays_only_inside_its_site_and_a_site_is_fed_once(make_fleet):
    fleet = make_fleet(6, mbit=8)
    fleet.cli("set", "d1", "d2", "d3", "--site", "farm", "--metered")
    fleet.cli("set", "d4", "--metered")

    fleet.send(fleet.file(600_000))

    farm = {"d1", "d2", "d3"}
    for tree in fleet.parents():
        assert [tree[device] in farm for device in sorted(farm)].count(False) == 1
        assert not {tree["d4"], tree["d5"], tree["d6"]} & {*farm, "d4"}
    assert "metered" in fleet.cli("status").stdout


def test_another_member_feeds_a_site_when_its_gateway_dies(make_fleet):
    fleet = make_fleet(4, mbit=4)
    fleet.cli("set", *fleet.ids, "--site", "farm")
    fleet.coordinator.publish(file := fleet.file(1_500_000))
    (gateway,) = {child for child, parent in fleet.parents()[0].items() if parent == "coordinator"}
    fleet.wait_written(gateway, 100_000)

    fleet.kill(gateway)

    fleet.wait_holding(file, *set(fleet.ids) - {gateway})
    for tree in fleet.parents():
        assert len({child for child, parent in tree.items() if parent == "coordinator"} - {gateway}) == 1


def test_rates_are_learnt_and_remembered_across_a_restart(make_fleet):
    fleet = make_fleet(1, mbit=2)
    fleet.send(fleet.file(600_000))
    learnt = fleet.view().up_mbit
    fleet.processes["coordinator"].terminate()
    assert fleet.processes["coordinator"].wait() == 0

    fleet.start_coordinator()

    assert learnt
    assert fleet.view().up_mbit == learnt


def test_report_metrics_and_watch_show_a_round(make_fleet):
    fleet = make_fleet(2)
    fleet.send(b"one", name="<script>alert(1)<script>")

    page = (fleet.home / fleet.cli("report", cwd=fleet.home).stdout.strip()).read_text()
    assert all(text in page for text in ("2 of 2", "&lt;script&gt;", "Timeline", ">d2<"))
    assert "<script" not in page
    assert "://" not in page
    assert "left alone" in fleet.cli("report", "--out", fleet.file(9), status=2).stderr
    assert "no record of round 9" in fleet.cli("errors", "--round", 9, status=1).stderr

    assert fleet.metric("treecast_round_delivered") == 2
    listening = {each.laddr for each in psutil.Process(fleet.processes["coordinator"].pid).net_connections()}
    assert ("127.0.0.1", fleet.settings.metrics_port) in listening

    watch = subprocess.Popen(
        [BIN / "treecast", "status", "--dir", fleet.folder, "--watch", "--json"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    )
    assert all(b'"round":1' in watch.stdout.readline() for _ in range(2))
    time.sleep(0.1)
    watch.send_signal(signal.SIGINT)
    assert watch.wait() == 0


def test_check_tells_why_a_device_gets_no_models(make_fleet):
    fleet = make_fleet(1)
    assert "can dial this device" in fleet.agent_cli("check", "d1").stdout
    assert (fleet.home / "d1.log").read_text().count("Connected to the broker") == 1

    fleet.kill("d1")
    fleet.broker.stop()
    text = fleet.agent_cli("check", "d1", status=1).stdout
    assert all(cause in text for cause in ("it is not running", "nothing listens"))
    fleet.configure("d1", id="renamed", coordinator_port=fleet.settings.join_port + 500)
    fleet.configure("d1", on_model=["/nowhere"], relay_port=fleet.settings.relay_port)
    text = fleet.agent_cli("check", "d1", status=1).stdout
    assert all(cause in text for cause in ("it names d1, not renamed", "/nowhere", "change relay_port"))


def test_a_device_revoked_while_serve_is_down_keeps_no_target_when_it_is_enrolled_again(make_fleet):
    fleet = make_fleet(2)
    fleet.send(b"one")
    fleet.kill("coordinator")
    fleet.cli("revoke", "d2")
    fleet.start_coordinator()

    fleet.cli("enroll", "--out", fleet.home / "new", "--replace", "d2")

    assert fleet.device("d2").target is None


def test_running_out_of_open_files_costs_only_time(make_fleet):
    fleet = make_fleet(1, mbit=4)
    delivery = fleet.coordinator.publish(file := fleet.file(2_000_000))
    fleet.wait_written("d1", 10_000)
    serve = fleet.processes["coordinator"].pid
    limits = resource.prlimit(serve, resource.RLIMIT_NOFILE)
    resource.prlimit(serve, resource.RLIMIT_NOFILE, (1, limits[1]))
    asking = subprocess.Popen([BIN / "treecast", "status", "--dir", fleet.folder], stdout=subprocess.DEVNULL)
    time.sleep(3)

    resource.prlimit(serve, resource.RLIMIT_NOFILE, limits)

    assert (asking.wait(), delivery.wait().missing) == (0, {})
    fleet.assert_holding(file)


def test_a_reflashed_device_keeps_trying_until_its_old_self_is_forgotten(make_fleet):
    fleet = make_fleet(0, supervised=True)
    token = fleet.cli("token").stdout
    device = join(fleet, "old", token).stdout.strip()
    fleet.start_agent("old")
    fleet.wait_online(device).coordinator.publish(b"before").wait()
    (fleet.home / "reflashed").mkdir()
    (fleet.home / "reflashed/token").write_text(token)
    fleet.start_agent("reflashed")
    until(lambda: f"treecast forget {device}" in fleet.cli("status").stdout)
    assert "No device 'nobody'" in fleet.cli("forget", device, "nobody", status=2).stderr

    fleet.cli("forget", device)

    until(lambda: (fleet.home / "reflashed/agent.yaml").exists())
    fleet.wait_online(device).coordinator.publish(b"after")
    fleet.wait_holding(b"after", "reflashed")
    assert fleet.holds("old", b"before")
    assert "refuses our certificate" in fleet.agent_cli("check", "old", status=1).stdout
    assert (fleet.view().notes, fleet.view().revoked) == ([], [])


def test_status_shows_versions_and_last_contact_and_errors_show_times(make_fleet):
    fleet = make_fleet(2, start=False)
    fleet.configure("d1", on_model=["false"])
    fleet.start().send(b"model")
    fleet.kill("d2")
    until(lambda: fleet.errors() and not fleet.device("d2").online)

    *_, online, offline = fleet.cli("status").stdout.splitlines()

    assert re.search(rf"{__version__} +now ", online)
    assert re.search(rf"{__version__} +\d+ s ago +offline", offline)
    assert re.match(r"20\d\d-\d\d-\d\d \d\d:\d\d:\d\d +1 +d1 +command", fleet.cli("errors").stdout.splitlines()[1])


def test_a_request_of_another_release_is_refused_and_not_taken_for_the_whole_fleet(make_fleet):
    fleet = make_fleet(1)

    for request in ({"type": "Publish", "name": "m", "to": ["x"]}, {"type": "Start", "name": "m", "only": ["x"]}):
        with fleet.file(10).open() as file, pytest.raises(TreecastError, match="different releases"):
            client.call(fleet.folder, request, control.Started, file.fileno())

    assert fleet.view().round is None
