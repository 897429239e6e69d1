"""Rounds on three nats-server nodes, configured as docs/own-broker.md shows."""

import ipaddress
import re
from pathlib import Path

import pytest
from cryptography import x509

from coordinator.admin.authority import Authority, pem
from tests.harness import free_port, until
from treecast_core.system import keys
from treecast_core.system.settings import BrokerSettings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PAGE = Path(__file__).parents[2] / "docs/own-broker.md"
NODES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


def start_node(fleet, index, cluster_port):
    config = re.search(r"```conf\n(# nats-server.*?)```", PAGE.read_text(), re.S)[1]
    values = {
        "node1.example.org": NODES[index],
        "node2.example.org": NODES[index - 1],
        "node3.example.org": NODES[index - 2],
        "node1": f"node{index}",
        ":4222": f":{free_port()}",
        ":6222": f":{cluster_port}",
        ":8883": f":{fleet.settings.broker.port}",
        "/var/lib/nats": str(fleet.home / f"store{index}"),
        "/etc/nats/server": str(fleet.home / "server"),
        "/etc/nats/ca.crt": str(fleet.folder / "keys/ca.crt"),
        "FLEET": "test",
    }
    for name, value in values.items():
        config = config.replace(name, value)
    users = "".join(re.search(r".*pi-1.*\n", config)[0].replace("pi-1", device) for device in fleet.ids)
    (path := fleet.home / f"node{index}.conf").write_text(re.sub(r".*pi-1.*\n", users, config))
    fleet.spawn(f"node{index}", "/usr/sbin/nats-server", "-c", path)


def cluster_fleet(make_fleet):
    broker = BrokerSettings(host=NODES, port=free_port(), protocol="3.1.1", ca_file="keys/ca.crt")
    fleet, key = make_fleet(6, start=False, mbit=4, broker=broker), keys.new_key()
    names = [x509.IPAddress(ipaddress.ip_address(node)) for node in NODES]
    (fleet.home / "server.crt").write_bytes(pem(Authority(fleet.folder).issue("nats", key.public_key(), names)))
    (fleet.home / "server.key").write_bytes(keys.key_to_pem(key))
    return fleet


@pytest.mark.parametrize("victim", range(3))
def test_rounds_go_on_when_a_node_dies_and_when_it_returns(make_fleet, victim):
    fleet, cluster_port = cluster_fleet(make_fleet), free_port()
    for index in range(3):
        start_node(fleet, index, cluster_port)
    until(lambda: any("new metadata leader" in log.read_text() for log in fleet.home.glob("node*.log")))
    fleet.start().send(fleet.file(300_000))
    delivery = fleet.coordinator.publish(file := fleet.file(2_000_000))
    fleet.wait_written("d1", 100_000)

    fleet.kill(f"node{victim}")

    fleet.wait_holding(file)
    print("first after", until(lambda: (result := delivery.wait(timeout=5)).quorum_met and result, 200).seconds)
    fleet.kill("d1")
    fleet.start_agent("d1")
    delivery = fleet.coordinator.publish(b"with a node down")
    print("second after", until(lambda: (result := delivery.wait(timeout=5)).quorum_met and result, 200).seconds)
    start_node(fleet, victim, cluster_port)
    fleet.wait_online().send(b"with all back")
