"""The real commands, in network namespaces whose paths are broken as users' paths are."""

import json
import re
import subprocess
import time

import pytest

from bench.fleet import BIN, Fleet, running
from bench.net import Link, Net, uniform
from tests.harness import until

pytestmark = pytest.mark.slow

NEW_ADDRESS = "198.18.9.9"
SMALL_SEGMENT = 1200


def joined(net, home, host):
    """A fleet whose devices have joined by token, and are online."""
    fleet = Fleet(net, home)
    fleet.cli("init", "--host", host)
    fleet.start(0)
    until(lambda: "Serving" in (home / "0.log").read_text())
    for number, name in fleet.ids.items():
        token = re.search(r"treecast-\S{40,}", fleet.cli("token"))[0]
        net.run(number, BIN / "treecast-agent", "join", token, "--id", name, "--dir", home / name)
        fleet.start(number)
    until(lambda: len(fleet.coordinator.online()) == len(fleet.ids), 30)
    return fleet


def deliver(fleet, file, delivery=None, seconds=30):
    result = (delivery or fleet.coordinator.publish(file)).wait(timeout=seconds)
    assert result.quorum_met, result.missing
    fleet.check(file, fleet.ids.values())


def check(fleet, host):
    return fleet.net.run(host, BIN / "treecast-agent", "check", "--dir", fleet.home / fleet.ids[host]).stdout


def connections(net, host, *conditions):
    return net.run(host, "ss", "-Htni", "state", "established", *conditions).stdout


def test_a_dead_ipv6_address_holds_nothing_up(tmp_path):
    with Net([Link(10), Link(10, nat=True)]) as net:
        net.name_with_dead_ipv6("server.test")
        fleet = joined(net, tmp_path, "server.test")

        deliver(fleet, fleet.random_file(100e3), seconds=8)

        began = time.monotonic()
        assert "accepts our certificate" in check(fleet, 1)
        assert time.monotonic() - began < 8  # Waiting for the dead address would take 10 s.


@pytest.mark.parametrize("nat", [False, True], ids=["open", "nat"])
@pytest.mark.parametrize("direction", ["", "ip saddr 198.18.0.1", "ip saddr != 198.18.0.1"], ids=["both", "down", "up"])
def test_devices_work_where_large_packets_vanish(tmp_path, direction, nat):
    with Net([Link(4), *[Link(20, nat=nat)] * 3]) as net:
        net.drop(f"{direction} meta length > 1300")
        fleet = joined(net, tmp_path, net.ip(0))
        until(lambda: ("cannot dial" if nat else "can dial") in check(fleet, 1), 20)
        before = net.sent(0)

        deliver(fleet, fleet.random_file(size := 3e6))

        assert nat or net.sent(0) - before < 2.5 * size  # The devices served each other.
        assert fleet.errors() == []


def test_healthy_links_use_full_packets():
    with Net(uniform(2)) as net, running(net) as fleet:
        deliver(fleet, fleet.random_file(1e6))

        sizes = re.findall(r" mss:(\d+)", connections(net, 1, "not", "dport", "8883"))
        assert sizes and min(map(int, sizes)) > SMALL_SEGMENT


@pytest.mark.parametrize("during_a_round", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("change", [Net.renumber, Net.move_to_cable])
def test_a_device_whose_address_changes_gets_the_round(change, during_a_round):
    with Net(uniform(3)) as net, running(net) as fleet:
        deliver(fleet, fleet.random_file(1e6))
        file, delivery, before = fleet.random_file(4e6 if during_a_round else 1e4), None, net.received(1)
        if during_a_round:
            delivery = fleet.coordinator.publish(file)
            until(lambda: net.received(1) - before > 1e6)

        change(net, 1, NEW_ADDRESS)
        began = time.monotonic()

        deliver(fleet, file, delivery)
        print(f"delivered after {time.monotonic() - began:.1f} s")
        until(lambda: not connections(net, 1, "src", net.ip(1)), 10)


def test_the_far_end_closes_its_links_to_the_old_address():
    with Net(uniform(1)) as net, running(net) as fleet:
        delivery = fleet.coordinator.publish(file := fleet.random_file(4e6))
        until(lambda: net.received(1) > 1e6)

        net.renumber(1, NEW_ADDRESS)

        until(lambda: not connections(net, 0, "dst", net.ip(1), "and", "not", "sport", "8883"), 30)
        deliver(fleet, file, delivery)


def test_a_new_address_ends_the_long_pause_after_a_long_outage():
    with Net(uniform(1)) as net, running(net) as fleet:
        net.run(1, "ip", "addr", "flush", "dev", "eth0")
        time.sleep(45)  # The pause between tries is then over 5 s.

        net.renumber(1, NEW_ADDRESS)

        until(lambda: connections(net, 1, "dport", "8883"), 4)
        deliver(fleet, fleet.random_file(1e4))


def test_a_send_that_goes_unanswered_ends_the_broker_connection():
    """A router that has a new public address, or has forgotten the connection, looks like this from inside."""
    with Net([Link(10), Link(10, nat=True)]) as net, running(net) as fleet:
        port = re.search(rf"{net.ip(1)}:(\d+)", connections(net, 1, "dport", "8883"))[1]
        delivery = fleet.coordinator.publish(file := fleet.random_file(3e6))
        until(lambda: net.received(1) > 5e5)

        net.drop(f"tcp sport {port}")

        deliver(fleet, file, delivery)
        assert "goes unanswered" in (fleet.home / "1.log").read_text()


def test_a_fleet_works_with_ipv6_turned_off(tmp_path):
    with Net(uniform(2)) as net:
        net.name_with_dead_ipv6("server.test")
        for host in net.hosts:
            net.run(host, "sysctl", "-qw", "net.ipv6.conf.all.disable_ipv6=1")
        fleet = joined(net, tmp_path, "server.test")

        deliver(fleet, fleet.random_file(100e3))


@pytest.mark.parametrize("router", ["home", "strict"], ids=["by IPv4", "by IPv6 beside a strict NAT"])
def test_devices_behind_routers_feed_each_other(router, tmp_path):
    with Net([Link(10), *[Link(10, router=router)] * 5]) as net:
        if router == "strict":
            net.name_with_ipv6("server.test")
        fleet = joined(net, tmp_path, "server.test" if router == "strict" else net.ip(0))
        until(lambda: all(device["punches"] for device in json.loads(fleet.cli("status", "--json"))["devices"]))
        before = net.sent(0)

        deliver(fleet, fleet.random_file(2e6))

        assert net.sent(0) - before < 2.6e6
        assert "links to others through it" in check(fleet, 1)


def test_devices_behind_one_proxy_share_chunks_on_their_lan(tmp_path):
    with Net([Link(10), *[Link(50, site=1)] * 4], routers=True) as net:
        (config := tmp_path / "tinyproxy.conf").write_text("Port 3128\nConnectPort 443\nTimeout 600\n")
        net.spawn("router1", "tinyproxy", "-d", "-c", config, stdout=subprocess.DEVNULL)
        for host in net.hosts[1:]:
            net.run(host, "ip", "route", "del", "default")
        with running(net, settings=lambda _: "proxy: http://192.168.1.1:3128\n", init=("--port", 443)) as fleet:
            until(
                lambda: {device["nat"] for device in json.loads(fleet.cli("status", "--json"))["devices"]} == {"proxy"}
            )
            until(lambda: all(device["site"] for device in json.loads(fleet.cli("status", "--json"))["devices"]))
            before = net.into_site(1)

            deliver(fleet, fleet.random_file(2e6))

            assert net.into_site(1) - before < 2.4e6
