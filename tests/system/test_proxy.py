"""Devices behind a real HTTP proxy."""

import os
import socket

import psutil
import pytest

from edge_agent import Models
from tests.harness import free_port, until
from treecast_core.errors import UsageError
from treecast_core.system.proxy import Proxy

PASSWORD = "s3cret-word"


@pytest.fixture
def fleet(make_fleet):
    fleet = make_fleet(1, supervised=True, port=(one := free_port()), relay_port=0, join_port=one)
    fleet.proxy = f"127.0.0.1:{(port := free_port())}"
    lines = (
        f"Port {port}",
        "Listen 127.0.0.1",
        f"ConnectPort {fleet.settings.port}",
        f"BasicAuth pi {PASSWORD}",
        "Timeout 600",
    )
    (config := fleet.home / "tinyproxy.conf").write_text("\n".join([*lines, ""]))
    fleet.spawn("tinyproxy", "tinyproxy", "-d", "-c", config)
    until(lambda: _answers(port))
    return fleet


def _answers(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def environment(**variables):
    return {key: value for key, value in os.environ.items() if "proxy" not in key.lower()} | variables


def test_a_device_joins_runs_replies_and_checks_through_a_proxy_and_no_output_has_its_password(fleet):
    token, output = fleet.cli("token").stdout, ""
    refused = fleet.agent_cli(
        "join", "d2", token, "--id", "d2", "--proxy", f"pi:wrong{PASSWORD}@{fleet.proxy}", status=1
    )
    assert f"the proxy {fleet.proxy} failed: it wants another user name or password" in refused.stderr
    fleet.agent_cli(
        "join", "d2", token, "--id", "d2", env=environment(HTTPS_PROXY=f"http://pi:{PASSWORD}@{fleet.proxy}/")
    )
    agent = psutil.Process(fleet.start_agent("d2", env=environment()).pid)

    fleet.wait_online("d1", "d2").send(fleet.file(300_000), ["d2"])
    Models(fleet.home / "d2").reply(1, b"a reply")

    assert fleet.coordinator.delivery().collect(fleet.home / "out").files["d2"].read_bytes() == b"a reply"
    assert fleet.settings.port not in {each.raddr.port for each in agent.net_connections() if each.raddr}
    output += (checked := fleet.agent_cli("check", "d2").stdout)
    assert checked.count(f"through the proxy {fleet.proxy}") == 2
    fleet.kill("tinyproxy")
    output += (checked := fleet.agent_cli("check", "d2", status=1).stdout)
    assert "Check the proxy's address" in checked
    until(lambda: "the proxy" in (fleet.home / "d2.log").read_text())
    assert PASSWORD not in output + refused.stderr + (fleet.home / "d2.log").read_text()


@pytest.mark.parametrize("exempt", [True, False])
def test_a_proxy_in_the_environment_is_passed_by_for_exempt_hosts_and_where_it_refuses(exempt, fleet):
    variables = (
        {"https_proxy": f"pi:{PASSWORD}@{fleet.proxy}", "NO_PROXY": "example.org, 127.0.0.1"}
        if exempt
        else {"https_proxy": fleet.proxy}
    )

    assert "proxy" not in fleet.agent_cli("check", "d1", env=environment(**variables)).stdout.replace(
        str(fleet.home), ""
    )


@pytest.mark.parametrize(
    ("url", "address", "account"),
    [
        ("proxy.example.org:3128", ("proxy.example.org", 3128), ""),
        (" HTTP://Proxy/ ", ("Proxy", 80), ""),
        ("http://me:p%40ss@[fd00::1]:8080/", ("fd00::1", 8080), "me:p@ss"),
        ("http://DOMAIN\\me:p@ss/#?@10.0.0.1:8080", ("10.0.0.1", 8080), "DOMAIN\\me:p@ss/#?"),
    ],
)
def test_a_proxy_is_read_as_users_write_it(url, address, account):
    proxy = Proxy.parse(url, "proxy")

    assert (proxy.address, proxy.account) == (address, account)
    assert "ss" not in repr(proxy).replace("address", "")


@pytest.mark.parametrize(
    "url", ["socks5://me:secret@host:1080", "https://me:secret@host", "me:secret@host:99999", "me:secret@"]
)
def test_a_bad_proxy_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="must have the form") as refusal:
        Proxy.parse(url, "proxy")

    assert "secret" not in str(refusal.value)
