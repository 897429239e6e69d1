"""Listening and dialling, over IPv4 and IPv6."""

import asyncio
import ipaddress
import socket
import struct

from treecast_core.errors import Untrusted, UsageError, reason
from treecast_core.protocol.messages import Address

NEXT_ADDRESS_SECONDS = 0.25
TCP_INFO = struct.Struct("68xI76xI")  # The smoothed and the least round trip in Linux's tcp_info, in microseconds.


def listen(port: int, setting: str) -> socket.socket:
    dual = socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            ("", port), family=socket.AF_INET6 if dual else socket.AF_INET, dualstack_ipv6=dual, backlog=1024
        )
    except OSError as error:
        raise port_in_use(port, error, setting) from None
    listener.setblocking(False)
    return listener


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # Out of open files, or the peer has already gone.
            await asyncio.sleep(0.1)


def port_in_use(port: int, error: OSError, setting: str) -> UsageError:
    cause = reason(error).partition(" (")[0].lower()
    return UsageError(f"Cannot listen on port {port}: {cause}. Stop the program that has it, or change {setting}.")


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    try:
        return parse_ip(str(socket.getaddrinfo(host, 0)[0][4][0])).is_loopback
    except OSError:
        return False


def may_dial(host: str, *, loopback: bool) -> bool:
    """Addresses are other devices' claims, and must not point us at a metadata service or at ourselves."""
    address = parse_ip(host)
    if address.is_link_local or address.is_multicast or address.is_unspecified:
        return False
    return loopback or not address.is_loopback


async def connect(addresses: tuple[Address, ...], *, loopback: bool) -> socket.socket:
    """The first address to answer, each starting a little after the one before."""
    attempts = [
        asyncio.create_task(_connect(address, position * NEXT_ADDRESS_SECONDS, loopback))
        for position, address in enumerate(addresses)
    ]
    winner, failure = None, OSError("it has no address that can be dialled")
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                winner = await attempt
            except OSError as error:
                failure = error
            else:
                return winner
        raise failure
    finally:
        for task in attempts:
            if not task.cancel() and not task.exception() and task.result() is not winner:
                task.result().close()


async def _connect(address: Address, delay: float, loopback: bool) -> socket.socket:
    await asyncio.sleep(delay)
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except ValueError:
        raise OSError(f"{address[0]!r} is not a host name") from None
    failure = OSError(f"{address[0]} is not an address that we dial")
    for family, kind, _, _, resolved in found:
        if may_dial(str(resolved[0]), loopback=loopback):
            sock = socket.socket(family, kind)
            sock.setblocking(False)
            try:
                await loop.sock_connect(sock, resolved)
            except BaseException as error:
                sock.close()
                if not isinstance(error, OSError):
                    raise
                failure = error
            else:
                return sock
    raise failure


def least_round_trip(sock: socket.socket) -> float:
    known: tuple[int, int] = TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size))
    return min(known) / 1e6


def show(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_message(writer: asyncio.StreamWriter | asyncio.WriteTransport, data: bytes) -> None:
    writer.write(len(data).to_bytes(4) + data)


async def read_message(reader: asyncio.StreamReader, limit: int) -> bytes:
    length = int.from_bytes(await reader.readexactly(4))
    if length > limit:
        raise Untrusted(f"a message of {length} bytes is over the limit of {limit}")
    return await reader.readexactly(length)
