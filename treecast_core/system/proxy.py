"""Reaches the coordinator through an HTTP proxy. No text made here holds the password."""

import asyncio
import base64
import logging
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from treecast_core.errors import UsageError, printable, reason
from treecast_core.protocol.messages import Address
from treecast_core.system import sockets

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 16 << 10
URL = r"(?:http://)?(?:(?P<account>.*)@)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?/?"
CHECK_SETTING = "Check the proxy's address in --proxy, agent.yaml or $HTTPS_PROXY"
WRONG_ACCOUNT = "it wants another user name or password", "Correct them, and write a % in either as %25"
REFUSALS = {  # By the start of the status: the cause, and the next step.
    "401": WRONG_ACCOUNT,
    "407": WRONG_ACCOUNT,
    "403": ("it allows no tunnel there", "Most allow only port 443, which `treecast init --port 443` uses"),
    "5": ("it cannot reach that address", "Check that `treecast serve` runs, and that its firewall lets the proxy in"),
}


class ProxyError(ConnectionError):
    def __init__(self, proxy: Address, why: str, advice: str = CHECK_SETTING) -> None:
        super().__init__(f"the proxy {sockets.show(proxy)} failed: {why}")
        self.advice = advice


@dataclass(frozen=True)
class Proxy:
    address: Address
    url: str = field(repr=False)
    account: str = field(repr=False)
    is_ambient: bool = False  # It comes from the environment, and may not be meant for us.

    @staticmethod
    def parse(url: str, source: str, *, is_ambient: bool = False) -> "Proxy":
        """A password may have any character. Only % must be escaped."""
        found = re.fullmatch(URL, url := url.strip(), re.ASCII | re.IGNORECASE)
        if not found or re.match(r"(?!http:)\w+://", url, re.IGNORECASE) or not 0 < int(found["port"] or 80) < 65536:
            raise UsageError(f"{source} must have the form http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.")
        return Proxy(
            (found["ipv6"] or found["host"], int(found["port"] or 80)), url, unquote(found["account"] or ""), is_ambient
        )

    async def tunnel(self, address: Address, seconds: float) -> socket.socket:
        lines = [f"CONNECT {sockets.show(address)} HTTP/1.1", f"Host: {sockets.show(address)}"]
        if self.account:
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(self.account.encode()).decode()}")
        try:
            with await sockets.connect_for_control(self.address, seconds) as sock:
                async with sockets.answer_within(2 * seconds):
                    await asyncio.get_running_loop().sock_sendall(sock, "\r\n".join([*lines, "", ""]).encode())
                    status = await _read_status(sock)
                if status.startswith("2"):
                    return sock.dup()
        except OSError as error:
            raise ProxyError(self.address, reason(error)) from None
        known = (refusal for start, refusal in REFUSALS.items() if status.startswith(start))
        raise ProxyError(self.address, *next(known, (f"it answered {printable(status)}", CHECK_SETTING)))


async def _read_status(sock: socket.socket) -> str:
    """In TLS the client speaks first, so nothing follows the answer."""
    answer = b""
    while not re.search(rb"\n\r?\n", answer):
        if len(answer) > MAX_ANSWER_BYTES or not (part := await asyncio.get_running_loop().sock_recv(sock, 4096)):
            raise ConnectionError("it gave no answer to CONNECT")
        answer += part
    return found[1].decode() if (found := re.match(rb"HTTP/\S+ +(\d{3})", answer)) else "nonsense"


class Egress:
    """The way out to the coordinator and the broker."""

    def __init__(self, setting: str = "", source: str = "proxy") -> None:
        """With no setting, the proxy is $HTTPS_PROXY, except for the hosts in $NO_PROXY."""
        self._proxy = Proxy.parse(setting, source) if setting else _ambient_proxy()
        self._direct: set[str] = set()  # Hosts that answered without the environment's proxy, after it had failed.

    async def connect(self, address: Address, seconds: float) -> socket.socket:
        host = address[0]
        if not (proxy := self.proxy_for(host)):
            try:
                return await sockets.connect_for_control(address, seconds)
            except OSError:
                self._direct.discard(host)
                raise
        try:
            return await proxy.tunnel(address, seconds)
        except ProxyError:
            if proxy.is_ambient:  # Many machines have a proxy only for the web, and it refuses our ports.
                with suppress(OSError):
                    sock = await sockets.connect_for_control(address, seconds)
                    self._direct.add(host)
                    return sock
            raise

    def proxy_for(self, host: str) -> Proxy | None:
        if not ((proxy := self._proxy) and proxy.is_ambient):
            return proxy
        from urllib import request  # It takes 1.7 MiB, which an agent with no proxy saves.

        is_ours = host in sockets.LOOPBACK_NAMES and proxy.address[0] not in sockets.LOOPBACK_NAMES
        return None if is_ours or host in self._direct or request.proxy_bypass(host) else proxy


def _ambient_proxy() -> Proxy | None:
    try:
        url = os.environ.get("https_proxy") or os.environ.get("HTTPS_PROXY")
        return Proxy.parse(url, "$HTTPS_PROXY", is_ambient=True) if url else None
    except UsageError as error:
        log.warning("%s It is not used.", error)
        return None
