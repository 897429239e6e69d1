"""All devices: who is enrolled, who is there, and who is chosen for a round."""

import random
from collections.abc import Callable, Iterable

from coordinator.admin.enrolment import unknown_device
from coordinator.control import Publish
from coordinator.fleet import standing
from coordinator.fleet.device import Device
from coordinator.planning.rates import RootWatch
from coordinator.records import Enrolment, Facts, FleetRecord, Standing
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.messages import MAX_CHANNELS, Traffic

MAX_LISTED = 20


def unknown_channel(channel: str, known: Iterable[str]) -> UsageError:
    names = sorted(known)
    listed = f"There are: {', '.join(names[:MAX_LISTED])}." if names else "Nothing has been published."
    return UsageError(f"There is no channel {channel[:80]!r}. {listed}")


class Fleet:
    def __init__(self, stored: dict[str, tuple[Enrolment, Facts]], record: FleetRecord, root_limit: int) -> None:
        self.devices = {name: Device(name, *parts) for name, parts in stored.items()}
        self.record, self.root_limit = record, root_limit
        self._root_watch = RootWatch(record.root_up, record.typical_down)

    def enrolled(self) -> list[Device]:
        return [device for device in self.devices.values() if not device.enrolment.revoked]

    def holder_of(self, name: str, certificate: bytes) -> Device | None:
        device = self.devices.get(name)
        return device if device and device.certificate == certificate else None

    def targets(self) -> set[int]:
        """With the standing rounds, which may become one at any time."""
        rounds = {each.round for each in self.record.standing}
        return rounds.union(known.target for each in self.devices.values() for known in each.facts.channels.values())

    def latest_rounds(self) -> dict[str, int]:
        """By channel. A channel lasts while it is a device's or has a standing round."""
        latest = {each.channel: each.round for each in self.record.standing}
        for device in self.devices.values():
            for channel, known in device.facts.channels.items():
                if not known.is_removed and known.target > latest.get(channel, 0):
                    latest[channel] = known.target
        return latest

    def latest_round_of(self, channel: str) -> int:
        if not (number := (latest := self.latest_rounds()).get(channel)):
            raise unknown_channel(channel, latest)
        return number

    @property
    def known_root_up(self) -> int:
        return self._root_watch.rate or self.root_limit

    def note_root_traffic(self, traffic: Traffic, fleet_rate: int) -> bool:
        """Returns whether the plans that are under way rest on a rate that was far off."""
        return self._root_watch.note(traffic, fleet_rate)

    def enrol(self, name: str, enrolment: Enrolment) -> bool:
        """Takes in what the operator has said. Returns whether the device was known and this changes it."""
        if not (device := self.devices.get(name)):
            self.devices[name] = Device(name, enrolment, Facts())
            return False
        if device.enrolment == enrolment:
            return False
        if device.enrolment.certificate != enrolment.certificate:  # It may be on other hardware, too.
            facts = Facts(channels=device.facts.channels)
            device = self.devices[name] = Device(name, enrolment, facts)
        device.enrolment = enrolment
        return True

    def forget(self, name: str) -> Device:
        return self.devices.pop(name)

    def use_round_number(self, number: int) -> None:
        self.record.last_round = max(self.record.last_round, number)

    def add_standing(self, new: Standing) -> None:
        self.record.standing = standing.with_new(self.record.standing, new)

    def end_standing(self, is_over: Callable[[Standing], bool]) -> None:
        self.record.standing = [each for each in self.record.standing if not is_over(each)]

    def renumber_standing(self, old: int, new: int) -> None:
        for each in self.record.standing:
            each.round = new if each.round == old else each.round

    def set_expiry(self, channel: str, at: float | None) -> None:
        self.record.expiries.pop(channel, None)
        if at is not None:
            self.record.expiries[channel] = at

    def select(self, request: Publish) -> list[Device]:
        """A standing round may be for devices that are yet to come."""
        selection = request.selection
        for name in sorted(selection.ids):
            if name not in self.devices:
                raise unknown_device(name, self.devices)
            if self.devices[name].enrolment.revoked:
                raise UsageError(f"{name!r} has been revoked. Leave it out, or enrol it again with --replace.")
        for site in () if request.standing else sorted(selection.sites):
            if not any(device.site == site for device in self.devices.values()):
                raise UsageError(f"No device is at the site {site!r}. `treecast status` shows the sites.")
        chosen = sorted((device for device in self.enrolled() if device.matches(selection)), key=lambda each: each.id)
        if not (chosen or request.standing):
            raise UsageError("No enrolled device matches. Check the selection, or add devices with `treecast enroll`.")
        self._check_channel(request.channel, chosen)
        if request.sample is None:
            return chosen
        if request.sample < 1:
            raise UsageError("A sample takes at least one device.")
        if len(online := [device for device in chosen if device.online]) < request.sample:
            raise TreecastError(f"Cannot sample {request.sample} devices: {len(online)} are online. Ask for fewer.")
        return sorted(random.Random(request.seed).sample(online, request.sample), key=lambda device: device.id)

    def _check_channel(self, channel: str, recipients: list[Device]) -> None:
        if full := next((device for device in recipients if not device.channels.has_room_for(channel)), None):
            raise UsageError(
                f"{full.id} is at the limit of {MAX_CHANNELS} channels. End one with `treecast remove-channel NAME`."
            )
        for other in self.latest_rounds():
            if other != channel and other.lower().rstrip(".") == channel.lower().rstrip("."):
                raise UsageError(
                    f"Some disks cannot tell {channel!r} from the channel {other!r}. Use that name, or another."
                )
