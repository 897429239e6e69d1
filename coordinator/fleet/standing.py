"""Which rounds stand, and which of them a device is due. Pure."""

from coordinator.fleet.device import Device
from coordinator.records import Standing


def with_new(standing: list[Standing], new: Standing) -> list[Standing]:
    """An older round of its channel stays only if some device could match that and not the new one."""
    return [*(old for old in standing if old.channel != new.channel or not new.selection.covers(old.selection)), new]


def due_to(device: Device, standing: list[Standing]) -> list[Standing]:
    """In each channel the newest that it matches, unless a later round has named it."""
    newest = {each.channel: each for each in standing if device.matches(each.selection)}
    return [each for each in newest.values() if each.rank > device.channels.target(each.channel)]
