"""The fleet as `status` shows it."""

from collections.abc import Container, Iterable, Mapping

from coordinator.control import ChannelView, DeviceView, FleetView, Holding
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet, unknown_channel
from coordinator.fleet.reach import kind_of_nat
from treecast_core.errors import printable
from treecast_core.protocol.names import DEFAULT_CHANNEL
from treecast_core.system.settings import PAYLOAD_SHARE
from treecast_core.system.sockets import show

REACH_TEXTS = {
    "none": "can dial this device",
    "punches": "cannot dial this device, which is behind a home NAT and links to others through it",
    "home": "cannot dial this device, which is behind a home NAT or a firewall and has not linked through it",
    "strict": "cannot dial this device, which is behind a strict NAT and will dial out instead",
    "proxy": "cannot dial this device, which is behind a proxy and shares chunks only on its LAN",
    None: "cannot dial this device so far",
}


def mbit(rate: float | None) -> float | None:
    """As a link is sold: with the packet headers."""
    return round(rate * 8 / 1e6 / PAYLOAD_SHARE, 2) if rate else None


def address_of(device: Device) -> str | None:
    address = device.facts.reached_at or next(iter(device.facts.addresses), None)
    return printable(show(address)) if address else None


def problem_of(device: Device, channels: Iterable[str], now: float) -> str | None:
    """What keeps it from getting the models of these channels."""
    if device.is_cloned(now):
        return "cloned: two devices use this identity; enrol one of them under another id"
    if not device.online and not device.upgrade_advice:
        return device.absence if device.facts.instance or device.refuses_key else "offline, and never seen"
    failures = (failure + _in(channel) for channel in channels if (failure := device.channels.failure(channel)))
    return device.upgrade_advice or next(failures, "") or ("not responding" if device.is_unresponsive(now) else None)


def _in(channel: str) -> str:
    return "" if channel == DEFAULT_CHANNEL else f" (in {channel})"


def _punches(device: Device) -> bool:
    return not device.facts.reachable and any(way.punches for way in device.facts.ways.values())


def diagnose(device: Device | None, now: float) -> tuple[bool, str]:
    """For `treecast-agent check`: whether all is well, and how the coordinator sees the device."""
    if not device:
        return False, "it does not know this device. Enrol it again"
    if problem := problem_of(device, device.channels.names, now):
        return False, f"it sees this device as: {problem}"
    way = REACH_TEXTS["punches" if _punches(device) else kind_of_nat(device.facts)]
    targets = ", ".join(f"round {device.channels.target(channel)}{_in(channel)}" for channel in device.channels.names)
    target = f"the device's target is {targets}" if targets else "it has no target yet"
    return True, f"it {way}; {target}"


def fleet_view(
    fleet: Fleet, now: float, notes: list[str], cancelled: Container[int], stuck: Mapping[int, str], only: str | None
) -> FleetView:
    """`stuck` says, by round, why a round cannot be delivered. With `only`, other channels are left out."""
    latest = fleet.latest_rounds()
    if only is not None and only not in (*latest, DEFAULT_CHANNEL):
        raise unknown_channel(only, latest)
    enrolled = sorted(fleet.enrolled(), key=lambda device: device.id)
    devices = [_device_view(device, now, cancelled, stuck, only) for device in enrolled]
    channels = channel_views(fleet, cancelled, only)
    notes = [*notes, *(f"Round {number} is stuck: {why}." for number, why in stuck.items())]
    online = [view for view in devices if view.online]
    sites = [view.site for view in online if view.site]
    if (
        len(online) > 1
        and all(view.reachable is False and not view.punches for view in online)
        and len(set(sites)) == len(sites)
    ):
        notes = [
            *notes,
            "No two devices can reach each other (NAT or a firewall), so the coordinator feeds each itself.",
        ]
    revoked = sorted(name for name, device in fleet.devices.items() if device.enrolment.revoked)
    number = fleet.record.last_round if only is None else latest.get(only)
    return FleetView(number or None, devices, revoked, mbit(fleet.record.root_up.rate), notes, channels)


def channel_views(fleet: Fleet, cancelled: Container[int], only: str | None = None) -> dict[str, ChannelView]:
    channels = {
        name: ChannelView(number, [each.round for each in fleet.record.standing if each.channel == name])
        for name, number in sorted(fleet.latest_rounds().items())
        if only in (None, name)
    }
    for device in fleet.enrolled():
        for name in channels.keys() & device.channels.names:
            holding = _holding(device, name, cancelled)
            channels[name].devices += 1
            channels[name].behind += holding.is_behind
            channels[name].replied += holding.replied
    return channels


def _holding(device: Device, channel: str, cancelled: Container[int]) -> Holding:
    known, newest = device.facts.channels.get(channel), next(iter(device.channels.held(channel)), None)
    holding = Holding(newest.round, newest.sha256.hex()) if newest else Holding()
    if known and not known.is_removed:
        is_called_off = known.target in cancelled and not device.channels.holds_target(channel)
        holding.target, holding.missed = holding.round if is_called_off else known.target, known.missed
        holding.replied = known.replied
    return holding


def _device_view(
    device: Device, now: float, cancelled: Container[int], stuck: Mapping[int, str], only: str | None
) -> DeviceView:
    facts, main = device.facts, only or DEFAULT_CHANNEL
    channels = {name: _holding(device, name, cancelled) for name in device.channels.names if only in (None, name)}
    shown = channels.get(main) or _holding(device, main, cancelled)
    why_stuck = (stuck.get(holding.target or 0) for holding in channels.values() if holding.is_behind)
    return DeviceView(
        device.id,
        device.online,
        shown.round,
        shown.sha256,
        shown.target,
        shown.missed,
        device.site or None,
        device.enrolment.labels,
        device.enrolment.metered,
        address_of(device),
        facts.reachable,
        mbit(facts.up.rate),
        mbit(facts.down.rate),
        problem_of(device, channels, now) or next(filter(None, why_stuck), None) or device.warning or None,
        facts.version or None,
        facts.last_seen or None,
        channels,
        kind_of_nat(facts),
        _punches(device),
    )
