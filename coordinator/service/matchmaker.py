"""Has devices behind routers dial each other: to find out which can, and whenever one of them knocks.

Plans count only on devices that have passed a trial, so a router that lets nobody in holds no round up.
"""

import asyncio
from collections import Counter, defaultdict

from coordinator.fleet import reach
from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.planning.model import same_site
from coordinator.service.announcer import Announcer
from coordinator.service.presence import OnDeviceChanged
from treecast_core.protocol.messages import Peer, Status
from treecast_core.relay.limit import RateLimit
from treecast_core.relay.wire.frames import Hello
from treecast_core.relay.wire.link import Link
from treecast_core.system.daemon import now, wait_for

SETTLE_SECONDS = 0.05  # By then our own dial has shown which devices are simply open.
TRIAL_SECONDS = 5
FRESH_SECONDS = 0.3
FORGET_SECONDS = 6 * 3600  # A failure may have had a passing cause.
MAX_TRIALS = 3  # With partners that have passed, and as many with those that have not.
DEVICES_PER_SECOND = 5000
KNOCKS_PER_SECOND, KNOCK_BURST = 2, 64


class Matchmaker:
    def __init__(self, fleet: Fleet, announcer: Announcer, on_changed: OnDeviceChanged) -> None:
        self._fleet, self._announcer, self._on_changed = fleet, announcer, on_changed
        self._trials: defaultdict[str, Counter[tuple[int, bool]]] = defaultdict(Counter)
        self._tried_at: dict[tuple[str, int], float] = {}
        self._last_try, self._turn = -FRESH_SECONDS, 0
        self._knocks = defaultdict[str, RateLimit](
            lambda: RateLimit(KNOCKS_PER_SECOND, KNOCK_BURST / KNOCKS_PER_SECOND)
        )
        self._woken = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        """Whether a trial is about to tell more."""
        return now() < self._last_try + FRESH_SECONDS

    def on_hello(self, device: Device, link: Link, hello: Hello) -> None:
        if device.note_greeting(link.remote, hello.port, hello.ip_versions):
            self._trials.pop(device.id, None)
            self._on_changed(device, f"the way to {device.id} changed")
        if not device.facts.reachable and any(
            way.keeps_ports and not way.punches for way in device.facts.ways.values()
        ):
            self._last_try = now()
        self._woken.set()

    def on_status(self, device: Device, status: Status) -> None:
        if status.answers:
            self._woken.set()
        for name in status.knocks:
            other, limit = self._fleet.devices.get(name), self._knocks[device.id]
            if other and other.online and limit.free_at <= now() and (peer := device.as_peer_of(other)).punch:
                limit.spend(1, now())
                self._announcer.introduce(peer, other)
        for punch in status.punches:
            if other := self._fleet.devices.get(punch.peer):
                self._on_punch(device, other, punch.ip_version)

    def _on_punch(self, device: Device, other: Device, version: int) -> None:
        """A failure tells of the routers only if the other was there, and has worked with someone else."""
        if version and reach.reach(other.facts, version) is not reach.Reach.OPEN:
            if device.note_punched(other.id, version):
                self._on_changed(device, f"{device.id} can link through its router")
                self._woken.set()
        elif not version and other.online and not other.silent and device.as_peer_of(other).punch:
            device.note_punch_failed(other.id)
            self._on_changed(device, f"{device.id} cannot link to {other.id}")

    async def run(self) -> None:
        is_trying, forget_at = False, now() + FORGET_SECONDS
        while True:
            await wait_for(self._woken, TRIAL_SECONDS if is_trying else forget_at - now())
            if now() >= forget_at:
                forget_at = now() + FORGET_SECONDS
                self._trials.clear()
                for device in self._fleet.devices.values():
                    device.forget_failed_punches()
            await asyncio.sleep(SETTLE_SECONDS + len(self._fleet.devices) / DEVICES_PER_SECOND)
            is_trying = sum(map(self._start_trials, reach.IP_VERSIONS)) > 0

    def _start_trials(self, version: int) -> bool:
        """Returns whether any are under way."""
        able = [each for each in self._fleet.devices.values() if each.online and reach.can_try(each.facts, version)]
        proven = [each for each in able if reach.reach(each.facts, version) is reach.Reach.PUNCHES]
        untried = [each for each in able if reach.reach(each.facts, version) is reach.Reach.DIALS_OUT]
        is_trying = False
        for device in untried:
            trials = self._trials[device.id]
            # That a partner has passed is only its own word, so in the end the others are tried too.
            with_proven = bool(proven) and trials[version, True] < MAX_TRIALS
            if now() - self._tried_at.get((device.id, version), -TRIAL_SECONDS) < TRIAL_SECONDS:
                is_trying = True
            elif trials[version, with_proven] < MAX_TRIALS and (
                partner := self._partner(device, proven if with_proven else untried, version)
            ):
                trials[version, with_proven] += 1
                self._tried_at[device.id, version] = self._last_try = now()
                is_trying = True
                for one, other in ((device, partner), (partner, device)):
                    self._announcer.introduce(Peer(one.id, (one.facts.ways[version].address,), punch=True), other)
        return is_trying

    def _partner(self, device: Device, partners: list[Device], version: int) -> Device | None:
        """They take turns. A link that passes no router would prove nothing."""
        for _ in partners:
            self._turn += 1
            partner = partners[self._turn % len(partners)]
            if not (same_site(device, partner) or reach.share_a_router(device.facts, partner.facts, version)):
                return partner
        return None
