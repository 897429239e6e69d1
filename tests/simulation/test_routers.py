"""Fleets behind routers and proxies."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from tests.simulation.fleet import SimulatedFleet
from tests.simulation.test_pulling import deliver
from tests.simulation.test_replies import RATE, Training, in_round
from tests.simulation.world import Host
from treecast_core.protocol.names import ROOT
from treecast_core.system.daemon import now

MODEL = random.Random(0).randbytes(1_500_000)
ONE_COPY = len(MODEL) / RATE


def behind(home, routers, **options):
    fleet = SimulatedFleet(home, RATE)
    for number, router in enumerate(routers):
        fleet.add(f"d{number:02}", RATE, hidden=router != "none", **options).router = router
    return fleet


@pytest.mark.parametrize(
    ("routers", "copies"),
    [
        (["home"] * 12, 1),
        (["home"] * 10 + ["strict", "proxy"], 3),
        (["home"] * 9 + ["firewall"] * 3, 4),
        (["none"] * 4 + ["home"] * 8, 1),
        (["none"] * 9 + ["strict"] * 3, 1),
        (["none"] * 5 + ["proxy"], 2),
        (["strict"] * 4, 4),
        (["firewall"] * 4, 4),
    ],
)
def test_a_round_takes_as_long_as_the_copies_that_only_the_root_can_send(routers, copies, tmp_path, simulate):
    fleet = behind(tmp_path, routers)

    seconds, _ = simulate(deliver(fleet, MODEL))

    assert seconds < 1.3 * copies * ONE_COPY


def test_status_tells_each_kind_and_the_coordinator_remembers_it(tmp_path, simulate):
    fleet = behind(tmp_path, ["none", "home", "home", "strict", "firewall", "proxy"])

    async def steps():
        async with fleet.started():
            await asyncio.sleep(30)
            fleet.broker.crash()
            fleet.broker.up = True
            await asyncio.sleep(80)
            await fleet.kill(ROOT)
            fleet.start(ROOT)
            return [(view.nat, view.punches) for view in fleet.service.describe().devices]

    assert simulate(steps()) == [
        ("none", False),
        ("home", True),
        ("home", True),
        ("strict", False),
        ("home", False),
        ("proxy", False),
    ]


@pytest.mark.parametrize("are_sites_named", [True, False])
def test_a_link_behind_one_firewall_passes_no_trial(are_sites_named, tmp_path, simulate):
    fleet = SimulatedFleet(tmp_path, RATE)
    for number in range(9):
        site = f"s{number // 3}"
        host = fleet.add(f"d{number}", RATE, hidden=True, site=site * are_sites_named)
        host.site, host.lan = site, b"" if are_sites_named else site.encode()

    async def steps():
        async with fleet.started():
            await asyncio.sleep(60)
            return [view.punches for view in fleet.service.describe().devices]

    assert simulate(steps()) == [False] * 9


def test_a_pair_that_cannot_link_costs_one_round_little_and_the_next_nothing(tmp_path, simulate):
    fleet = behind(tmp_path, ["home"] * 12)

    async def steps():
        async with fleet.started():
            await asyncio.sleep(30)
            await fleet.progress(await fleet.publish(MODEL[:300_000]), 600)
            pair = next(edge for edge in fleet.record(1)[0].plan.trees[0].items() if ROOT not in edge)
            for name, other in (pair, pair[::-1]):
                fleet.hosts[name].unpunchable.add(other)
                fleet.hosts[name].plug()
            times = []
            for model in (MODEL, MODEL[::-1]):
                began, progress = now(), await fleet.progress(number := await fleet.publish(model), 600)
                times.append(now() - began)
            assert progress.missing == {} and not any(
                set(edge) == set(pair) for tree in fleet.record(number)[0].plan.trees for edge in tree.items()
            )
            return times

    first, second = simulate(steps())

    assert first < 1.6 * ONE_COPY and second < 1.3 * ONE_COPY


def test_replies_are_summed_through_home_routers(tmp_path, simulate):
    fleet = Training(tmp_path, 10, lambda _: {"hidden": True})
    for name, host in fleet.hosts.items():
        host.router = "strict" if name == "d0" else "home"

    assert simulate(in_round(fleet, fleet.checked_average)) == {}

    (gathering,) = fleet.record(1)[0].gatherings
    assert (gathering.groups, gathering.setbacks) == (2, [])


def test_devices_dial_no_address_that_another_merely_claims(tmp_path, simulate, monkeypatch):
    fleet, dialled, dial = behind(tmp_path, ["none"] * 3 + ["home"] * 6), set(), Host.dial

    def noting(host, events, peer, *rest):
        dialled.update(peer.addresses if host.name != ROOT else ())
        return dial(host, events, peer, *rest)

    monkeypatch.setattr(Host, "dial", noting)
    for host in fleet.hosts.values():
        host.forge = lambda status: replace(status, addresses=(*status.addresses, ("victim", 22)))

    simulate(deliver(fleet, MODEL))

    assert {host for host, _ in dialled} == set(fleet.hosts)
