"""Reads what earlier releases stored in the registry.

A record is converted whenever it is read, since the old `serve` may still be writing when a new command first runs.
"""

import msgspec

from coordinator.records import ChannelFacts, Facts
from treecast_core.protocol.names import DEFAULT_CHANNEL


class Format1Facts(msgspec.Struct):
    """A device had one target."""

    target: int = 0
    published: list[bytes] = []
    missed: int = 0


def with_default_channel(facts: Facts, old: Format1Facts) -> Facts:
    if old.target:
        facts.channels = {DEFAULT_CHANNEL: ChannelFacts(old.target, old.published, old.missed)}
    return facts
