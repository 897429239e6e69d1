"""Checks the ways to the broker and to the coordinator."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator

from edge_agent.check.finding import Finding
from edge_agent.settings import AgentSettings
from treecast_core.errors import Untrusted, printable, reason
from treecast_core.protocol.mqtt_reasons import explain_error
from treecast_core.protocol.names import ROOT
from treecast_core.relay.wire.frames import Checkup, Diagnosis, FrameReader, pack
from treecast_core.system.proxy import Egress, ProxyError
from treecast_core.system.routes import least_round_trip
from treecast_core.system.sockets import show
from treecast_core.system.tls import Credentials

CONNECT_SECONDS = 5
REFUSAL_SECONDS = 0.2
HUNG_UP = (
    "it hangs up with no reason, as it does when it refuses our certificate. "
    "If this device was revoked or replaced, enrol it again; if not, see the server's log"
)


def examine_network(
    chosen: AgentSettings,
    credentials: Credentials,
    relay_tls: ssl.SSLContext,
    broker_hosts: list[str],
    hosts: list[str],
) -> Iterator[Finding]:
    broker_tls = credentials.broker_context(chosen.broker)
    egress = Egress(chosen.proxy)
    yield _first_good([_try("broker", (host, chosen.broker.port), egress, broker_tls, _greet) for host in broker_hosts])
    yield _first_good([_try(ROOT, (host, chosen.coordinator_port), egress, relay_tls, _consult) for host in hosts])


def _first_good(findings: list[Finding]) -> Finding:
    return next((finding for finding in findings if finding.ok), findings[0])


def _try(
    subject: str,
    address: tuple[str, int],
    egress: Egress,
    tls: ssl.SSLContext,
    talk: Callable[[ssl.SSLSocket], tuple[bool, str]],
) -> Finding:
    try:
        with asyncio.run(egress.connect(address, CONNECT_SECONDS)) as plain:
            plain.settimeout(CONNECT_SECONDS)
            with tls.wrap_socket(plain, server_hostname=address[0]) as sock:
                ok, text = talk(sock)
    except ProxyError as error:
        ok, text = False, f"{error}. {error.advice}"
    except socket.gaierror:
        ok, text = False, "the name does not resolve. Check DNS, and the name in agent.yaml"
    except (ssl.SSLEOFError, ConnectionResetError, BrokenPipeError):
        ok, text = False, HUNG_UP
    except ssl.SSLError as error:
        ok, text = False, explain_error(error)
    except ConnectionRefusedError:
        ok, text = False, "nothing listens on that port. Is `treecast serve` running?"
    except (OSError, Untrusted) as error:
        ok, text = False, f"no answer on that port ({reason(error)}). Check the route and the firewall"
    way = f", through the proxy {show(proxy.address)}" if (proxy := egress.proxy_for(address[0])) else ""
    return Finding(subject, ok, f"{show(address)}{way}: {text}")


def _greet(sock: ssl.SSLSocket) -> tuple[bool, str]:
    """TLS 1.3 shows a refusal only at the first read. Going on to MQTT would throw the running agent out."""
    sock.settimeout(REFUSAL_SECONDS + 2 * least_round_trip(sock))
    try:
        sock.recv(1)
    except TimeoutError:
        return True, "it accepts our certificate"
    raise ConnectionResetError


def _consult(sock: ssl.SSLSocket) -> tuple[bool, str]:
    sock.sendall(pack(Checkup()))
    reader = FrameReader()
    while data := sock.recv(4096):
        for frame in reader.feed(data):
            if isinstance(frame, Diagnosis):
                return frame.ok, printable(frame.text)
    raise ConnectionResetError
