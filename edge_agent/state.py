"""What an agent must remember across restarts.

The counters and the key that only move forward stand in the file's *name*. Damage to its contents then loses
only what the coordinator sends again, and never lets an older round or a retired key back in, nor runs a
finished command again.
"""

import logging
import re
from pathlib import Path

import msgspec

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import ErrorReport, decode, encode
from treecast_core.protocol.trust import Trust
from treecast_core.system.files import write_atomically

log = logging.getLogger(__name__)

NAME = re.compile(r"v1-(?P<fleet>.+)-(?P<counters>\d+\.\d+\.\d+\.\d+)-(?P<key>[0-9a-f]{64})")
MAX_STATE_BYTES = 4 << 20


class State(msgspec.Struct):
    assignment: bytes = b""
    hosts: list[str] = []  # Where the coordinator has said it can be found.
    revoked: list[bytes] = []
    outbox: list[ErrorReport] = []  # Errors that the coordinator has not yet confirmed.
    command_round: int = 0  # The last round for which `on_model` ran to its end.


def _counters(name: re.Match[str]) -> list[int]:
    return [int(counter) for counter in name["counters"].split(".")]


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "state"

    def load(self, trust: Trust) -> State:
        """Raises `trust` to what was saved."""
        names = [NAME.fullmatch(path.name) for path in self._folder.glob("v1-*")]
        ours = [name for name in names if name and name["fleet"] == trust.fleet]
        if not ours:
            return State()
        newest = max(ours, key=_counters)
        trust.generation, trust.round, trust.revision, command_round = _counters(newest)
        trust.key = bytes.fromhex(newest["key"])
        try:
            state = decode((self._folder / newest[0]).read_bytes(), State, MAX_STATE_BYTES)
        except (Untrusted, OSError):
            log.warning("The state file is damaged. The coordinator will send its contents again")
            state = State()
        trust.revoked, state.command_round = dict.fromkeys(state.revoked), command_round
        return state

    def snapshot(self, trust: Trust, state: State) -> tuple[str, bytes]:
        state.revoked = list(trust.revoked)
        counters = f"{trust.generation}.{trust.round}.{trust.revision}.{state.command_round}"
        return f"v1-{trust.fleet}-{counters}-{trust.key.hex()}", encode(state)

    def write(self, name: str, data: bytes) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._folder / name, data)
        for old in self._folder.iterdir():
            if old.name != name:
                old.unlink()
