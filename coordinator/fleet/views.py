"""The fleet as `status` shows it."""

from collections.abc import Container, Mapping

from coordinator.control import DeviceView, FleetView
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from treecast_core.errors import printable
from treecast_core.system.settings import PAYLOAD_SHARE
from treecast_core.system.sockets import show


def mbit(rate: float | None) -> float | None:
    """As a link is sold: with the packet headers."""
    return round(rate * 8 / 1e6 / PAYLOAD_SHARE, 2) if rate else None


def address_of(device: Device) -> str | None:
    address = device.facts.reached_at or next(iter(device.facts.addresses), None)
    return printable(show(address)) if address else None


def problem_of(device: Device, now: float) -> str | None:
    """What keeps it from getting models."""
    if device.is_cloned(now):
        return "cloned: two devices use this identity; enrol one of them under another id"
    if not device.online and not device.upgrade_advice:
        return device.absence if device.facts.instance or device.refuses_key else "offline, and never seen"
    return device.upgrade_advice or device.failure or ("not responding" if device.is_unresponsive(now) else None)


def diagnose(device: Device | None, now: float) -> tuple[bool, str]:
    """For `treecast-agent check`: whether all is well, and how the coordinator sees the device."""
    if not device:
        return False, "it does not know this device. Enrol it again"
    if problem := problem_of(device, now):
        return False, f"it sees this device as: {problem}"
    way = "can dial this device" if device.facts.reachable else "cannot dial this device, which will dial out instead"
    target = f"the device's target is round {device.facts.target}" if device.facts.target else "it has no target yet"
    return True, f"it {way}; {target}"


def fleet_view(
    fleet: Fleet, now: float, notes: list[str], cancelled: Container[int], stuck: Mapping[int, str]
) -> FleetView:
    """`stuck` says, by round, why a round cannot be delivered."""
    enrolled = sorted(fleet.enrolled(), key=lambda device: device.id)
    devices = [_device_view(device, now, cancelled, stuck) for device in enrolled]
    notes = [*notes, *(f"Round {number} is stuck: {why}." for number, why in stuck.items())]
    online = [view for view in devices if view.online]
    sites = [view.site for view in online if view.site]
    if len(online) > 1 and all(view.reachable is False for view in online) and len(set(sites)) == len(sites):
        notes = [
            *notes,
            "No two devices can reach each other (NAT or a firewall), so the coordinator feeds each itself.",
        ]
    revoked = sorted(name for name, device in fleet.devices.items() if device.enrolment.revoked)
    return FleetView(fleet.record.last_round or None, devices, revoked, mbit(fleet.record.root_up.rate), notes)


def _device_view(device: Device, now: float, cancelled: Container[int], stuck: Mapping[int, str]) -> DeviceView:
    facts = device.facts
    newest = next(iter(facts.held), None)
    awaited = 0 if device.has_target else facts.target
    target = newest.round if newest else 0
    if awaited not in cancelled:
        target = facts.target
    return DeviceView(
        device.id,
        device.online,
        newest.round if newest else None,
        newest.sha256.hex() if newest else None,
        target or None,
        facts.missed,
        device.site or None,
        device.enrolment.labels,
        device.enrolment.metered,
        address_of(device),
        facts.reachable,
        mbit(facts.up.rate),
        mbit(facts.down.rate),
        problem_of(device, now) or stuck.get(awaited) or device.warning or None,
        facts.version or None,
        facts.last_seen or None,
    )
