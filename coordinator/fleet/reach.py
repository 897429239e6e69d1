"""Who can link to whom across routers and proxies, and at which addresses. Pure.

Outside a site, a device is given only addresses that the coordinator has itself seen or dialled.
"""

from enum import IntEnum

from coordinator.records import Facts
from treecast_core.protocol.messages import Peer
from treecast_core.system.sockets import ip_version

IP_VERSIONS = (6, 4)  # Best first.


class Reach(IntEnum):
    ROOT_ONLY = 0
    DIALS_OUT = 1
    PUNCHES = 2
    OPEN = 3


def reach(facts: Facts, version: int) -> Reach:
    if facts.reachable and facts.reached_at and ip_version(facts.reached_at[0]) == version:
        return Reach.OPEN
    if facts.is_proxied or (facts.ways and version not in facts.ways):
        return Reach.ROOT_ONLY
    return Reach.PUNCHES if version in facts.ways and facts.ways[version].punches else Reach.DIALS_OUT


def can_try(facts: Facts, version: int) -> bool:
    return not facts.is_proxied and version in facts.ways and facts.ways[version].keeps_ports


def share_a_router(one: Facts, other: Facts, version: int) -> bool:
    """They come from one public address, or have public ones of their own on one LAN, as is usual with IPv6."""
    host = one.ways[version].address[0]
    is_own_address = any(host == own for own, _ in one.addresses)
    return host == other.ways[version].address[0] or (is_own_address and b"" != one.lan == other.lan)


def as_peer(name: str, facts: Facts, dialler: Facts | None) -> Peer:
    """How a device of another site, or with None the root, can dial it."""
    checked = facts.reached_at if facts.reachable else None
    if checked and (not dialler or reach(dialler, ip_version(checked[0])) > Reach.ROOT_ONLY):
        return Peer(name, (checked,))
    if not dialler or name in dialler.unpunchable:
        return Peer(name)
    shared = [
        facts.ways[version].address
        for version in IP_VERSIONS
        if all(can_try(each, version) and reach(each, version) >= Reach.PUNCHES for each in (facts, dialler))
        if facts.ways[version].address[0] != dialler.ways[version].address[0]  # Few routers turn a dial back inside.
    ]
    return Peer(name, tuple(shared), punch=bool(shared))


def kind_of_nat(facts: Facts) -> str | None:
    """For users. A `home` router keeps ports, and a `strict` one does not."""
    if facts.reachable or facts.is_proxied:
        return "none" if facts.reachable else "proxy"
    if facts.reachable is None or not facts.ways:
        return None
    return "home" if any(way.keeps_ports for way in facts.ways.values()) else "strict"
