"""All devices: who is enrolled, who is there, and who is chosen for a round."""

import random
from collections import deque

from coordinator.admin.enrolment import unknown_device
from coordinator.control import Publish
from coordinator.fleet.device import Device
from coordinator.records import Enrolment, Facts, Totals
from treecast_core.errors import TreecastError, UsageError, printable
from treecast_core.protocol.messages import Status


class Fleet:
    def __init__(self, stored: dict[str, tuple[Enrolment, Facts]], totals: Totals, root_limit: int) -> None:
        self.devices = {name: Device(name, *parts) for name, parts in stored.items()}
        self.totals, self.root_limit = totals, root_limit
        self.unsaved: dict[str, Device] = {}

    def touch(self, device: Device) -> None:
        self.unsaved[device.id] = device

    def enrolled(self) -> list[Device]:
        return [device for device in self.devices.values() if not device.enrolment.revoked]

    def merge(self, enrolments: dict[str, Enrolment]) -> list[Device]:
        """Takes in the operator's changes, and returns the known devices that they concern."""
        changed = []
        for name, enrolment in enrolments.items():
            if not (device := self.devices.get(name)):
                self.devices[name] = Device(name, enrolment, Facts())
            elif device.enrolment != enrolment:
                if device.enrolment.certificate != enrolment.certificate:  # Perhaps on other hardware, too.
                    facts = Facts(target=device.facts.target, published=device.facts.published)
                    device = self.devices[name] = Device(name, enrolment, facts)
                    self.touch(device)
                device.enrolment = enrolment
                changed.append(device)
        return changed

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

    def hear(self, device: Device, status: Status, now: float) -> bool:
        """Takes in a live status. Returns whether it matters to a plan."""
        facts, failure = device.facts, printable(status.failure) if status.round == device.facts.target else ""
        before = (device.is_present(now), facts.addresses, facts.upload_limit, facts.lan)
        if status.instance != facts.instance:
            device.former_instances = device.former_instances or deque(maxlen=4)
            if status.instance in device.former_instances:  # A process never comes back, so there are two.
                device.cloned_at = now
            device.former_instances.append(facts.instance)
        if status.instance != facts.instance or device.silent:
            device.accusers.clear()
        if status.addresses != facts.addresses:
            facts.reachable = facts.reached_at = None
        if (facts.online, facts.instance, facts.held) != (True, status.instance, status.held):
            self.touch(device)
        facts.online, facts.instance, facts.held, facts.addresses = True, status.instance, status.held, status.addresses
        facts.lan, facts.upload_limit, facts.coder_speed = status.lan, status.upload_limit, status.coder_speed
        device.refuses_key = False
        device.answered, device.silent, device.failure = True, False, failure
        return before != (device.is_present(now), facts.addresses, facts.upload_limit, facts.lan)

    @property
    def known_root_up(self) -> int:
        return self.totals.root_up.rate or self.root_limit
