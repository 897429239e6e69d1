"""Reads what has happened from the registry. It works whether or not `serve` runs."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from coordinator import control, settings
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.views import address_of, fleet_view
from coordinator.planning.model import Tree
from coordinator.records import ErrorRecord, Outcome, RoundRecord
from coordinator.registry import Registry
from treecast_core.protocol.names import ROOT
from treecast_core.system.sockets import show


@dataclass(frozen=True)
class PastRound:
    record: RoundRecord
    hashes: bytes
    outcomes: dict[str, Outcome]
    errors: list[ErrorRecord]
    addresses: dict[str, str | None]

    @property
    def trees(self) -> list[Tree]:
        """The latest plan. Recipients that were away for it are told to ask the root, and are drawn there."""
        return [tree | {name: ROOT for name in self.outcomes if name not in tree} for tree in self.record.plan.trees]


@contextmanager
def _open(folder: Path) -> Iterator[tuple[settings.CoordinatorSettings, Registry]]:
    chosen = settings.load(folder)  # First, since it explains a wrong folder best.
    control.notify(folder, control.Flush())
    with closing(Registry(folder)) as registry:
        yield chosen, registry


def past_round(folder: Path, number: int | None) -> PastRound:
    with _open(folder) as (chosen, registry):
        number = number or max(registry.round_numbers(), default=0)
        devices = Fleet(registry.devices(), registry.fleet_record(), 0).devices
        addresses = {name: address_of(device) for name, device in devices.items()}
        addresses[ROOT] = show((chosen.host, chosen.relay_port))
        return PastRound(*registry.round(number), registry.errors(number), addresses)


def errors(folder: Path, number: int | None) -> list[ErrorRecord]:
    with _open(folder) as (_, registry):
        if not (found := registry.errors(number)) and number:
            registry.round(number)  # Refuses a round that never was.
        return found


def last_known_fleet(folder: Path) -> control.FleetView:
    with _open(folder) as (_, registry):
        fleet = Fleet(registry.devices(), registry.fleet_record(), 0)
        awaited = {device.facts.target for device in fleet.enrolled() if not device.has_target} - {0}
        cancelled = {number for number in awaited if registry.round(number)[0].cancelled}
        note = "`treecast serve` is not running, so this is what was last known."
        return fleet_view(fleet, math.inf, [note], cancelled, {})
