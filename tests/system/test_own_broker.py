import socket
import subprocess
from contextlib import suppress

import pytest

from coordinator.admin.mosquitto import find_program
from tests.harness import free_port, until
from treecast_core.system.settings import BrokerSettings
from treecast_core.system.tls import Credentials

ACL = """
user boss
topic {access} treecast/test/#
pattern read treecast/test/key
pattern read treecast/test/devices/%u/config
pattern write treecast/test/devices/%u/status
pattern write treecast/test/devices/%u/errors
"""
ACCOUNTS = {"device_username": "{id}", "device_password": "007"}


def own_mosquitto(make_fleet, protocol="5", access="readwrite", acl=True):
    """A broker with a certificate from another authority, and passwords."""
    keys, port = make_fleet(0, start=False, name="elsewhere").folder / "keys", free_port()
    broker = BrokerSettings(
        host="127.0.0.1",
        port=port,
        ca_file="../../elsewhere/c/keys/ca.crt",
        username="boss",
        password="s3cret",
        protocol=protocol,
    )
    fleet = make_fleet(2, start=False, broker=broker, **ACCOUNTS)
    (fleet.home / "acl").write_text(ACL.format(access=access))
    (fleet.home / "passwords").write_text("boss:s3cret\nd1:007\nd2:007\n")
    subprocess.run(["mosquitto_passwd", "-U", fleet.home / "passwords"], check=True)
    (fleet.home / "own.conf").write_text(
        f"listener {port} 127.0.0.1\ncertfile {keys}/broker.crt\nkeyfile {keys}/broker.key\nuser root\n"
        f"password_file {fleet.home}/passwords\n" + f"acl_file {fleet.home}/acl\n" * acl
    )
    fleet.spawn("mosquitto", find_program(), "-c", fleet.home / "own.conf")
    return fleet


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_rounds_run_on_a_broker_with_its_own_authority_and_passwords(make_fleet, protocol):
    fleet = own_mosquitto(make_fleet, protocol).start()

    fleet.send(fleet.file(100_000))

    assert "s3cret" not in (fleet.home / "d1/agent.yaml").read_text()


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_an_acl_denial_is_an_error_that_says_so(make_fleet, protocol):
    fleet = own_mosquitto(make_fleet, protocol, access="read")
    fleet.start_coordinator()

    until(lambda: "ACL" in fleet.cli("status").stdout)
    assert "ACL" in fleet.cli("publish", fleet.file(9), status=1).stderr


def test_no_more_is_published_than_the_broker_allows_before_it_acknowledges(make_fleet):
    """Some brokers hang up on a client that does. This one only counts."""
    fleet = make_fleet(5, start=False)
    fleet.start_coordinator()
    fleet.coordinator.publish(b"model")
    tls = Credentials(fleet.folder, fleet.folder / "keys", "broker").join_context()
    with socket.create_server(("127.0.0.1", fleet.settings.broker.port)) as listener:
        sock = tls.wrap_socket(listener.accept()[0], server_side=True)

    def packet():
        kind, length, shift, byte = sock.recv(1)[0] >> 4, 0, 0, 128
        while byte >> 7:
            byte = sock.recv(1)[0]
            length, shift = length | (byte & 127) << shift, shift + 7
        return kind, sock.recv(length)

    def publishes():
        """Their packet numbers, until it falls silent."""
        with suppress(TimeoutError):
            while True:
                kind, body = packet()
                assert kind == 3
                yield body[2 + int.from_bytes(body[:2]) :][:2]

    with sock:
        packet()
        sock.sendall(b"\x20\x06\0\0\x03\x21\0\x02")  # Accepted, with a Receive Maximum of 2.
        sock.sendall(b"\x90\x06" + packet()[1][:2] + bytes(4))
        sock.settimeout(0.5)
        batches = []
        while sum(batches) < 6:  # The key, and five configs.
            numbers = list(publishes())
            sock.sendall(b"".join(b"\x40\x02" + number for number in numbers))
            batches.append(len(numbers))

    assert max(batches) <= 2


def test_two_fleets_with_the_same_ids_share_a_broker(make_fleet):
    first = own_mosquitto(make_fleet, acl=False)
    second = make_fleet(0, start=False, name="second", broker=first.settings.broker, **ACCOUNTS)
    chosen = second.folder / "coordinator.yaml"
    chosen.write_text(chosen.read_text().replace("fleet: test", "fleet: second"))
    second.ids = ["d1"]
    second.enroll("d1")

    for fleet in (first.start(), second.start()):
        fleet.send(fleet.file(1000))

    assert not [log for fleet in (first, second) for log in fleet.home.glob("*.log") if "Lost the" in log.read_text()]
