"""Which snapshots the coordinator keeps. Pure."""

from collections import Counter
from collections.abc import Container, Iterable

from coordinator.fleet.device import Device
from coordinator.rounds.round import Round

MAX_BASES = 8
USUAL_HOLDINGS = 2


def unfinished(rounds: Iterable[Round]) -> list[Round]:
    """The rounds whose snapshots must stay."""
    return [live for live in rounds if any(live.waiting())]


def spare_bases(rounds: list[Round], devices: Iterable[Device], available: Container[bytes]) -> list[bytes]:
    """The snapshots that are worth keeping besides those of the unfinished `rounds`, the most useful first."""
    needed = {live.config.sha256 for live in rounds}
    in_use: Counter[bytes] = Counter()
    for live in rounds:
        offered = {option.coding.base for option in live.record.options}
        in_use.update(base for device in live.waiting() for base in device.bases if base in offered)
    newest_on: Counter[bytes] = Counter()
    last_round: dict[bytes, int] = {}
    for device in devices:
        bases = device.bases
        newest_on.update(bases[:1])
        for held in device.facts.held[:USUAL_HOLDINGS]:
            if held.sha256 in bases:
                last_round[held.sha256] = max(held.round, last_round.get(held.sha256, 0))
    candidates = [base for base in last_round if base in available and base not in needed]
    return sorted(candidates, key=lambda base: (-in_use[base], -newest_on[base], -last_round[base]))[:MAX_BASES]
