import subprocess

import pytest

from coordinator.admin.mosquitto import find_program
from tests.harness import free_port, until
from treecast_core.system.settings import BrokerSettings

ACL = """
user boss
topic {access} treecast/test/#
pattern read treecast/test/key
pattern read treecast/test/devices/%u/config
pattern write treecast/test/devices/%u/status
pattern write treecast/test/devices/%u/errors
"""


def own_mosquitto(make_fleet, protocol="5", access="readwrite"):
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
    fleet = make_fleet(2, start=False, broker=broker, device_username="{id}", device_password="007")
    (fleet.home / "acl").write_text(ACL.format(access=access))
    (fleet.home / "passwords").write_text("boss:s3cret\nd1:007\nd2:007\n")
    subprocess.run(["mosquitto_passwd", "-U", fleet.home / "passwords"], check=True)
    (fleet.home / "own.conf").write_text(
        f"listener {port} 127.0.0.1\ncertfile {keys}/broker.crt\nkeyfile {keys}/broker.key\nuser root\n"
        f"password_file {fleet.home}/passwords\nacl_file {fleet.home}/acl\n"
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
