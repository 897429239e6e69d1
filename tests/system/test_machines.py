"""What differs between machines: the umask, the disk, the C library, Mosquitto's version and its confinement."""

import asyncio
import errno
import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from coordinator.admin import apparmor, mosquitto
from coordinator.server import broker
from coordinator.settings import CoordinatorSettings
from tests.harness import run, until
from tests.harness.processes import descendants, is_running
from treecast_core.errors import TreecastError
from treecast_core.system import libc
from treecast_core.system.files import write_atomically

PROFILE = "profile mosquitto /usr/sbin/mosquitto {\n  include if exists <local/mosquitto>\n}\n"


def stand_in_for_mosquitto(prefix, version, monkeypatch):
    """It tells its version, and fails to start."""
    (prefix / "sbin").mkdir()
    (program := prefix / "sbin/mosquitto").write_text(f"#!/bin/sh\necho mosquitto version {version}\nexit 3\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    return program


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    (folder := tmp_path / "apparmor.d").mkdir()
    (folder / "mosquitto").write_text(PROFILE)
    (switch := tmp_path / "enabled").write_text("Y\n")
    monkeypatch.setattr(apparmor, "PROFILES", folder)
    monkeypatch.setattr(apparmor, "SWITCH", switch)
    return folder


@pytest.mark.parametrize("version", ["2.0.11", "2.1.2", "3.0.0"])
def test_the_acl_is_loaded_in_a_way_that_this_mosquitto_has(tmp_path, monkeypatch, version):
    stand_in_for_mosquitto(tmp_path, version, monkeypatch)
    (plugin := tmp_path / "lib/aarch64-linux-gnu/mosquitto/mosquitto_acl_file.so").parent.mkdir(parents=True)
    plugin.touch()

    mosquitto.write_files(tmp_path, CoordinatorSettings(fleet="f", host="h"))

    lines = [line for line in (tmp_path / "mosquitto.conf").read_text().splitlines() if "acl_file" in line]
    acl = tmp_path / "mosquitto.acl"
    assert lines == (
        [f"acl_file {acl}"] if version < "3" else [f"global_plugin {plugin}", f"plugin_opt_acl_file {acl}"]
    )


def test_a_confined_mosquitto_is_explained_until_the_advice_is_followed(make_fleet, profiles, tmp_path, monkeypatch):
    def failure():
        with pytest.raises(TreecastError) as caught:
            asyncio.run(broker.Mosquitto(fleet.folder, fleet.settings.broker.port).start())
        return str(caught.value)

    fleet = make_fleet(0, start=False, supervised=True, name="treecast-demo-x1")
    program = stand_in_for_mosquitto(tmp_path, "2.0.22", monkeypatch)
    assert "AppArmor" not in failure()
    monkeypatch.setattr(apparmor, "CONFINED_PROGRAM", program)
    (profiles / "local").mkdir()

    cause, append, reload = failure().splitlines()

    assert "AppArmor" in cause
    assert reload.strip() == f"sudo apparmor_parser -r {profiles}/mosquitto"
    subprocess.run(append.replace("sudo ", ""), shell=True, check=True)
    assert "/treecast-demo-*/c/{mosquitto.conf," in (profiles / "local/mosquitto").read_text()
    assert "AppArmor" not in failure()


def test_the_override_allows_just_what_mosquitto_reads_and_keeps_the_administrators_lines(make_fleet, profiles):
    fleet = make_fleet(0, start=False, supervised=True)
    (override := profiles / "local/mosquitto").parent.mkdir()
    override.write_text("/srv/theirs r,")

    for folder in (fleet.home / "earlier", fleet.folder, fleet.folder):
        apparmor.allow(folder, reload=False)

    theirs, ours = override.read_text().splitlines()
    named = [line.partition(f"{fleet.folder}/")[2] for line in (fleet.folder / "mosquitto.conf").read_text().split()]
    assert set(ours.partition(f"{fleet.folder}/{{")[2].partition("}")[0].split(",")) == {*named, "mosquitto.conf"} - {
        ""
    }
    apparmor.allow(None, reload=False)
    assert override.read_text() == f"{theirs}\n" == "/srv/theirs r,\n"
    assert (profiles / "mosquitto").read_text() == PROFILE


def test_mosquitto_starts_without_the_kernels_socket_table_or_ctypes(make_fleet, monkeypatch):
    async def start_and_stop():
        own = broker.Mosquitto(fleet.folder, fleet.settings.broker.port)
        await own.start()
        await own.evict()

    fleet = make_fleet(0, start=False, supervised=True)
    monkeypatch.setattr(broker, "SOCKET_TABLES", [fleet.home / "missing"])
    monkeypatch.setattr(broker, "LISTED_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "ctypes", None)

    asyncio.run(start_and_stop())
    libc.return_free_memory()


def test_a_strict_umask_leaves_the_way_to_a_devices_folder_open(make_fleet):
    fleet = make_fleet(0, start=False, supervised=True)

    run("treecast", "enroll", "--dir", fleet.folder, "--out", fleet.home / "new", "pi", umask=0o077)

    paths = "new", "new/pi", "new/pi/device.key", "new/pi/agent.yaml"
    assert [stat.S_IMODE((fleet.home / path).stat().st_mode) for path in paths] == [0o755, 0o750, 0o600, 0o600]


def test_a_file_is_written_on_a_disk_that_keeps_no_modes_or_owners(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    for name in ("chmod", "chown", "fchmod", "fchown"):
        monkeypatch.setattr(os, name, refuse)

    write_atomically(tmp_path / "file", b"whole")

    assert (tmp_path / "file").read_bytes() == b"whole"


def test_a_killed_demo_leaves_nothing_running(tmp_path):
    demo = psutil.Popen([sys.executable, "-m", "coordinator", "demo"], env=os.environ | {"TMPDIR": str(tmp_path)})
    children = until(lambda: len(found := descendants(demo)) >= 10 and "mosquitto" in found.values() and found)

    demo.send_signal(signal.SIGKILL)
    demo.wait()

    try:
        until(lambda: not any(map(is_running, children)))
    finally:
        for child in filter(is_running, children):
            os.kill(child, signal.SIGKILL)
