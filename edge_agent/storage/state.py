"""What an agent must remember across restarts.

The counters and the key that only move forward stand in the file's *name*. Damage to its contents then loses
only what the coordinator sends again, and never lets an older round or a retired key back in, nor runs a
finished command again.
"""

import asyncio
import logging
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edge_agent.settings import AgentSettings
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import PROTOCOL, ErrorReport, decode, encode
from treecast_core.protocol.trust import Trust
from treecast_core.protocol.versions import upgrade_advice
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.files import write_atomically

log = logging.getLogger(__name__)

NAME = re.compile(r"v1-(?P<fleet>.+)-(?P<counters>\d+\.\d+\.\d+\.\d+)-(?P<key>[0-9a-f]{64})")
MAX_STATE_BYTES = 4 << 20
SAVE_DELAY_SECONDS = 0.05  # A new round saves at once, and that should go first.
RETRY_SECONDS = 5


class State(msgspec.Struct, frozen=True):
    assignment: bytes = b""
    hosts: tuple[str, ...] = ()  # Where the coordinator has said it can be found.
    revoked: tuple[bytes, ...] = ()
    outbox: tuple[ErrorReport, ...] = ()  # Errors that the coordinator has not yet confirmed.
    command_round: int = 0  # The last round for which `on_model` ran to its end.
    command_trouble: str = ""  # It failed that time, or it is keeping newer models waiting.
    coordinator_protocol: int = PROTOCOL

    @property
    def upgrade_advice(self) -> str:
        return upgrade_advice(device=PROTOCOL, coordinator=self.coordinator_protocol)


def _counters(name: re.Match[str]) -> list[int]:
    return [int(counter) for counter in name["counters"].split(".")]


class StateFile:
    """The agent's state and its trust, as they were before it connected to anything, and kept on disk since."""

    def __init__(self, folder: Path, settings: AgentSettings, certificate: bytes) -> None:
        self.folder, self.settings = folder, settings
        self.trust = Trust(settings.fleet, certificate, bytes.fromhex(settings.signing_key))
        self._home = folder / "state"
        self._saved: tuple[str, bytes] | None = None
        self._updated = asyncio.Event()
        self.state = self._load()

    def coordinator_hosts(self) -> list[str]:
        return list(dict.fromkeys([self.settings.coordinator, *self.state.hosts]))

    def broker_hosts(self) -> list[str]:
        return self.settings.broker.hosts or self.coordinator_hosts()

    def _load(self) -> State:
        """Also raises `trust` to what was saved."""
        trust = self.trust
        names = [NAME.fullmatch(path.name) for path in self._home.glob("v1-*")]
        ours = [name for name in names if name and name["fleet"] == trust.fleet]
        if not ours:
            return State()
        newest = max(ours, key=_counters)
        trust.generation, trust.round, trust.revision, command_round = _counters(newest)
        trust.key = bytes.fromhex(newest["key"])
        try:
            state = decode((self._home / newest[0]).read_bytes(), State, MAX_STATE_BYTES)
        except (Untrusted, OSError):
            log.warning("The state file is damaged. The coordinator will send its contents again")
            state = State()
        trust.revoked = dict.fromkeys(state.revoked)
        return replace(state, command_round=command_round)

    def update(self, **changes: object) -> None:
        """Changes the state. It is saved soon, together with the trust as that is then."""
        self.state = replace(self.state, **changes)
        self._updated.set()

    async def save(self, disk: Disk) -> None:
        trust = self.trust
        state = replace(self.state, revoked=tuple(trust.revoked))
        counters = f"{trust.generation}.{trust.round}.{trust.revision}.{state.command_round}"
        snapshot = f"v1-{trust.fleet}-{counters}-{trust.key.hex()}", encode(state)
        if snapshot != self._saved:
            await disk.run(self._write, *snapshot)
            self._saved = snapshot

    async def save_forever(self, disk: Disk) -> None:
        while True:
            await wait_for(self._updated, None)
            await asyncio.sleep(SAVE_DELAY_SECONDS)
            try:
                await self.save(disk)
            except OSError:  # The transfer reports a bad disk, so we only keep trying.
                await asyncio.sleep(RETRY_SECONDS)
                self._updated.set()

    def _write(self, name: str, data: bytes) -> None:
        self._home.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._home / name, data)
        for old in self._home.iterdir():
            if old.name != name:
                old.unlink()
