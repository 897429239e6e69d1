"""All devices: who is enrolled, who is there, and who is chosen for a round."""

import random

from coordinator.admin.enrolment import unknown_device
from coordinator.control import Publish
from coordinator.fleet.device import Device
from coordinator.planning.rates import RootWatch
from coordinator.records import Enrolment, Facts, FleetRecord
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.messages import Traffic


class Fleet:
    def __init__(self, stored: dict[str, tuple[Enrolment, Facts]], record: FleetRecord, root_limit: int) -> None:
        self.devices = {name: Device(name, *parts) for name, parts in stored.items()}
        self.record, self.root_limit = record, root_limit
        self._root_watch = RootWatch(record.root_up, record.typical_down)

    def enrolled(self) -> list[Device]:
        return [device for device in self.devices.values() if not device.enrolment.revoked]

    def targets(self) -> set[int]:
        return {device.facts.target for device in self.devices.values()} - {0}

    @property
    def known_root_up(self) -> int:
        return self._root_watch.rate or self.root_limit

    def note_root_traffic(self, traffic: Traffic, fleet_rate: int) -> bool:
        """Returns whether the plans that are under way rest on a rate that was far off."""
        return self._root_watch.note(traffic, fleet_rate)

    def enrol(self, name: str, enrolment: Enrolment) -> Device | None:
        """Takes in what the operator has said. Returns the device if it was known and this changes it."""
        if not (device := self.devices.get(name)):
            self.devices[name] = Device(name, enrolment, Facts())
            return None
        if device.enrolment == enrolment:
            return None
        if device.enrolment.certificate != enrolment.certificate:  # It may be on other hardware, too.
            facts = Facts(target=device.facts.target, published=device.facts.published)
            device = self.devices[name] = Device(name, enrolment, facts)
        device.enrolment = enrolment
        return device

    def forget(self, name: str) -> Device:
        return self.devices.pop(name)

    def use_round_number(self, number: int) -> None:
        self.record.last_round = max(self.record.last_round, number)

    def select(self, request: Publish) -> list[Device]:
        for name in request.to or ():
            if name not in self.devices:
                raise unknown_device(name, self.devices)
            if self.devices[name].enrolment.revoked:
                raise UsageError(f"{name!r} has been revoked. Leave it out, or enrol it again with --replace.")
        chosen = self.enrolled() if request.to is None else [self.devices[name] for name in set(request.to)]
        for site in request.sites:
            if not any(device.site == site for device in self.devices.values()):
                raise UsageError(f"No device is at the site {site!r}. `treecast status` shows the sites.")
        chosen = [
            device
            for device in sorted(chosen, key=lambda device: device.id)
            if (not request.sites or device.site in request.sites)
            and set(request.labels) <= set(device.enrolment.labels)
        ]
        if not chosen:
            raise UsageError("No enrolled device matches. Check the selection, or add devices with `treecast enroll`.")
        if request.sample is None:
            return chosen
        if request.sample < 1:
            raise UsageError("A sample takes at least one device.")
        if len(online := [device for device in chosen if device.online]) < request.sample:
            raise TreecastError(f"Cannot sample {request.sample} devices: {len(online)} are online. Ask for fewer.")
        return sorted(random.Random(request.seed).sample(online, request.sample), key=lambda device: device.id)
