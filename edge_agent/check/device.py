"""Checks the device itself: its settings, its agent and its disk."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from edge_agent import settings
from edge_agent.check.finding import Finding
from edge_agent.check.network import examine_network
from edge_agent.storage.models import Models
from edge_agent.storage.state import Memory
from treecast_core.errors import TreecastError, Untrusted, UsageError, reason
from treecast_core.system.bundle import device_credentials
from treecast_core.system.files import AGENT, sole_owner
from treecast_core.system.sockets import listen


def examine(folder: Path) -> Iterator[Finding]:
    chosen, credentials = settings.load(folder), device_credentials(folder)
    yield Finding("settings", True, f"device {chosen.id} of fleet {chosen.fleet}")
    credentials.relay_context(server=False)  # It explains credentials that are missing or damaged.
    named = x509.load_pem_x509_certificate(credentials.certificate.read_bytes()).subject.rfc4514_string()[3:]
    advice = "" if named == chosen.id else f", not {chosen.id}. Put that id back in agent.yaml, or enrol again"
    yield Finding("certificate", named == chosen.id, f"it names {named}{advice}")
    memory = Memory(folder, chosen, credentials.fingerprint())
    if (words := chosen.command()) and not shutil.which(words[0]):
        yield Finding("on_model", False, f"{words[0]} is not a program that can be run. Give its full path")
    yield _agent(folder, chosen.relay_port)
    yield _disk(folder, memory)
    yield from examine_network(chosen, credentials, memory.broker_hosts(), memory.coordinator_hosts())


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
