"""Which snapshots the coordinator keeps. Pure."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from itertools import zip_longest

from coordinator.fleet.device import Device
from coordinator.rounds.round import Round

MAX_BASES = 8  # In each channel.
USUAL_HOLDINGS = 2


def unfinished(rounds: Iterable[Round]) -> list[Round]:
    """The rounds whose snapshots must stay."""
    return [live for live in rounds if any(live.waiting())]


def spare_bases(rounds: list[Round], devices: Iterable[Device], candidates: Container[bytes]) -> list[bytes]:
    """Those candidates that are worth keeping as bases, given the unfinished `rounds`.

    Each channel's most useful one comes before any channel's second, so that a short disk costs all of them alike.
    """
    in_use: Counter[bytes] = Counter()
    for live in rounds:
        offered = {option.coding.base for option in live.record.options}
        in_use.update(
            base for device in live.waiting() for base in device.channels.bases(live.channel) if base in offered
        )
    newest_on: Counter[bytes] = Counter()
    last_rounds: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
    for device in devices:
        for channel in device.facts.channels:
            bases, last_round = device.channels.bases(channel), last_rounds[channel]
            newest_on.update(bases[:1])
            for held in device.channels.held(channel)[:USUAL_HOLDINGS]:
                if held.sha256 in bases and held.sha256 in candidates:
                    last_round[held.sha256] = max(held.round, last_round.get(held.sha256, 0))

    def ranked(last_round: dict[bytes, int]) -> list[bytes]:
        """The newest has a place in any case, since the mean of its replies is a change from it."""
        best = sorted(last_round, key=lambda base: (-in_use[base], -newest_on[base], -last_round[base]))
        return (
            list(dict.fromkeys([*best[: MAX_BASES - 1], max(best, key=last_round.__getitem__), *best]))[:MAX_BASES]
            if best
            else []
        )

    return list(
        dict.fromkeys(base for rank in zip_longest(*map(ranked, last_rounds.values())) for base in rank if base)
    )
