"""Writes what has changed to the registry. It finds that by comparing, so nobody has to mark a change."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from msgspec import msgpack

from coordinator.fleet.fleet import Fleet
from coordinator.records import ErrorRecord
from coordinator.registry import Changes, Registry
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from treecast_core.errors import printable
from treecast_core.protocol.messages import ErrorReport
from treecast_core.system.disk import Disk

MAX_UNSAVED_ERRORS = 50_000

# A hash of each row as it was last written, in groups: the devices, the records, and each round's outcomes.
Hashes = dict[Hashable, dict[Any, int]]
K = TypeVar("K")


class Checkpointer:
    def __init__(self, registry: Registry, disk: Disk, fleet: Fleet, rounds: Rounds) -> None:
        self.error_counts: Counter[str] = Counter()
        self._registry, self._disk, self._fleet, self._rounds = registry, disk, fleet, rounds
        self._saved: Hashes = {}
        self._heard: dict[Round, int] = {}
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
            heard = {live: live.outcome_changes for live in self._rounds.loaded()}
            changes, hashes = self._compare()
            if changes:
                await self._disk.run(self._registry.commit, changes)
                del self._errors[: len(changes.errors)]
                for error in changes.errors:
                    if device := self._fleet.devices.get(error.device):
                        device.note_error_saved(error.sequence)
            self._saved, self._heard = hashes, heard

    def _compare(self) -> tuple[Changes | None, Hashes]:
        hashes: Hashes = {}

        def changed(group: Hashable, rows: Mapping[K, object]) -> list[tuple[K, bytes]]:
            encoded = {key: msgpack.encode(row) for key, row in rows.items()}
            before = self._saved.get(group, {})
            hashes[group] = after = {key: hash(data) for key, data in encoded.items()}
            return [(key, data) for key, data in encoded.items() if before.get(key) != after[key]]

        changes, record = Changes(b"", errors=list(self._errors)), self._fleet.record
        facts = {name: device.facts for name, device in self._fleet.devices.items()}
        changes.facts = [(data, name) for name, data in changed("devices", facts)]
        records = {live: live.record for live in self._rounds.loaded()}
        changes.rounds = [(live.number, data, live.hashes) for live, data in changed("rounds", records)]
        for live in records:
            if self._heard.get(live) == live.outcome_changes:
                hashes[live] = self._saved[live]
            else:
                changes.outcomes += [(live.number, name, data) for name, data in changed(live, live.outcomes)]
        if has_changed := bool(changes.facts or changes.rounds or changes.outcomes or changes.errors):
            record.last_active = time.time()
        has_changed |= bool(changed("fleet", {None: record}))
        changes.fleet = msgpack.encode(record)
        return changes if has_changed else None, hashes
