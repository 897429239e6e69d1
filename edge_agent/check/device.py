"""Checks the device itself: its settings, its agent and its disk."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from edge_agent import settings
from edge_agent.check.finding import Finding
from edge_agent.check.network import examine_network
from edge_agent.storage.layout import SEALS_FOLDER, model_folders
from edge_agent.storage.models import Models
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import Store
from treecast_core.errors import TreecastError, Untrusted, UsageError, printable, reason
from treecast_core.system.bundle import device_credentials
from treecast_core.system.files import AGENT, sole_owner
from treecast_core.system.hashing import is_damaged
from treecast_core.system.sockets import listen


def examine(folder: Path) -> Iterator[Finding]:
    chosen, credentials = settings.load(folder), device_credentials(folder)
    yield Finding("settings", True, f"device {chosen.id} of fleet {chosen.fleet}")
    relay_tls = credentials.relay_context(server=False)  # It explains credentials that are missing or damaged.
    named = x509.load_pem_x509_certificate(credentials.certificate.read_bytes()).subject.rfc4514_string()[3:]
    advice = "" if named == chosen.id else f", not {chosen.id}. Put that id back in agent.yaml, or enrol again"
    yield Finding("certificate", named == chosen.id, f"it names {named}{advice}")
    state_file = StateFile(folder, chosen, credentials.fingerprint())
    if words := chosen.command():
        yield _on_model(words[0], state_file.state.command_trouble)
    yield _agent(folder, chosen.relay_port)
    latest_round = latest.round if (latest := Models(folder).latest()) else 0
    yield _disk(folder, state_file, latest_round)
    yield _models(folder, latest_round)
    if advice := state_file.state.upgrade_advice:
        yield Finding("version", False, advice)
        return
    yield from examine_network(
        chosen, credentials, relay_tls, state_file.broker_hosts(), state_file.coordinator_hosts()
    )


def _on_model(program: str, trouble: str) -> Finding:
    if not shutil.which(program):
        return Finding("on_model", False, f"{program} is not a program that can be run. Give its full path")
    return Finding("on_model", not trouble, printable(trouble) or f"{program} has not failed, and keeps up")


def _models(folder: Path, latest_round: int) -> Finding:
    """Hashes each model whole, since that is the only way to see rot."""
    for sealed in model_folders(folder, SEALS_FOLDER):
        seal = sealed.read_seal()
        is_expected = seal and (sealed.round >= latest_round or (sealed.path / seal.name).exists())
        if seal and is_expected and is_damaged(sealed.path / seal.name, sealed.sha256):
            advice = "The agent fetches its target again. If this recurs, check the disk"
            return Finding("models", False, f"round {sealed.round} is damaged or was deleted. {advice}")
    return Finding("models", True, f"round {latest_round} is stored" if latest_round else "none yet")


def _agent(folder: Path, port: int | None) -> Finding:
    try:
        with sole_owner(folder, AGENT), listen(port or 0, "relay_port in agent.yaml"):
            return Finding("agent", False, "it is not running. Start the service, or `treecast-agent run`")
    except UsageError as error:
        return Finding("agent", False, f"it is not running. {error}")
    except TreecastError:
        return Finding("agent", True, "it is running")


def _disk(folder: Path, state_file: StateFile, latest_round: int) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding("disk", False, f"cannot write in {folder}: {reason(error)}. Free some space, or remount it")
    store = Store(folder)
    free = store.free_bytes()
    text = f"{free / 1e6:,.0f} MB free"
    try:
        target = state_file.trust.accept_assignment(state_file.state.assignment)
    except Untrusted:
        return Finding("disk", True, text)
    config = target.config
    needs_no_room = target.place.cancelled or latest_round == config.round
    if needs_no_room or free >= config.size or store.partial(config.sha256).exists():
        return Finding("disk", True, text)
    return Finding("disk", False, f"{text}; round {config.round} needs {config.size / 1e6:,.0f} MB. Free some space")
