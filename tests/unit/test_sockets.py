import asyncio
import errno
import socket
import struct
import time

import ifaddr
import pytest

from edge_agent.service import location
from treecast_core.system import routes, sockets


class Kernel:
    def __init__(self, tcp_info):
        self._tcp_info = tcp_info

    def getsockopt(self, *_):
        return self._tcp_info or refuse()


def refuse(*_):
    raise OSError(errno.ENOPROTOOPT, "Protocol not available")


@pytest.mark.parametrize(
    ("tcp_info", "seconds"),
    [
        (struct.pack("68xI76xI", 9000, 7000), 0.007),
        (struct.pack("68xI32x", 9000), 0.009),
        (bytes(152), routes.ASSUMED_ROUND_TRIP),
        (None, routes.ASSUMED_ROUND_TRIP),
    ],
    ids=["whole", "short", "zeros", "refused"],
)
def test_the_round_trip_is_the_best_that_the_kernel_knows(tcp_info, seconds):
    assert routes.least_round_trip(Kernel(tcp_info)) == seconds


def test_a_device_without_netlink_still_has_the_address_that_reaches_the_broker(monkeypatch):
    monkeypatch.setattr(ifaddr, "get_adapters", refuse)

    assert location.addresses("192.0.2.7", 7400, None, is_local=False) == (("192.0.2.7", 7400),)


def test_a_name_is_judged_by_the_addresses_that_it_has():
    with pytest.raises(OSError, match="no address that we dial"):
        asyncio.run(sockets.resolve_claims([("localhost", 1)], loopback=False))


def test_a_slow_name_does_not_hold_up_the_other_addresses(monkeypatch):
    monkeypatch.setattr(sockets, "SLOW_NAME_SECONDS", 0.05)

    async def resolve():
        asyncio.get_running_loop().getaddrinfo = lambda *_, **__: asyncio.sleep(20, [])
        return await sockets.resolve_claims([("slow.test", 1), ("127.0.0.1", 2)], loopback=True)

    began = time.monotonic()
    assert [(kind, address) for _, kind, _, _, address in asyncio.run(resolve())] == [
        (socket.SOCK_STREAM, ("127.0.0.1", 2))
    ]
    assert time.monotonic() - began < 10
