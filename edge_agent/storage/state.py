"""What an agent must remember across restarts.

The counters and the key that only move forward stand in the file's *name*. Damage to its contents then loses
only what the coordinator sends again, and never lets an older round or a retired key back in, nor runs a
finished command again.
"""

import asyncio
import logging
import re
from concurrent.futures import Executor
from pathlib import Path

import msgspec

from edge_agent.settings import AgentSettings
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import ErrorReport, decode, encode
from treecast_core.protocol.trust import Trust
from treecast_core.system.daemon import wait_for
from treecast_core.system.files import write_atomically

log = logging.getLogger(__name__)

NAME = re.compile(r"v1-(?P<fleet>.+)-(?P<counters>\d+\.\d+\.\d+\.\d+)-(?P<key>[0-9a-f]{64})")
MAX_STATE_BYTES = 4 << 20
SAVE_DELAY_SECONDS = 0.05  # A new round saves at once; that should go first.
RETRY_SECONDS = 5


class State(msgspec.Struct):
    assignment: bytes = b""
    hosts: list[str] = []  # Where the coordinator has said it can be found.
    revoked: list[bytes] = []
    outbox: list[ErrorReport] = []  # Errors that the coordinator has not yet confirmed.
    command_round: int = 0  # The last round for which `on_model` ran to its end.


def _counters(name: re.Match[str]) -> list[int]:
    return [int(counter) for counter in name["counters"].split(".")]


class Memory:
    """What the agent knows before it connects to anything."""

    def __init__(self, folder: Path, settings: AgentSettings, certificate: bytes) -> None:
        self.folder, self.settings = folder, settings
        self.trust = Trust(settings.fleet, certificate, bytes.fromhex(settings.signing_key))
        self._home = folder / "state"
        self._saved: tuple[str, bytes] | None = None
        self._dirty = asyncio.Event()
        self.state = self._load()

    def coordinator_hosts(self) -> list[str]:
        return list(dict.fromkeys([self.settings.coordinator, *self.state.hosts]))

    def broker_hosts(self) -> list[str]:
        return self.settings.broker.hosts or self.coordinator_hosts()

    def _load(self) -> State:
        """Also raises `trust` to what was saved."""
        trust, names = self.trust, [NAME.fullmatch(path.name) for path in self._home.glob("v1-*")]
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
        trust.revoked, state.command_round = dict.fromkeys(state.revoked), command_round
        return state

    def save_soon(self) -> None:
        self._dirty.set()

    async def save(self, disk: Executor) -> None:
        trust, state = self.trust, self.state
        state.revoked = list(trust.revoked)
        counters = f"{trust.generation}.{trust.round}.{trust.revision}.{state.command_round}"
        snapshot = f"v1-{trust.fleet}-{counters}-{trust.key.hex()}", encode(state)
        if snapshot != self._saved:
            await asyncio.get_running_loop().run_in_executor(disk, self._write, *snapshot)
            self._saved = snapshot

    async def save_forever(self, disk: Executor) -> None:
        while True:
            await wait_for(self._dirty, None)
            await asyncio.sleep(SAVE_DELAY_SECONDS)
            try:
                await self.save(disk)
            except OSError:  # The transfer reports a bad disk. We only keep trying.
                await asyncio.sleep(RETRY_SECONDS)
                self.save_soon()

    def _write(self, name: str, data: bytes) -> None:
        self._home.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._home / name, data)
        for old in self._home.iterdir():
            if old.name != name:
                old.unlink()
