"""Measures links: hands reported flows to the rate estimates, and probes the root's own uplink."""

import asyncio
import statistics
from collections.abc import Iterable, Sequence, Set

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.links import GROWTH, LinkRates
from coordinator.planning.rates import SURGE, RateSample
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from treecast_core.protocol.messages import Flow
from treecast_core.protocol.names import ROOT
from treecast_core.relay.node import Relay
from treecast_core.relay.sending.streams import PROBE_SECONDS
from treecast_core.relay.wire.meter import MAX_PROBE_SECONDS
from treecast_core.system.daemon import now, wait_for

QUIET_SECONDS = 0.5
PROBE_STEPS = (2, 8, 32)
SLOWEST_LIKELY_DOWNLINK = 200_000
COUNT_SECONDS = 0.5
BUFFERED_BYTES = 64 << 10  # Of what a link was given, about this much may not have left yet.


class RateMonitor:
    def __init__(self, fleet: Fleet, rounds: Rounds, root: Relay) -> None:
        self._fleet, self._rounds, self._root = fleet, rounds, root
        self._rates = LinkRates(fleet, lambda: root.upload.peak_rate)
        self._probe_rates: dict[str, int] | None = None  # What each device saw of the probe that is under way.
        self._has_probed_in_round = False
        self._may_probe = asyncio.Event()
        self._probe_answered = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._probe_between_rounds())
            tasks.create_task(self._count_sent_bytes())

    def on_flows(self, receiver: str, flows: Sequence[Flow]) -> None:
        if self._probe_rates is not None and receiver in self._probe_rates:
            self._probe_rates.update((receiver, flow.rate) for flow in flows if flow.sender == ROOT and flow.probe)
            if all(self._probe_rates.values()):
                self._probe_answered.set()
            return
        member = self._fleet.devices.get(flows[0].sender if receiver == ROOT else receiver)
        live = self._rounds.target_of(member) if member else None

        def audience(sender: str, lan: bool) -> Set[str]:
            return live.audiences.of(sender, lan, now()) if live else set()

        if self._rates.learn(receiver, flows, audience) and live:
            live.on_rates_changed(now())

    async def _count_sent_bytes(self) -> None:
        """Children of an ample root finish their stripes too soon to report on it, but we can trust its own count."""
        upload = self._root.upload
        while True:
            began, sent_before = now(), upload.sent_bytes
            await asyncio.sleep(COUNT_SECONDS)
            surely_sent = upload.sent_bytes - sent_before - BUFFERED_BYTES * len(self._root.links)
            rate, known = int(surely_sent / (now() - began)), self._fleet.record.root_up.rate
            if known and rate > SURGE * known:
                self._rates.note_root(RateSample(rate, surely_sent, full=False, receivers=upload.receivers))
                for live in self._rounds.loaded():
                    live.request_replan("the coordinator's uplink has more to give")

    # Probing the root

    def consider_probing(self) -> None:
        """A device has been linked, or has finished a round."""
        self._may_probe.set()

    def stop_probing(self) -> None:
        """A round is starting, and needs the uplink."""
        self._probe_rates = None
        self._root.upload.end_probe()

    def probe_within(self, live: Round) -> None:
        """A round came before the root's probe, and is slower than even its first few children showed the root to be.
        Then there is room for padding, and the root's own count shows whether a star would do better."""
        record, plan = self._fleet.record, live.record.plan
        has_room = (record.root_up.rate or 0) > GROWTH * plan.unit * len(plan.trees)
        if has_room and not record.surveyed_devices and not self._has_probed_in_round:
            self._has_probed_in_round = True
            self._root.probe(self._candidates(live.members.values())[: PROBE_STEPS[-1]])

    def _candidates(self, devices: Iterable[Device]) -> list[str]:
        """Not those in a site, whose WAN link the others need."""
        free = (each for each in devices if each.online and not each.enrolment.metered and not each.site)
        return [device.id for device in free if device.id in self._root.links]

    async def _probe_between_rounds(self) -> None:
        """The probe is tried again each time the fleet doubles, until it has had enough devices to fill the root."""
        record = self._fleet.record
        while record.surveyed_devices * 2 <= PROBE_STEPS[-1]:
            await wait_for(self._may_probe, None)
            while await wait_for(self._may_probe, QUIET_SECONDS):
                pass
            linked = self._candidates(self._fleet.enrolled())
            is_busy = any(live.is_active for live in self._rounds.loaded())
            if not is_busy and len(linked) >= max(PROBE_STEPS[0] + 1, 2 * record.surveyed_devices):
                await self._probe_in_steps(linked)

    async def _probe_in_steps(self, devices: list[str]) -> None:
        """Tries more devices while they together get more."""
        before = 0
        for count in sorted({min(step, len(devices)) for step in PROBE_STEPS}):
            if (rates := await self._probe(devices[:count])) is None:
                return
            if sum(rates) < GROWTH * before or not rates:
                break
            size, intake = int(sum(rates) * PROBE_SECONDS), statistics.median_high(rates)
            self._rates.note_root(RateSample(sum(rates), size, True, True, intake, len(rates)))
            before = sum(rates)
            if max(rates) < SLOWEST_LIKELY_DOWNLINK:
                break
        self._fleet.record.surveyed_devices = len(devices)

    async def _probe(self, devices: list[str]) -> list[int] | None:
        """What each saw, or None if a round got in the way."""
        self._probe_rates = dict.fromkeys(devices, 0)
        self._probe_answered.clear()
        self._root.probe(devices)
        await wait_for(self._probe_answered, MAX_PROBE_SECONDS)
        rates, self._probe_rates = self._probe_rates, None
        return None if rates is None else [rate for rate in rates.values() if rate]
