"""Lets devices that hold a token enrol themselves."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from coordinator.admin.enrolment import Admin, IdTaken
from coordinator.settings import credentials
from treecast_core.errors import TreecastError, Untrusted
from treecast_core.protocol.joining import MAX_JOIN_BYTES, Bundle, JoinReply, JoinRequest
from treecast_core.protocol.messages import decode, encode
from treecast_core.system.daemon import now
from treecast_core.system.framing import framed, read_message
from treecast_core.system.sockets import Incoming, parse_ip

log = logging.getLogger(__name__)

JOIN_SECONDS = 10
PARALLEL_JOINS = 64
JOINS_PER_SECOND, JOIN_BURST = 10, 250  # A whole site may boot at once behind one address.
REFUSALS_PER_SECOND, REFUSAL_BURST = 0.2, 10
MAX_ADDRESSES = 10_000


class Allowance:
    """A token bucket for each source address, so that one cannot use up another's."""

    def __init__(self, rate: float, burst: int) -> None:
        self._cost, self._slack = 1 / rate, (burst - 1) / rate
        self._paid_until: dict[str, float] = {}

    def has_room(self, address: str, time: float) -> bool:
        return self._paid_until.get(address, time) <= time + self._slack

    def spend(self, address: str, time: float) -> None:
        self._paid_until[address] = max(time, self._paid_until.pop(address, time)) + self._cost
        if len(self._paid_until) > MAX_ADDRESSES:
            del self._paid_until[next(iter(self._paid_until))]


async def serve(
    folder: Path,
    incoming: Incoming,
    on_joined: Callable[[str], Awaitable[None]],
    on_id_taken: Callable[[str], None],
) -> None:
    joins, refusals = Allowance(JOINS_PER_SECOND, JOIN_BURST), Allowance(REFUSALS_PER_SECOND, REFUSAL_BURST)
    one_at_a_time = asyncio.Lock()

    def admit(request: JoinRequest) -> Bundle:
        with closing(Admin(folder)) as admin:
            return admin.admit(request)

    async def decide(address: str, request: JoinRequest) -> JoinReply:
        if not (joins.has_room(address, now()) and refusals.has_room(address, now())):
            return JoinReply(refusal="Too many joins from this address. Try again in a minute.", try_again=True)
        joins.spend(address, now())
        try:
            async with one_at_a_time:
                bundle = await asyncio.to_thread(admit, request)
        except IdTaken as error:  # Its token is good, and the operator can free the id.
            on_id_taken(request.device)
            return JoinReply(refusal=str(error), try_again=True)
        except TreecastError as error:
            refusals.spend(address, now())
            log.warning("Refused a join from %s: %s", address, error)
            return JoinReply(refusal=str(error))
        log.info("%s joined from %s", request.device, address)
        try:
            await on_joined(request.device)
        except TreecastError as error:  # It is enrolled all the same, and the next reload finds it.
            log.error("%s", error)
        return JoinReply(bundle)

    async def answer(sock: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        with suppress(OSError, EOFError, Untrusted), ExitStack() as undo:
            undo.callback(sock.close)
            address = str(parse_ip(sock.getpeername()[0]))
            async with asyncio.timeout(JOIN_SECONDS):
                transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
                undo.pop_all()
                undo.callback(transport.close)
                request = decode(await read_message(reader, MAX_JOIN_BYTES), JoinRequest)
            transport.write(framed(encode(await decide(address, request))))

    async def answer_forever() -> None:
        while True:
            await answer(await incoming())

    tls = credentials(folder).join_context()
    # Strangers can reach this port, so they get only so many of our open files.
    await asyncio.gather(*(answer_forever() for _ in range(PARALLEL_JOINS)))
