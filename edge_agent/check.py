"""Finds out why a device is not getting models. It does not disturb a running agent."""

import shutil
import socket
import ssl
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from edge_agent import settings
from edge_agent.storage.models import Models
from edge_agent.storage.state import Memory
from treecast_core.errors import TreecastError, Untrusted, UsageError, printable, reason
from treecast_core.protocol.names import ROOT
from treecast_core.relay.wire.frames import Checkup, Diagnosis, FrameReader, pack
from treecast_core.system.bundle import device_credentials
from treecast_core.system.files import AGENT, sole_owner
from treecast_core.system.sockets import least_round_trip, listen, show

CONNECT_SECONDS = 5
REFUSAL_SECONDS = 0.2


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str


def examine(folder: Path) -> Iterator[Finding]:
    chosen, credentials = settings.load(folder), device_credentials(folder)
    yield Finding("settings", True, f"device {chosen.id} of fleet {chosen.fleet}")
    broker_tls, relay_tls = credentials.broker_context(chosen.broker), credentials.relay_context(server=False)
    named = x509.load_pem_x509_certificate(credentials.certificate.read_bytes()).subject.rfc4514_string()[3:]
    advice = "" if named == chosen.id else f", not {chosen.id}. Put that id back in agent.yaml, or enrol again"
    yield Finding("certificate", named == chosen.id, f"it names {named}{advice}")
    memory = Memory(folder, chosen, credentials.fingerprint())
    if (words := chosen.command()) and not shutil.which(words[0]):
        yield Finding("on_model", False, f"{words[0]} is not a program that can be run. Give its full path")
    yield _agent(folder, chosen.relay_port)
    yield _disk(folder, memory)
    yield _first_good(
        [_try("broker", (host, chosen.broker.port), broker_tls, _greet) for host in memory.broker_hosts()]
    )
    hosts = memory.coordinator_hosts()
    yield _first_good([_try(ROOT, (host, chosen.coordinator_port), relay_tls, _consult) for host in hosts])


def _first_good(findings: list[Finding]) -> Finding:
    return next((finding for finding in findings if finding.ok), findings[0])


def _agent(folder: Path, port: int | None) -> Finding:
    try:
        with sole_owner(folder, AGENT), listen(port or 0, "relay_port in agent.yaml"):
            return Finding("agent", False, "it is not running. Start the service, or `treecast-agent run`")
    except UsageError as error:
        return Finding("agent", False, f"it is not running. {error}")
    except TreecastError:
        return Finding("agent", True, "it is running")


def _disk(folder: Path, memory: Memory) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding("disk", False, f"cannot write in {folder}: {reason(error)}. Free some space, or remount it")
    free, latest = shutil.disk_usage(folder).free, Models(folder).latest()
    text = f"{free / 1e6:,.0f} MB free; " + (f"round {latest.round} is stored" if latest else "no model yet")
    try:
        config = memory.trust.accept_assignment(memory.state.assignment).config
    except Untrusted:
        return Finding("disk", True, text)
    has_room = free >= config.size or (latest and latest.round == config.round) or any(folder.glob("incoming/*.part"))
    advice = "" if has_room else f"; round {config.round} needs {config.size / 1e6:,.0f} MB. Free some space"
    return Finding("disk", bool(has_room), text + advice)


def _try(
    subject: str, address: tuple[str, int], tls: ssl.SSLContext, talk: Callable[[ssl.SSLSocket], tuple[bool, str]]
) -> Finding:
    try:
        with (
            socket.create_connection(address, CONNECT_SECONDS) as plain,
            tls.wrap_socket(plain, server_hostname=address[0]) as sock,
        ):
            ok, text = talk(sock)
    except socket.gaierror:
        ok, text = False, "the name does not resolve. Check DNS, and the name in agent.yaml"
    except ssl.SSLCertVerificationError as error:
        ok, text = False, f"its certificate is not one we trust ({error.verify_message}). Is this another fleet's?"
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        ok, text = False, "it refuses our certificate. If this device was revoked or replaced, enrol it again"
    except ConnectionRefusedError:
        ok, text = False, "nothing listens on that port. Is `treecast serve` running?"
    except (OSError, Untrusted) as error:
        ok, text = False, f"no answer on that port ({reason(error)}). Check the route and the firewall"
    return Finding(subject, ok, f"{show(address)}: {text}")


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
