"""The fleet as `status` shows it."""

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
    if device.is_cloned(now):
        return "cloned: two devices use this identity; enrol one of them under another id"
    if not device.online:
        return device.absence if device.facts.instance or device.refuses_key else "offline, and never seen"
    return device.failure or ("not responding" if device.is_unresponsive(now) else None)


def fleet_view(fleet: Fleet, now: float, notes: list[str]) -> FleetView:
    devices = [_device_view(device, now) for device in sorted(fleet.enrolled(), key=lambda device: device.id)]
    online = [view for view in devices if view.online]
    sites = [view.site for view in online if view.site]
    if len(online) > 1 and all(view.reachable is False for view in online) and len(set(sites)) == len(sites):
        notes = [
            *notes,
            "No two devices can reach each other (NAT or a firewall), so the coordinator feeds each itself.",
        ]
    revoked = sorted(name for name, device in fleet.devices.items() if device.enrolment.revoked)
    return FleetView(fleet.totals.last_round or None, devices, revoked, mbit(fleet.totals.root_up.rate), notes)


def _device_view(device: Device, now: float) -> DeviceView:
    facts, newest = device.facts, next(iter(device.facts.held), None)
    return DeviceView(
        device.id,
        device.online,
        newest.round if newest else None,
        newest.sha256.hex() if newest else None,
        facts.target or None,
        facts.missed,
        device.site or None,
        device.enrolment.labels,
        device.enrolment.metered,
        address_of(device),
        facts.reachable,
        mbit(facts.up.rate),
        mbit(facts.down.rate),
        problem_of(device, now),
    )
