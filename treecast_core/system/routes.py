"""What the kernel knows of the way to a peer. None of it sends a packet, and a kernel may decline to say."""

import asyncio
import errno
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ifaddr

from treecast_core.errors import is_shortage
from treecast_core.system.sockets import parse_ip

WATCH_SECONDS = 2
MAX_RETRANSMISSIONS = 5  # Their pauses double, so this is 6 s on a LAN and longer on a slow or distant link.
ASSUMED_ROUND_TRIP = 0.05
TCP_INFO = 11  # Builds of Python differ in which options they name.
TCP_INFO_FIELDS = struct.Struct("2xB65xI76xI")


def _tcp_info(sock: socket.socket) -> tuple[int, int, int]:
    """Retransmissions in a row, and the smoothed and least round trip in microseconds. What is unknown is 0."""
    known = b""
    with suppress(OSError):
        known = sock.getsockopt(socket.IPPROTO_TCP, TCP_INFO, TCP_INFO_FIELDS.size)
    return TCP_INFO_FIELDS.unpack(known.ljust(TCP_INFO_FIELDS.size, b"\0"))


def least_round_trip(sock: socket.socket) -> float:
    measured = [microseconds / 1e6 for microseconds in _tcp_info(sock)[1:] if 0 < microseconds < 0xFFFFFFFF]
    return min(measured, default=ASSUMED_ROUND_TRIP)


def smoothed_round_trip(sock: socket.socket) -> float:
    return _tcp_info(sock)[1] / 1e6


def unacknowledged_bytes(sock: socket.socket) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0


def local_hosts() -> list[str]:
    """This machine's addresses. Listing them needs netlink, which a sandbox may deny."""
    with suppress(OSError):
        return [ip.ip if isinstance(ip.ip, str) else ip.ip[0] for each in ifaddr.get_adapters() for ip in each.ips]
    return []


class Route:
    """The way that a connection took. TCP itself needs a quarter of an hour to notice that it is gone."""

    def __init__(self, sock: socket.socket, remote: tuple[Any, ...]) -> None:
        self._socket, self._family, self._remote = sock, sock.family, remote
        self._local: tuple[Any, ...] = sock.getsockname()
        self._first_source = self.source()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, on_fault: Callable[[str], None]) -> None:
        """Calls back with the cause when the connection is of no more use. Call `unwatch` before closing it."""

        def look() -> None:
            if fault := self._fault():
                on_fault(fault)
            else:
                self.watch(on_fault)

        if not parse_ip(self._remote[0]).is_loopback:
            self._timer = asyncio.get_running_loop().call_later(WATCH_SECONDS, look)

    def unwatch(self) -> None:
        if self._timer:
            self._timer.cancel()

    def source(self) -> str | None:
        """The address from which a new connection would leave: empty with no route, and None if we cannot ask."""
        try:
            with socket.socket(self._family, socket.SOCK_DGRAM) as probe:
                probe.connect(self._remote)
                return str(probe.getsockname()[0])
        except OSError as error:
            return None if is_shortage(error) else ""

    def _fault(self) -> str:
        sources = {self._first_source, self.source()}
        if (len(sources) > 1 and None not in sources) or self._has_lost_address():
            return "this machine's address or route has changed"
        if _tcp_info(self._socket)[0] >= MAX_RETRANSMISSIONS:
            return "what we send goes unanswered"
        return ""

    def _has_lost_address(self) -> bool:
        """A peer may have dialled an address of ours that is not the route's source."""
        try:
            with socket.socket(self._family, socket.SOCK_DGRAM) as probe:
                probe.bind((self._local[0], 0, *self._local[2:]))
        except OSError as error:
            return error.errno == errno.EADDRNOTAVAIL
        return False
