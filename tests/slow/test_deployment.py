"""Follows docs/deployment.md, command for command, on freshly booted Debian machines, and then departs from it."""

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
    def __init__(self, net, host, tree, wheels, home):
        self.root = home / f"machine{host}"
        subprocess.run(["cp", "-a", tree, self.root], check=True)
        subprocess.run(["git", "clone", "-q", ROOT, self.root / "root/treecast"], check=True)
        # The namespaces have no way out, so pip reads a folder of wheels.
        (self.root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost machine{host}\n{net.ip(0)} models.example.org\n")
        (self.root / "etc/hostname").write_text(f"machine{host}\n")
        self._net, self._host, self._wheels = net, host, wheels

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

    def write(self, path, text):
        (self.root / path.lstrip("/")).write_text(text)

    def refusal(self, command):
        return self.run(f"if {command} 2>&1; then false; fi")


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    """A Debian tree and a folder of wheels. TREECAST_DEBIAN_TREE names a tree that debootstrap made earlier."""
    tmp_path = tmp_path_factory.mktemp("materials")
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
    return tree, tmp_path / "wheels"


@pytest.fixture
def machines(materials, tmp_path):
    with Net(uniform(2, 100)) as net:
        made = [Machine(net, host, *materials, tmp_path) for host in net.hosts]
        for machine in made:
            machine.boot()
        yield made


@pytest.fixture
def machine(materials, tmp_path):
    """One machine with treecast, a fleet in /root/fleet that is not yet installed, and a device in /root/pi."""
    with Net(uniform(1, 100)) as net:
        made = Machine(net, 0, *materials, tmp_path)
        made.boot()
        made.run(guide_steps()[0][1])
        made.run(
            """systemctl disable --now mosquitto
            treecast init --dir fleet --host models.example.org
            treecast enroll --dir fleet --out . pi"""
        )
        yield made


def guide_steps():
    return re.findall(r"```sh\n# On (.*?):\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)


def test_the_guide_leads_to_a_first_round_through_hardened_services(machines):
    server, device, image = machines
    server.run("head -c 2000000 /dev/urandom > model.safetensors")
    token = ""
    for places, script in guide_steps():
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


TRAINER = """
import os, pathlib, subprocess, sys, time
model = pathlib.Path(sys.argv[1]).read_text()
with open("ran", "a") as ran:
    print(model, file=ran)
if model == "slow" and not os.path.exists("hurry"):
    time.sleep(600)
if model == "bad":
    subprocess.Popen(["sleep", "600"])
    raise ValueError("bad shape")
memory = b"x" * 400_000_000
subprocess.run(["sh", "/opt/look-around"], check=True)
"""
LOOK_AROUND = """
echo the trainer speaks > /dev/stderr
{
    id -nG; echo "$HOME"; cat /dev/video-test
    python3 -c 'import socket; socket.create_connection(("models.example.org", 7400)); print("has a network")'
    find /var/lib/treecast-agent/ /run/treecast-agent-command.sock -maxdepth 1 -writable -printf 'writes %f\\n'
    find /var/lib/treecast-agent/ -maxdepth 1 -readable -printf 'reads %f\\n'
} > seen.part
mv seen.part seen
"""


def test_on_model_has_what_a_trainer_needs_and_no_key(machine):
    def publish(text):
        machine.run(f"printf {text} > m; treecast publish m")

    def home(name):
        return machine.run(f"cat /var/lib/treecast-trainer/{name}", check=False)

    machine.write("/opt/train.py", TRAINER)
    machine.write("/opt/look-around", LOOK_AROUND)
    machine.run(
        """echo 'on_model: [python3, /opt/train.py, "{path}"]' >> pi/agent.yaml
        echo a camera > /dev/video-test; chgrp video /dev/video-test; chmod 660 /dev/video-test
        touch pi/token; mkdir pi/state; chmod -R a+rX pi  # As after a copy by way of a memory stick.
        umask 077; treecast install --dir fleet; treecast-agent install --dir pi; test ! -e pi"""
    )
    until(lambda: "1 online" in machine.run("treecast status"))

    publish("good")
    groups, *seen = until(lambda: home("seen")).splitlines()
    assert {"treecast-trainer", "video"} <= set(groups.split())
    assert {"/var/lib/treecast-trainer", "a camera", "has a network", "reads models"} <= set(seen)
    assert not {"reads device.key", "reads agent.yaml", "reads token", "reads state"} & set(seen)
    assert [line for line in seen if line.startswith("writes")] == ["writes replies"]
    assert "the trainer speaks" in machine.run("journalctl -u treecast-agent -o cat")

    publish("bad")
    until(lambda: "ValueError: bad shape" in machine.run("treecast errors --json"))
    publish("slow")
    until(lambda: home("ran").endswith("slow\n"))
    machine.run("systemctl stop treecast-agent")
    until(lambda: not machine.run("systemctl list-units --all --plain --no-legend 'treecast-agent-command@*'"))
    machine.run("systemctl start treecast-agent")
    until(lambda: home("ran").endswith("slow\nslow\n"))
    machine.run("touch /var/lib/treecast-trainer/hurry")
    machine.shut_down()
    machine.boot()
    until(lambda: home("ran") == "good\nbad\nslow\nslow\nslow\n")
    assert machine.run("treecast errors --json").count('"command"') == 1


def test_a_folder_stays_on_its_disk_and_outlives_its_service(machine):
    machine.write("/etc/fstab", "/srv/disk /mnt/big\\040disk none bind 0 0\n")
    machine.run(
        """mkdir -p /srv/disk '/mnt/big disk' /etc/apparmor.d/local; systemctl daemon-reload; mount '/mnt/big disk'
        printf 'profile mosquitto /usr/sbin/mosquitto {\\n include <local/mosquitto>\\n}' > /etc/apparmor.d/mosquitto
        treecast backup --dir fleet backup.tar.gz; cd '/mnt/big disk'
        umask 077; mkdir fleet; tar -xf ~/backup.tar.gz -C fleet; treecast enroll --dir fleet --out devices/new jetson
        treecast install --dir fleet; treecast-agent install --dir devices/new/jetson"""
    )
    assert '"/mnt/big disk/fleet/{' in machine.run("cat /etc/apparmor.d/local/mosquitto")
    assert "already leads to" in machine.refusal("treecast-agent install --dir pi")
    machine.shut_down()
    machine.boot()
    for unit in ("treecast", "treecast-agent"):
        assert "disk.mount" in machine.run(f"systemctl show -p Requires {unit}")
    until(lambda: "1 online" in machine.run("treecast status"))
    machine.run("echo one > m; treecast publish --to jetson m; useradd -G treecast-agent reader")
    assert machine.run("sudo -u reader sh -c 'cat \"$(treecast-agent latest)\"'") == "one\n"
    assert machine.run("cat /srv/disk/devices/new/jetson/models/*/m") == "one\n"

    for program in ("treecast", "treecast-agent"):
        assert "Kept /mnt/big disk/" in machine.run(f"{program} uninstall 2>&1")
        assert "is not installed" in machine.run(f"{program} uninstall 2>&1")
    assert machine.run("find /etc/systemd -name 'treecast*'; cat /etc/apparmor.d/local/mosquitto") == ""
    assert machine.run("systemctl list-units --plain --no-legend 'treecast*'") == ""
    machine.run("treecast install; treecast-agent install")
    until(lambda: "1 online" in machine.run("treecast status"))
    machine.run("echo two > m; treecast publish --to jetson m")

    machine.run("treecast uninstall --purge; treecast-agent uninstall --purge")
    assert machine.run("find /srv/disk -type f; find /var/lib -maxdepth 1 -name 'treecast*'") == ""


def test_accept_model_reads_a_folder_as_the_trainer_and_is_stopped_at_its_time_limit(machine):
    machine.run(
        """printf '%s\\n' 'accept_model: ["{path}/try.sh"]' 'accept_timeout: 3' >> pi/agent.yaml
        umask 077; treecast install --dir fleet; treecast-agent install --dir pi
        mkdir -p m/sub; echo weights > m/sub/w; printf '#!/bin/sh\\ncat "$TREECAST_MODEL/sub/w"\\n' > m/try.sh
        chmod +x m/try.sh"""
    )
    until(lambda: "1 online" in machine.run("treecast status"))

    machine.run("treecast publish m --channel net --metadata a=1; echo 'whoami; sleep 1000' >> m/try.sh")

    assert "3 s): weights treecast-trainer" in machine.run("treecast publish m --channel net 2>&1", check=False)
    until(lambda: not machine.run("systemctl list-units --all --plain --no-legend 'treecast-agent-command@*'"))
    as_trainer = "runuser -u treecast-trainer -g treecast-agent --"
    assert machine.run(f"{as_trainer} cat /var/lib/treecast-agent/current/net/sub/w") == "weights\n"
    assert '"a": 1' in machine.run(f"{as_trainer} $(which treecast-agent) latest --channel net --json")


def test_unfit_folders_are_refused_whole_and_a_disk_on_models_is_used_and_kept(machine):
    machine.run(
        """mkdir -p /home/me/disk /mnt/shared /mnt/closed; chmod 700 /mnt/closed; cp -a pi /mnt/closed/
        mount -t tmpfs none /home/me/disk; cp -a pi /home/me/disk/
        mount -t tmpfs none /mnt/shared; cp -a pi/. /mnt/shared/; touch /mnt/shared/photos"""
    )
    for folder, advice in (
        ("/home/me/disk/pi", "Mount the disk elsewhere"),
        ("/mnt/closed/pi", "chmod o+x /mnt/closed"),
        ("/mnt/shared", "also holds photos"),
    ):
        assert advice in machine.refusal(f"treecast-agent install --dir {folder}")
        assert machine.run(f"stat -c %U {folder}/device.key; find /var/lib -name 'treecast*'") == "root\n"

    machine.run(
        """mkdir -p /var/lib/treecast-agent/models; mount -t tmpfs none /var/lib/treecast-agent/models
        mkdir pi/replies; mkfifo pi/replies/.bell  # As an agent that has run leaves it.
        mv fleet pi /tmp/; treecast install --dir /tmp/fleet; treecast-agent install --dir /tmp/pi
        test ! -e /tmp/fleet; test ! -e /tmp/pi"""
    )
    inside = "nsenter -m -t $(systemctl show -p MainPID --value treecast-agent) runuser -u treecast-agent --"
    machine.run(f"{inside} touch /var/lib/treecast-agent/models/kept")
    assert "Kept /var/lib/treecast-agent/models" in machine.run("treecast-agent uninstall --purge 2>&1")
    assert machine.run("find /var/lib/treecast-agent -type f") == "/var/lib/treecast-agent/models/kept\n"


REPLYING = """
import os
from edge_agent import Models
model = (models := Models()).wait_for(os.environ["TREECAST_SHA256"])
models.reply(model, {name: values + 1 for name, values in model.arrays().items()}, weight=3)
"""
AVERAGING = """
import numpy
from coordinator import Coordinator
print(Coordinator("/tmp/laptop").publish({"w": numpy.zeros(100_000, "f4")}).average(timeout=60).arrays["w"].mean())
"""


def test_on_port_443_a_trainer_replies_through_hardened_services_to_an_operator(machine):
    machine.write("/opt/replying.py", REPLYING)
    machine.write("/opt/averaging.py", AVERAGING)
    machine.run(
        """umask 077; treecast init --host models.example.org --port 443; treecast install
        treecast-agent join --id pi "$(treecast token)"
        echo 'on_model: [/opt/treecast/bin/python, /opt/replying.py]' >> /var/lib/treecast-agent/agent.yaml
        treecast-agent install
        useradd researcher; treecast operator laptop --out /tmp/laptop; chown -R researcher /tmp/laptop"""
    )
    until(lambda: "1 online" in machine.run("treecast status"))

    for _ in range(2):
        assert float(machine.run("sudo -u researcher /opt/treecast/bin/python /opt/averaging.py")) == pytest.approx(1)

    assert machine.run("stat -c %U /proc/$(systemctl show -p MainPID --value treecast)") == "treecast\n"
    until(lambda: machine.run("stat -c %s /var/lib/treecast-agent/replies/1-*") == "0\n")
