"""Results as plain text."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from coordinator.api import Result
from coordinator.control import DeviceView, FleetView, Started
from coordinator.planning.model import Tree, children_of
from treecast_core.protocol.names import DEFAULT_CHANNEL, ROOT

FEW = 20
MAX_LISTED_DEVICES = 40
MAX_DRAWN_DEVICES = 200
CHANNELS_IN_A_CELL = 3
REACH: dict[str | None, str] = {"none": "direct", "home": "home NAT", "strict": "strict NAT", "proxy": "proxy"}


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} bytes"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def ago(seconds: float) -> str:
    span = max(0, time.time() - seconds)
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if span >= scale:
            return f"{span // scale:.0f} {unit} ago"
    return f"{span:.0f} s ago"


def first_few(lines: Sequence[str], most: int = FEW) -> list[str]:
    return [*lines[:most], f"... and {len(lines) - most} more"] if len(lines) > most else list(lines)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def result(done: Result) -> str:
    total = len(done.delivered) + len(done.missing)
    line = f"Round {done.round} reached {len(done.delivered)} of {total} devices in {done.seconds:.2f} s"
    if done.saved_bytes > done.wire_bytes / 100:
        line += f", and saved {size(done.saved_bytes)} ({done.saved_bytes / (done.saved_bytes + done.wire_bytes):.0%})"
    return f"{line}.\nsha256 {done.sha256}"


def missing(reasons: Mapping[str, str]) -> str:
    return "\n".join(first_few([f"  {device}: {why}" for device, why in sorted(reasons.items())]))


def tree_nodes(tree: Tree, addresses: Mapping[str, str | None]) -> list[dict[str, object]]:
    """Level by level, root first."""
    children, order = children_of(tree), [ROOT]
    for name in order:
        order += children.get(name, ())
    return [{"id": name, "address": addresses.get(name), "children": children.get(name, [])} for name in order]


def trees(all_trees: Sequence[Tree]) -> str:
    def branch(children: dict[str, list[str]]) -> Iterator[str]:
        stack = [(ROOT, "", "")]
        while stack:
            name, lead, indent = stack.pop()
            yield lead + name
            for position, child in enumerate(reversed(children.get(name, []))):
                stack.append((child, indent + ("├─ " if position else "└─ "), indent + ("│  " if position else "   ")))

    drawn = [
        [f"Stripe {number} of {len(all_trees)}", *first_few(list(branch(children_of(tree))), MAX_DRAWN_DEVICES)]
        for number, tree in enumerate(all_trees, 1)
    ]
    return "\n\n".join("\n".join(lines) for lines in drawn)


def preview(started: Started) -> str:
    away = started.recipients - len(started.trees[0])
    lines = [
        trees(started.trees),
        f"\n{size(started.size)} to {started.recipients} devices" + (f", of which {away} are away." if away else "."),
        f"Expected time: {started.expected_seconds:.1f} s, limited by {started.limit}.",
    ]
    return "\n".join(lines)


def fleet(view: FleetView, *, everyone: bool) -> str:
    devices = view.devices
    behind = [device for device in devices if _awaited(device)]
    summary = (
        f"{len(devices)} devices, {sum(device.online for device in devices)} online, {len(behind)} behind their target"
    )
    if replied := sum(map(_has_replied, devices)):
        summary += f", {replied} replied"
    lines = [f"{f'Round {view.round}' if view.round else 'No round yet'}. {summary}.", *view.notes]
    if view.up_mbit:
        lines.append(f"The coordinator's uplink: {view.up_mbit:g} Mbit/s.")
    if view.revoked:
        lines.append(f"Revoked: {', '.join(first_few(view.revoked))}")
    if view.channels.keys() - {DEFAULT_CHANNEL} or any(each.standing for each in view.channels.values()):
        rows = [
            [name, each.round, ",".join(map(str, each.standing)) or None, each.devices, each.behind, each.replied]
            for name, each in view.channels.items()
        ]
        lines += ["", *table([["CHANNEL", "ROUND", "STANDING", "DEVICES", "BEHIND", "REPLIED"], *rows])]
    if len(devices) > MAX_LISTED_DEVICES and not everyone:
        problems = Counter(device.problem.partition(":")[0] for device in devices if device.problem)
        lines += [f"  {count} {problem}" for problem, count in problems.most_common(5)]
        devices = sorted((d for d in devices if d.problem or _missed(d)), key=lambda d: (not d.online, -_missed(d)))
        lines.append(f"{len(devices)} need attention. --all lists every device.")
    shown = devices if everyone else devices[:MAX_LISTED_DEVICES]
    if shown:
        header = ["ID", "ROUND", "MISSED", "SITE", "REACH", "UP", "DOWN", "LABELS", "VERSION", "SEEN", "STATE"]
        lines += ["", *table([header, *(_row(device, len(view.channels) > 1) for device in shown)])]
    if len(shown) < len(devices):
        lines.append(f"... and {len(devices) - len(shown)} more")
    return "\n".join(lines)


def _awaited(device: DeviceView) -> list[int | None]:
    return [holding.target for holding in device.channels.values() if holding.is_behind]


def _has_replied(device: DeviceView) -> bool:
    return any(holding.replied for holding in device.channels.values())


def _missed(device: DeviceView) -> int:
    return max((holding.missed for holding in device.channels.values()), default=0)


def _cell(items: Sequence[object]) -> str:
    return ",".join(map(str, items[:CHANNELS_IN_A_CELL])) + ",..." * (len(items) > CHANNELS_IN_A_CELL)


def _row(device: DeviceView, names_channels: bool) -> list[object]:
    newest_first = sorted(device.channels.items(), key=lambda item: -(item[1].round or 0))
    held = [f"{name}:{each.round}" if names_channels else each.round for name, each in newest_first if each.round]
    awaited = _awaited(device)
    state = device.problem or (
        f"online, not yet at round {_cell(awaited)}" if awaited else "online" + ", replied" * _has_replied(device)
    )
    return [
        device.id,
        _cell(held) or device.round,
        _missed(device) or None,
        device.site,
        REACH.get(device.nat, "NAT" if device.reachable is False else None),
        "metered" if device.metered else device.up_mbit and f"{device.up_mbit:g} Mbit/s",
        device.down_mbit and f"{device.down_mbit:g} Mbit/s",
        ",".join(device.labels) or None,
        device.version,
        "now" if device.online else device.last_seen and ago(device.last_seen),
        state,
    ]
