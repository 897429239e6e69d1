"""Listening and dialling, over IPv4 and IPv6."""

import asyncio
import ipaddress
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohappyeyeballs

from treecast_core.errors import UsageError, reason
from treecast_core.protocol.messages import Address

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
NEXT_ADDRESS_SECONDS = 0.25
SLOW_NAME_SECONDS = 2
TCP_MAXSEG = 2  # Builds of Python differ in which options they name.
SMALL_SEGMENT_BYTES = 1140  # Packets stay within 1,200 bytes, which any path that carries IPv6 or QUIC lets through.

Candidate = aiohappyeyeballs.AddrInfoType
Connect = Callable[[Address, float], Awaitable[socket.socket]]  # With the seconds that it may take.
Incoming = Callable[[], Awaitable[socket.socket]]  # Gives the next connection.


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


def share_port(listener: socket.socket) -> None:
    """Lets us dial from the listening port. It is set only now, so that another program still finds the port taken."""
    tune(listener, socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # Out of open files, or the peer has already gone.
            await asyncio.sleep(0.1)


async def until_readable(sock: socket.socket, seconds: float | None = None) -> bool:
    """Returns whether it became so in time."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await readable.wait()
    finally:
        loop.remove_reader(sock)
    return readable.is_set()


async def greet_each(
    incoming: Incoming, greet: Callable[[socket.socket], Coroutine[Any, Any, None]], most: int
) -> None:
    """With too many at once the oldest gives way, since silent strangers must not keep the fleet out."""
    greeting: dict[asyncio.Task[None], None] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            sock = await incoming()
            if len(greeting) >= most:
                oldest = next(iter(greeting))
                oldest.cancel()
                del greeting[oldest]
            task = tasks.create_task(greet(sock))
            greeting[task] = None
            task.add_done_callback(lambda done: greeting.pop(done, None))
            await asyncio.sleep(0)


def port_in_use(port: int, error: OSError, setting: str) -> UsageError:
    cause = reason(error).partition(" (")[0].lower()
    advice = (
        "Run it as a service, with `install`" if isinstance(error, PermissionError) else "Stop the program that has it"
    )
    return UsageError(f"Cannot listen on port {port}: {cause}. {advice}, or change {setting}.")


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def ip_version(host: str) -> int:
    """Of an address that is a number."""
    return 6 if ":" in host else 4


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


def tune(sock: socket.socket, level: int, option: int, value: int) -> None:
    """Sets an option that we can do without, since old kernels and sandboxes refuse some."""
    with suppress(OSError):
        sock.setsockopt(level, option, value)


async def _resolve(address: Address) -> Sequence[Candidate]:
    try:
        with suppress(socket.gaierror):  # A number needs no thread.
            return socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        return await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    except ValueError:
        raise OSError(f"{address[0]!r} is not a host name") from None


async def resolve_claims(addresses: Sequence[Address], *, loopback: bool) -> list[Candidate]:
    """Those of a peer's addresses that we may dial, in order. One slow name does not hold the others up for long."""
    found: list[list[Candidate]] = [[] for _ in addresses]
    failure = OSError("it has no address that we dial")

    async def look_up(position: int, address: Address) -> None:
        nonlocal failure
        try:
            found[position] = [each for each in await _resolve(address) if may_dial(str(each[4][0]), loopback=loopback)]
        except OSError as error:
            failure = error
        if found[position] and deadline.when() is None:
            deadline.reschedule(asyncio.get_running_loop().time() + SLOW_NAME_SECONDS)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            await asyncio.gather(*(look_up(*numbered) for numbered in enumerate(addresses)))
    if not any(found):
        raise failure
    return [candidate for each in found for candidate in each]


async def connect(candidates: Sequence[Candidate], *, small_packets: bool = False, from_port: int = 0) -> socket.socket:
    """The first to answer, each starting a little after the one before. `small_packets` binds the far end too."""

    def new_socket(candidate: Candidate) -> socket.socket:
        sock = socket.socket(*candidate[:3])
        if small_packets:
            tune(sock, socket.IPPROTO_TCP, TCP_MAXSEG, SMALL_SEGMENT_BYTES)
        if from_port:
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                tune(sock, socket.SOL_SOCKET, option, 1)
            try:
                # Both ports are fixed, so a closed connection that lingered would keep the next one out for a minute.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.bind(("", from_port))
            except OSError:
                sock.close()
                raise
        return sock

    try:
        return await aiohappyeyeballs.start_connection(
            candidates, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS, socket_factory=new_socket
        )
    except OSError as error:  # asyncio's text names the address and leaves out the cause.
        raise OSError(error.errno, os.strerror(error.errno)) if error.errno else error from None


def reached_by(sock: socket.socket, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """The candidates that this socket is connected to, or all of them if the kernel does not say."""
    with suppress(OSError):
        return [each for each in candidates if each[4][:2] == sock.getpeername()[:2]] or candidates
    return candidates


async def connect_for_control(address: Address, seconds: float) -> socket.socket:
    """For an address that the operator gave. Control traffic is light, so it always uses packets that fit any path."""
    candidates = await _resolve(address)
    async with answer_within(seconds):
        return await connect(candidates, small_packets=True)


@asynccontextmanager
async def answer_within(seconds: float) -> AsyncIterator[None]:
    """A timeout whose error has words."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TimeoutError(f"timed out after {seconds} s") from None


def show(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
