"""What an agent must remember across restarts: one file for the device, and one for each channel.

The counters and the key that only move forward stand in the files' *names*. Damage to their contents then loses
only what the coordinator sends again, and never lets an older round or a retired key back in, nor runs a
finished command again.
"""

import asyncio
import logging
import re
from collections.abc import Container
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from edge_agent.settings import AgentSettings
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import PROTOCOL, Assignment, ErrorReport, decode, encode
from treecast_core.protocol.names import DEFAULT_CHANNEL
from treecast_core.protocol.trust import Mark, Target, Trust
from treecast_core.protocol.versions import upgrade_advice
from treecast_core.system.daemon import wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.files import write_atomically

log = logging.getLogger(__name__)

KEY, COUNTERS = r"(?P<key>[0-9a-f]{64})", r"(?P<counters>\d+\.\d+\.\d+)"
DEVICE_FILE = rf"v2-(?P<fleet>.+)-(?P<generation>\d+)-{KEY}"
CHANNEL_FILE = rf"channel-(?P<fleet>[^@]+)@(?P<channel>[^@]+)@{COUNTERS}"
FORMAT_1_FILE = rf"v1-(?P<fleet>.+)-(?P<generation>\d+)\.{COUNTERS}-{KEY}"  # It is both, for the default channel.
REMEMBERED_REMOVALS = 256
MAX_STATE_BYTES = 4 << 20
SAVE_DELAY_SECONDS = 0.05  # A new round saves at once, and that should go first.
RETRY_SECONDS = 5


class ChannelState(msgspec.Struct, frozen=True):
    assignment: bytes = b""
    is_removed: bool = False  # That holds even when the key that signed it has been retired.
    command_round: int = 0  # The last round for which `on_model` ran to its end.
    command_trouble: str = ""  # It failed that time, or it is keeping newer models waiting.


class State(msgspec.Struct, frozen=True):
    hosts: tuple[str, ...] = ()  # Where the coordinator has said it can be found.
    revoked: tuple[bytes, ...] = ()
    outbox: tuple[ErrorReport, ...] = ()  # Errors that the coordinator has not yet confirmed.
    coordinator_protocol: int = PROTOCOL

    @property
    def upgrade_advice(self) -> str:
        return upgrade_advice(device=PROTOCOL, coordinator=self.coordinator_protocol)


T = TypeVar("T", State, ChannelState)


def _counters(name: re.Match[str]) -> list[int]:
    return [int(counter) for counter in name["counters"].split(".")]


class StateFile:
    """The agent's state and its trust, as they were before it connected to anything, and kept on disk since."""

    def __init__(self, folder: Path, settings: AgentSettings, certificate: bytes) -> None:
        self.folder, self.settings = folder, settings
        self.trust = Trust(settings.fleet, certificate, bytes.fromhex(settings.signing_key))
        self._home = folder / "state"
        self._saved: dict[str, bytes] = {}
        self._updated = asyncio.Event()
        self.state = State()
        self.channels: dict[str, ChannelState] = {}
        self._load()

    def coordinator_hosts(self) -> list[str]:
        return list(dict.fromkeys([self.settings.coordinator, *self.state.hosts]))

    def broker_hosts(self) -> list[str]:
        return self.settings.broker.hosts or self.coordinator_hosts()

    def _load(self) -> None:
        """Also raises `trust` to what was saved. A crash may have left older files beside the newest."""
        names, trust = [path.name for path in self._home.glob("*")], self.trust

        def find(pattern: str) -> list[re.Match[str]]:
            matches = filter(None, (re.fullmatch(pattern, name) for name in names))
            return [match for match in matches if match["fleet"] == trust.fleet]

        old = sorted(find(FORMAT_1_FILE), key=_counters)
        if devices := sorted([*old, *find(DEVICE_FILE)], key=lambda name: int(name["generation"])):
            trust.generation, trust.key = int(devices[-1]["generation"]), bytes.fromhex(devices[-1]["key"])
            self.state = self._read(devices[-1][0], State)
            trust.revoked = dict.fromkeys(self.state.revoked)
        for name in sorted([*old, *find(CHANNEL_FILE)], key=_counters):
            channel, (number, revision, command_round) = (
                name.groupdict().get("channel", DEFAULT_CHANNEL),
                _counters(name),
            )
            trust.marks[channel] = Mark(number, revision)
            self.channels[channel] = replace(self._read(name[0], ChannelState), command_round=command_round)

    def _read(self, name: str, kind: type[T]) -> T:
        try:
            return decode((self._home / name).read_bytes(), kind, MAX_STATE_BYTES)
        except (Untrusted, OSError):
            log.warning("A state file is damaged. The coordinator will send its contents again")
            return kind()

    def channel(self, name: str) -> ChannelState:
        return self.channels.get(name, ChannelState())

    def stored_target(self, channel: str) -> Target | None:
        try:
            return self.trust.accept_assignment(decode(self.channel(channel).assignment, Assignment))
        except Untrusted:  # There is none, or the key has been rotated since.
            return None

    def update(self, **changes: object) -> None:
        """Changes the state. It is saved soon, together with the trust as that is then."""
        self.state = replace(self.state, **changes)
        self._updated.set()

    def update_channel(self, name: str, **changes: object) -> None:
        self.channels[name] = replace(self.channel(name), **changes)
        self._updated.set()

    def end_channel(self, name: str, in_use: Container[str]) -> None:
        """Its state stays for a long while, so that a replayed round cannot bring it back."""
        self.update_channel(name, command_trouble="")
        ended = [channel for channel, state in self.channels.items() if state.is_removed and channel not in in_use]
        for channel in sorted(ended, key=lambda each: -self.trust.mark(each).round)[REMEMBERED_REMOVALS:]:
            del self.channels[channel]
            self.trust.marks.pop(channel, None)

    async def save(self, disk: Disk) -> None:
        trust, files = self.trust, {}
        for channel, state in self.channels.items():
            mark = trust.mark(channel)
            files[f"channel-{trust.fleet}@{channel}@{mark.round}.{mark.revision}.{state.command_round}"] = encode(state)
        device = replace(self.state, revoked=tuple(trust.revoked))
        files[f"v2-{trust.fleet}-{trust.generation}-{trust.key.hex()}"] = encode(device)
        if files != self._saved:
            await disk.run(self._write, files)

    async def save_forever(self, disk: Disk) -> None:
        while True:
            await wait_for(self._updated, None)
            await asyncio.sleep(SAVE_DELAY_SECONDS)
            try:
                await self.save(disk)
            except OSError:  # The transfer reports a bad disk, so we only keep trying.
                await asyncio.sleep(RETRY_SECONDS)
                self._updated.set()

    def _write(self, files: dict[str, bytes]) -> None:
        """Only here does `_saved` change, so it is true of the disk even when saves overlap."""
        self._home.mkdir(mode=0o700, exist_ok=True)
        present, saved, self._saved = {path.name for path in self._home.iterdir()}, self._saved, {}
        for name, data in files.items():
            if name not in present or saved.get(name) != data:
                write_atomically(self._home / name, data)
        for name in present - files.keys():
            (self._home / name).unlink()
        self._saved = files
