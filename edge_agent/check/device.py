"""Checks the device itself: its settings, its agent and its disk."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from edge_agent import settings
from edge_agent.check.finding import Finding
from edge_agent.check.network import examine_network
from edge_agent.service.runner import PLACEHOLDERS
from edge_agent.storage.incoming import Incoming
from edge_agent.storage.layout import SEALS_FOLDER, model_folders, stored_channels
from edge_agent.storage.models import Models
from edge_agent.storage.scrubber import has_rotted
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import free_bytes
from treecast_core.errors import TreecastError, UsageError, printable, reason
from treecast_core.protocol.messages import Kind
from treecast_core.protocol.names import DEFAULT_CHANNEL
from treecast_core.system.bundle import device_credentials
from treecast_core.system.files import AGENT, sole_owner
from treecast_core.system.sockets import listen


def examine(folder: Path) -> Iterator[Finding]:
    chosen, credentials = settings.load(folder), device_credentials(folder)
    yield Finding("settings", True, f"device {chosen.id} of fleet {chosen.fleet}")
    relay_tls = credentials.relay_context(server=False)  # It explains credentials that are missing or damaged.
    named = x509.load_pem_x509_certificate(credentials.certificate.read_bytes()).subject.rfc4514_string()[3:]
    advice = "" if named == chosen.id else f", not {chosen.id}. Put that id back in agent.yaml, or enrol again"
    yield Finding("certificate", named == chosen.id, f"it names {named}{advice}")
    state_file = StateFile(folder, chosen, credentials.fingerprint())
    channels = sorted({*state_file.channels, *stored_channels(folder, SEALS_FOLDER), *stored_channels(folder)})
    newest = {name: model.round if (model := Models(folder, name).latest()) else 0 for name in channels}
    if words := chosen.command("on_model"):
        troubles = [state.command_trouble for state in state_file.channels.values()]
        yield _hook("on_model", words, troubles, "has not failed, and keeps up")
    if words := chosen.command("accept_model"):
        awaited = {mark.round for name, mark in state_file.trust.marks.items() if newest.get(name) != mark.round}
        refused = (error for error in state_file.state.outbox if error.kind is Kind.REJECTED and error.round in awaited)
        troubles = [f"in round {error.round}, {error.detail}" for error in refused]
        yield _hook("accept_model", words, troubles, "has refused no target")
    yield _agent(folder, chosen.relay_port)
    yield _disk(folder, state_file, newest)
    yield _models(folder, newest)
    if advice := state_file.state.upgrade_advice:
        yield Finding("version", False, advice)
        return
    yield from examine_network(
        chosen, credentials, relay_tls, state_file.broker_hosts(), state_file.coordinator_hosts()
    )


def _hook(hook: settings.Hook, words: list[str], troubles: list[str], if_well: str) -> Finding:
    known = [f"{{{name}}}" for name in PLACEHOLDERS]
    if typo := next((word for word in words if re.fullmatch(r"\{\w+\}", word) and word not in known), None):
        return Finding(hook, False, f"{typo} is not filled in. Use one of {', '.join(known)}")
    if not shutil.which(program := words[0]) and "{" not in program:
        return Finding(hook, False, f"{program} is not a program that can be run. Give its full path")
    trouble = next(filter(None, troubles), "")
    return Finding(hook, not trouble, printable(trouble) or f"{program} {if_well}")


def _models(folder: Path, newest: dict[str, int]) -> Finding:
    """Hashes each model whole, since that is the only way to see rot."""
    for sealed in (each for channel in newest for each in model_folders(folder, channel, SEALS_FOLDER)):
        seal = sealed.read_seal()
        is_expected = seal and (sealed.round >= newest[sealed.channel] or (sealed.path / seal.name).exists())
        if seal and is_expected and has_rotted(sealed.path / seal.name, sealed.sha256):
            advice = "The agent fetches its target again. If this recurs, check the disk"
            return Finding("models", False, f"round {sealed.round} is damaged or was deleted. {advice}")
    stored = [
        f"round {number} is stored" + ("" if channel == DEFAULT_CHANNEL else f" in {channel}")
        for channel, number in newest.items()
        if number
    ]
    return Finding("models", True, "; ".join(stored) or "none yet")


def _agent(folder: Path, port: int | None) -> Finding:
    try:
        with sole_owner(folder, AGENT), listen(port or 0, "relay_port in agent.yaml"):
            return Finding("agent", False, "it is not running. Start the service, or `treecast-agent run`")
    except UsageError as error:
        return Finding("agent", False, f"it is not running. {error}")
    except TreecastError:
        return Finding("agent", True, "it is running")


def _disk(folder: Path, state_file: StateFile, newest: dict[str, int]) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding("disk", False, f"cannot write in {folder}: {reason(error)}. Free some space, or remount it")
    free = free_bytes(folder)
    text = f"{free / 1e6:,.0f} MB free"
    for target in filter(None, map(state_file.stored_target, state_file.channels)):
        config, incoming = target.config, Incoming(folder, target.config.channel)
        has_room = (
            free >= config.size or incoming.part(config.sha256).exists() or incoming.trial(config.sha256).exists()
        )
        if not (has_room or target.place.cancelled or newest[config.channel] == config.round):
            need = f"round {config.round} needs {config.size / 1e6:,.0f} MB"
            return Finding("disk", False, f"{text}; {need}. Free some space")
    return Finding("disk", True, text)
