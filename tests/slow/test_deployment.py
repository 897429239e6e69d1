"""Follows docs/deployment.md, command for command, on two freshly booted Debian machines."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.net import Net, uniform
from tests.harness import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
PACKAGES = "systemd,dbus,sudo,python3,python3-venv,mosquitto"


class Machine:
    def __init__(self, net, host, tree, home):
        self.root = home / f"machine{host}"
        subprocess.run(["cp", "-a", tree, self.root], check=True)
        subprocess.run(["git", "clone", "-q", ROOT, self.root / "root/treecast"], check=True)
        # The namespaces have no way out, so pip reads a folder of wheels.
        (self.root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost machine{host}\n{net.ip(0)} models.example.org\n")
        (self.root / "etc/hostname").write_text(f"machine{host}\n")
        self._net, self._host, self._wheels = net, host, home / "wheels"

    def boot(self):
        options = "-bq", "--register=no", "--keep-unit", "--console=passive", f"--bind-ro={self._wheels}:/wheels"
        self._process = self._net.spawn(self._host, "systemd-nspawn", "-D", self.root, *options)
        self._net.callback(self.shut_down)
        parent = psutil.Process(self._process.pid)
        self._init = until(lambda: next((child for child in parent.children() if child.name() == "systemd"), None))
        until(lambda: self.run("systemctl is-system-running", check=False).strip() in ("running", "degraded"))

    def shut_down(self):
        self._process.terminate()
        self._process.wait(60)

    def run(self, script, check=True):
        words = "nsenter", "-a", "-t", str(self._init.pid), "bash", "-ec", f"cd /root\n{script}"
        environment = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "HOME": "/root"}
        done = subprocess.run(words, capture_output=True, text=True, env=environment)
        assert not (check and done.returncode), f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout


@pytest.fixture
def machines(tmp_path):
    """TREECAST_DEBIAN_TREE names a tree that debootstrap made earlier."""
    if not (tree := os.environ.get("TREECAST_DEBIAN_TREE")):
        subprocess.run(
            ["debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", tree := tmp_path / "tree"],
            check=True,
        )
    download = "download", "-q", "--python-version=3.11", "--only-binary=:all:", "-d", tmp_path / "wheels"
    requirements = re.findall(
        r'"(.+)"', re.search(r"^dependencies = \[(.*?)\n\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    )
    subprocess.run([sys.executable, "-m", "pip", *download, "hatchling", *requirements], check=True)
    with Net(uniform(2, 100)) as net:
        made = [Machine(net, host, tree, tmp_path) for host in net.hosts]
        for machine in made:
            machine.boot()
        yield made


def test_the_guide_leads_to_a_first_round_through_hardened_services(machines):
    server, device, image = machines
    guide = (ROOT / "docs/deployment.md").read_text()
    server.run("head -c 2000000 /dev/urandom > model.safetensors")
    token = ""
    for places, script in re.findall(r"```sh\n# On (.*?):\n(.*?)```", guide, re.S):
        chosen = {"the server": [server], "each device": [device], "every machine": machines, "the image": [image]}
        for machine in chosen[places]:
            output = machine.run(script.replace("TOKEN", token))
            token = next((line for line in output.splitlines() if re.fullmatch(r"treecast-[\w-]{60,}", line)), token)
        if places == "the image":
            until(lambda: "2 online" in server.run("treecast status"))

    expected = server.run("sha256sum < model.safetensors")
    device.run("useradd -G treecast-agent trainer")
    assert (
        device.run('sudo -u trainer sh -c "sha256sum < $(sudo -u trainer treecast-agent wait --timeout 60)"')
        == expected
    )
    assert image.run('sha256sum < "$(treecast-agent wait --timeout 60)"') == expected
    assert (
        device.run("sudo -u trainer find /var/lib/treecast-agent -name '*.key' ! -readable", check=False)
        .strip()
        .endswith("device.key")
    )
    server.run("useradd -G treecast researcher; echo hello > /tmp/m; sudo -u researcher treecast publish /tmp/m")
    assert server.run("sudo -u researcher cat /var/lib/treecast/keys/*.key", check=False) == ""

    for machine, unit in ((server, "treecast"), (device, "treecast-agent")):
        assert float(re.search(r": (\d+\.\d) ", machine.run(f"systemd-analyze security {unit} | tail -1"))[1]) <= 2.0
        assert "INFO Connected to the broker" in machine.run(f"journalctl -u {unit} -o cat")
        machine.run(f"systemctl stop {unit}")
        assert machine.run(f"systemctl show -p Result --value {unit}") == "success\n"
        machine.run(f"systemctl start {unit}")

    device.run("kill -STOP $(systemctl show -p MainPID --value treecast-agent)")
    until(lambda: "atchdog timeout" in device.run("journalctl -u treecast-agent -o cat"), 120)
    until(lambda: device.run("systemctl show -p NRestarts --value treecast-agent") == "1\n", 120)
    image.shut_down()
    image.boot()
    server.run("treecast rotate-key; treecast publish --no-wait model.safetensors")
    for machine in (device, image):
        assert machine.run('sha256sum < "$(treecast-agent wait --after 2 --timeout 90)"') == expected
