"""Where this device is on the network."""

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from treecast_core.protocol.messages import MAX_ADDRESSES, Address, Addresses
from treecast_core.system.routes import local_hosts
from treecast_core.system.sockets import may_dial


@dataclass(frozen=True)
class Location:
    addresses: Addresses = ()
    lan: bytes = b""  # The same on devices that share a LAN.
    is_proxied: bool = False


def addresses(towards_broker: str, port: int, announced: Address | None, *, is_local: bool) -> Addresses:
    """Ways to dial this device, likeliest first."""
    hosts = [towards_broker] if may_dial(towards_broker, loopback=is_local) else []
    if not is_local:
        hosts += [host for host in local_hosts() if may_dial(host, loopback=False)]
    found = [*([announced] if announced else []), *((host, port) for host in hosts)]
    return tuple(dict.fromkeys(found))[:MAX_ADDRESSES]


def lan_fingerprint() -> bytes:
    """The default router's two addresses. Homes share 192.168.1.1, but not its hardware address."""
    with suppress(OSError, ValueError, IndexError):  # A sandbox may have no such tables, or odd ones.
        for route in _table("/proc/net/route"):
            if route[1] == "00000000":
                router = str(ipaddress.IPv4Address(socket.ntohl(int(route[2], 16))))
                for neighbour in _table("/proc/net/arp"):
                    if (neighbour[0], neighbour[-1]) == (router, route[0]) and neighbour[3].strip("0:"):
                        return sha256(f"{router} {neighbour[3]}".encode()).digest()[:8]
    return b""


def proxy_fingerprint(proxy: Address, own: Addresses) -> bytes:
    """Such a network often has no default router. One proxy and one subnet then tell a LAN."""
    subnets = [host.rpartition(":" if ":" in host else ".")[0] for host, _ in own[:1]]
    return sha256(repr((proxy, subnets)).encode()).digest()[:8]


def _table(path: str) -> list[list[str]]:
    return [line.split() for line in Path(path).read_text().splitlines()[1:]]


def is_this_machine(host: str) -> bool:
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as sock:
                sock.bind(address)
                return True
    return False
