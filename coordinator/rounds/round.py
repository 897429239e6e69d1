"""One live round: its recipients, how far each has come, and what each has been told."""

import asyncio
import time
from hashlib import sha256

from coordinator.control import Standing
from coordinator.fleet.device import Device
from coordinator.planning.alignment import Option
from coordinator.planning.model import Job, Plan, Topology, children_of, same_site
from coordinator.records import Outcome, RoundRecord
from treecast_core.protocol.messages import Place, Status
from treecast_core.relay.content.share import Share

TIMELINE_STEPS = 16
SETTLING_SECONDS = 0.4


def make_job(size: int, chunk_size: int, options: list[Option], topology: Topology) -> Job:
    """In bytes on the wire, supposing that the best coding serves everyone."""
    ratio = options[0].ratio if options else 1
    return Job(max(1, size * ratio), max(1, chunk_size * ratio), topology)


class Round:
    def __init__(self, record: RoundRecord, hashes: bytes, outcomes: dict[str, Outcome]) -> None:
        self.record, self.hashes, self.outcomes = record, hashes, outcomes
        self.config = record.config
        self.config_sha256 = sha256(record.signed.payload).digest()
        self.number = self.config.round
        self.members: dict[str, Device] = {}  # The recipients whose target it still is.
        self.delivered = sum(outcome.finished is not None for outcome in outcomes.values())
        self.places: dict[str, Place] = {}  # As last sent.
        self.audiences: dict[tuple[str, bool], set[str]] = {}
        self.share: Share | None = None
        self.failure = ""
        self.unsettled = ""  # Why the plan should be looked at again.
        self.hold_until = 0.0  # Until then, new rates change no plan.
        self.report_seconds = 0.5
        self.unsaved: set[str] = set()
        self.is_saved = False
        self._steady_from: dict[str, float] = {}
        self._progress = asyncio.Event()

    @property
    def elapsed(self) -> float:
        return time.time() - self.config.created_ms / 1000

    def is_done(self, device: Device) -> bool:
        """Whether it holds the file now. It may have lost what it once finished."""
        return any(held.round == self.number and held.sha256 == self.config.sha256 for held in device.facts.held)

    @property
    def is_active(self) -> bool:
        waiting = (device for device in self.members.values() if device.facts.online and not self.is_done(device))
        return not self.record.cancelled and not self.failure and any(waiting)

    def job(self, receivers: list[str]) -> Job:
        least = min((self.outcomes[name].verified_bytes for name in receivers), default=0)
        record = self.record
        if least:  # That was a while ago.
            least += int(record.plan.unit * len(record.plan.trees) * self.report_seconds)
        return make_job(
            max(self.config.chunk_size, self.config.size - least),
            self.config.chunk_size,
            record.options,
            record.topology,
        )

    def hear(self, device: Device, status: Status) -> None:
        if (outcome := self.outcomes.get(device.id)) is None:
            return
        size, done, elapsed = self.config.size, self.is_done(device), self.elapsed
        if status.round == self.number:
            outcome.verified_bytes = min(size, status.verified_bytes)
            outcome.wire_bytes = max(outcome.wire_bytes, status.wire_bytes)
        if done:
            outcome.verified_bytes = size
        if done and outcome.finished is None:
            outcome.finished, self.delivered = elapsed, self.delivered + 1
            device.facts.missed = 0
            self._progress.set()
            self._progress.clear()
        elif not done and outcome.finished is not None and status.round == self.number:
            outcome.finished, self.delivered = None, self.delivered - 1
        elif outcome.verified_bytes - (outcome.timeline or [(0, 0)])[-1][1] <= size / TIMELINE_STEPS:
            return
        outcome.timeline = [*outcome.timeline, (elapsed, outcome.verified_bytes)][-2 * TIMELINE_STEPS :]
        self.unsaved.add(device.id)

    async def reach(self, count: int) -> None:
        while self.delivered < count:
            await self._progress.wait()

    def standing(self, devices: dict[str, Device], now: float, outage: str, *, names: bool) -> Standing:
        delivered, missing, hopeful, saved = [], {}, 0, 0
        for name, outcome in self.outcomes.items():
            if outcome.finished is not None:
                delivered.append(name)
                saved += max(0, self.config.size - outcome.wire_bytes)
            elif why := self._why_not(devices[name], now):
                missing[name] = f"{why}; {outage}" if outage else why
            else:
                hopeful += 1
                state = "not responding" if devices[name].is_unresponsive(now) else "in progress"
                missing[name] = outage or f"{state}, at {outcome.verified_bytes / max(1, self.config.size):.0%}"
        verified = sum(outcome.verified_bytes for outcome in self.outcomes.values())
        wire = sum(outcome.wire_bytes for outcome in self.outcomes.values())
        lists = (sorted(delivered), missing) if names else ([], {})
        return Standing(self.number, len(delivered), hopeful, verified, wire, saved, *lists)

    def _why_not(self, device: Device, now: float) -> str:
        if device.enrolment.revoked:
            return "revoked"
        if device.facts.target != self.number:
            return f"given the newer round {device.facts.target}"
        if self.record.cancelled:
            return "the round was cancelled"
        if not (device.facts.online or device.is_cloned(now)):
            return device.absence
        return device.failure or self.failure

    def audience(self, sender: str, lan: bool, now: float) -> set[str]:
        """Nobody, just after a change: reports from before and after it would add up to nonsense."""
        return self.audiences.get((sender, lan), set()) if now > self._steady_from.get(sender, 0) else set()

    def adopt(self, plan: Plan, now: float) -> None:
        """Also notes who will be reporting on each sender: its children, or for a leaf the parent that it probes."""
        self.record.plan, before, self.audiences = plan, self.audiences, {}
        receiving = {name for name, device in self.members.items() if not device.holds(self.config.sha256)}
        for tree in plan.trees:
            for parent, children in children_of(tree).items():
                for child in receiving.intersection(children):
                    self.audiences.setdefault(
                        (parent, same_site(self.members.get(parent), self.members[child])), set()
                    ).add(child)
        senders = {sender for sender, _ in self.audiences}
        for leaf, parent in plan.trees[0].items():
            if leaf not in senders:
                self.audiences[leaf, same_site(self.members.get(parent), self.members.get(leaf))] = {parent}
        for key, audience in self.audiences.items() if before else ():
            if audience == before.get(key):
                self.audiences[key] = before[key]  # The same object, so that its tally goes on.
            else:
                self._steady_from[key[0]] = now + self.report_seconds + SETTLING_SECONDS
