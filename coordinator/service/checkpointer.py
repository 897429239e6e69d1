"""Writes what has changed to the registry. It finds that by comparing, so nobody has to mark a change."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable

from msgspec import msgpack

from coordinator.fleet.fleet import Fleet
from coordinator.records import ErrorRecord
from coordinator.registry import Changes, Registry
from coordinator.rounds.rounds import Rounds
from treecast_core.errors import printable
from treecast_core.protocol.messages import ErrorReport
from treecast_core.system.disk import Disk

MAX_UNSAVED_ERRORS = 50_000


class Checkpointer:
    def __init__(self, registry: Registry, disk: Disk, fleet: Fleet, rounds: Rounds) -> None:
        self.error_counts: Counter[str] = Counter()
        self._registry, self._disk, self._fleet, self._rounds = registry, disk, fleet, rounds
        self._saved: dict[Hashable, int] = {}  # A hash of each row as it was last written.
        self._errors: list[ErrorRecord] = []
        self._lock = asyncio.Lock()

    def add_error(self, device: str, report: ErrorReport) -> None:
        self.error_counts[report.kind] += 1
        if len(self._errors) < MAX_UNSAVED_ERRORS:  # Beyond that it stays unconfirmed, and its device keeps it.
            subject = report.round, device, report.kind.value, report.chunk, report.sender
            self._errors.append(ErrorRecord(*subject, printable(report.detail), time.time(), report.sequence))

    async def save(self) -> None:
        """If it raises TreecastError, the changes wait for the next try."""
        async with self._lock:
            changes, hashes = self._compare()
            if changes:
                await self._disk.run(self._registry.commit, changes)
                del self._errors[: len(changes.errors)]
                for error in changes.errors:
                    if device := self._fleet.devices.get(error.device):
                        device.facts.errors_seen = max(device.facts.errors_seen, error.sequence)
            self._saved = hashes

    def _compare(self) -> tuple[Changes | None, dict[Hashable, int]]:
        hashes: dict[Hashable, int] = {}

        def changed(key: Hashable, value: object) -> bytes | None:
            data = msgpack.encode(value)
            hashes[key] = hash(data)
            return None if self._saved.get(key) == hashes[key] else data

        changes = Changes(b"", errors=list(self._errors))
        for name, device in self._fleet.devices.items():
            if data := changed(name, device.facts):
                changes.facts.append((data, name))
        for live in self._rounds.loaded():
            if data := changed(live.number, live.record):
                changes.rounds.append((live.number, data, live.hashes))
            for name, outcome in live.outcomes.items():
                if data := changed((live.number, name), outcome):
                    changes.outcomes.append((live.number, name, data))
        record = self._fleet.record
        if changes.facts or changes.rounds or changes.outcomes or changes.errors:
            record.last_active = time.time()
        elif not changed(None, record):
            return None, hashes
        changes.fleet = msgpack.encode(record)
        hashes[None] = hash(changes.fleet)
        return changes, hashes
