"""Wires an agent to the real broker, network and disk."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from edge_agent import settings
from edge_agent.replies import folder as replies
from edge_agent.replies.encoder_process import EncoderProcess
from edge_agent.service import location
from edge_agent.service.agent import Agent
from edge_agent.storage.layout import REPLIES_FOLDER
from edge_agent.storage.models import ID_FILE, Models
from edge_agent.storage.state import StateFile
from treecast_core.errors import UsageError
from treecast_core.protocol.mqtt import MqttBroker
from treecast_core.protocol.names import RELAY_PORT
from treecast_core.relay.content.coding import measure_speed
from treecast_core.relay.wire.opening import Opener
from treecast_core.relay.wire.tcp import TlsTransport
from treecast_core.system import daemon, sockets
from treecast_core.system.bundle import SETTINGS_FILE, device_credentials
from treecast_core.system.disk import Disk
from treecast_core.system.files import AGENT, SHARED, sole_owner, write_atomically
from treecast_core.system.proxy import Egress

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 64
TOKEN_FILE = "token"


async def serve(folder: Path) -> None:
    if not (folder / SETTINGS_FILE).exists() and (folder / TOKEN_FILE).exists():
        await _join_on_first_boot(folder)
    chosen, credentials = settings.load(folder), device_credentials(folder)
    tls = credentials.broker_context(chosen.broker)
    with sole_owner(folder, AGENT), Disk() as disk, _listen(chosen, folder) as listener:
        state_file = StateFile(folder, chosen, credentials.fingerprint())
        broker = MqttBroker(
            chosen.fleet, chosen.broker, state_file.broker_hosts, tls, (egress := Egress(chosen.proxy)).connect
        )

        def is_local() -> bool:
            """A proxy on this machine may lead anywhere."""
            if any(map(egress.proxy_for, [chosen.coordinator, *state_file.broker_hosts()])):
                return chosen.coordinator in sockets.LOOPBACK_NAMES
            return not broker.local_host or sockets.parse_ip(broker.local_host).is_loopback

        def locate() -> location.Location:
            announced = chosen.announced(transport.port)
            addresses = location.addresses(broker.local_host, transport.port, announced, is_local=is_local())
            lan = b"" if is_local() else location.lan_fingerprint()
            if (proxy := egress.proxy_for(chosen.coordinator)) and not lan:
                lan = location.proxy_fingerprint(proxy.address, addresses)
            return location.Location(addresses, lan, proxy is not None)

        transport = TlsTransport(
            Opener(credentials, chosen.id),
            listener.getsockname()[1],
            partial(sockets.accept, listener),
            MAX_HANDSHAKES,
            is_local,
            egress,
        )
        sockets.share_port(listener)
        if Models(folder).device_id != chosen.id:
            with suppress(OSError):  # A bad disk is reported with the first round.
                write_atomically(folder / ID_FILE, f"{chosen.id}\n".encode(), SHARED)
        encoder = EncoderProcess()
        agent = Agent(state_file, broker, transport, disk, locate, measure_speed(encoding=False), encoder)
        with suppress(OSError):  # Not every disk has pipes, and the agent also looks by itself.
            bell = replies.open_bell(folder / REPLIES_FOLDER)
            asyncio.get_running_loop().add_reader(bell, _answer_bell, bell, agent)
        log.info("Device %s of fleet %s relays on port %d", chosen.id, chosen.fleet, transport.port)
        daemon.notify("READY=1")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(encoder.run())
            await agent.run()


def _answer_bell(bell: int, agent: Agent) -> None:
    with suppress(BlockingIOError):
        os.read(bell, 4096)
    agent.look_for_replies()


def _listen(chosen: settings.AgentSettings, folder: Path) -> socket.socket:
    """With no port set, several agents and a coordinator can share a machine."""
    setting = f"relay_port in {folder / SETTINGS_FILE}"
    if chosen.relay_port:
        return sockets.listen(chosen.relay_port, setting)
    if not location.is_this_machine(chosen.coordinator):
        with suppress(UsageError):
            return sockets.listen(RELAY_PORT, setting)
    return sockets.listen(0, setting)


async def _join_on_first_boot(folder: Path) -> None:
    from edge_agent.join import join_when_possible  # A running agent has no use for the X.509 code.

    daemon.notify("READY=1")  # The network may take days to come, and systemd would not wait.
    await join_when_possible(folder, (folder / TOKEN_FILE).read_text(errors="replace"))
    await asyncio.to_thread((folder / TOKEN_FILE).unlink)
