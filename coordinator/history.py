"""Reads what has happened from the registry. It works whether or not `serve` runs."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordinator import client, control, settings
from coordinator.fleet.fleet import Fleet, unknown_channel
from coordinator.fleet.views import address_of, fleet_view
from coordinator.planning.model import Tree
from coordinator.records import ErrorRecord, Outcome, RoundRecord
from coordinator.registry import Registry
from coordinator.rounds.snapshots import is_kept
from treecast_core.errors import UsageError
from treecast_core.protocol.messages import RoundConfig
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


@dataclass(frozen=True)
class ListedRound:
    round: int
    channel: str
    name: str
    size: int
    sha256: str
    time: float  # In seconds since 1970.
    delivered: int
    recipients: int
    snapshot_kept: bool
    standing: bool
    cancelled: bool
    metadata: dict[str, Any]


@contextmanager
def _open(folder: Path) -> Iterator[tuple[settings.CoordinatorSettings, Registry]]:
    chosen = settings.load(folder)  # First, since it explains a wrong folder best.
    client.notify(folder, control.Flush())
    with closing(Registry(folder)) as registry:
        yield chosen, registry


def answer(folder: Path, look: control.Look) -> object:
    if look.at == "rounds":
        return rounds(folder, look.channel)
    return (past_round if look.at == "round" else errors)(folder, look.round, look.channel)


def past_round(folder: Path, number: int | None, channel: str | None = None) -> PastRound:
    """With no number, the latest."""
    if client.is_remote(folder):
        return client.call(folder, control.Look("round", number, channel), PastRound)
    with _open(folder) as (chosen, registry):
        if channel is not None:
            numbers = [config.round for config, _ in _summaries(registry, channel)]
            if number and number not in numbers:
                raise UsageError(f"There is no round {number} in the channel {channel}. `treecast rounds` lists them.")
            number = number or max(numbers, default=0)
        number = number or max(registry.round_numbers(), default=0)
        devices = Fleet(registry.devices(), registry.fleet_record(), 0).devices
        addresses = {name: address_of(device) for name, device in devices.items()}
        addresses[ROOT] = show((chosen.host, chosen.device_port))
        return PastRound(*registry.round(number), registry.errors(number), addresses)


def _summaries(registry: Registry, channel: str | None) -> list[tuple[RoundConfig, bool]]:
    every = list(filter(None, map(registry.summary, registry.round_numbers())))
    chosen = [summary for summary in every if channel in (None, summary[0].channel)]
    if channel is not None and not chosen:
        raise unknown_channel(channel, {config.channel for config, _ in every})
    return chosen


def rounds(folder: Path, channel: str | None) -> list[ListedRound]:
    if client.is_remote(folder):
        return client.call(folder, control.Look("rounds", channel=channel), list[ListedRound])
    with _open(folder) as (_, registry):
        standing = {each.round for each in registry.fleet_record().standing}
        return [
            ListedRound(
                config.round,
                config.channel,
                config.name,
                config.size,
                config.sha256.hex(),
                config.created_ms / 1000,
                *registry.deliveries(config.round),
                is_kept(folder, config.sha256),
                config.round in standing,
                is_cancelled,
                config.parse_metadata(),
            )
            for config, is_cancelled in _summaries(registry, channel)
        ]


def errors(folder: Path, number: int | None, channel: str | None = None) -> list[ErrorRecord]:
    if client.is_remote(folder):
        return client.call(folder, control.Look("errors", number, channel), list[ErrorRecord])
    with _open(folder) as (_, registry):
        if not (found := registry.errors(number)) and number:
            registry.round(number)  # Refuses a round that never was.
        if channel is None:
            return found
        numbers = {config.round for config, _ in _summaries(registry, channel)}
        return [error for error in found if error.round in numbers]


def last_known_fleet(folder: Path, channel: str | None = None) -> control.FleetView:
    with _open(folder) as (_, registry):
        fleet = Fleet(registry.devices(), registry.fleet_record(), 0)
        cancelled = {
            config.round
            for config, is_cancelled in filter(None, map(registry.summary, fleet.targets()))
            if is_cancelled
        }
        note = "`treecast serve` is not running, so this is what was last known."
        return fleet_view(fleet, math.inf, [note], cancelled, {}, channel)
