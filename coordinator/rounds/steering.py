"""Keeps the plans of live rounds good, and sends the places that change. Nothing is sent before it is committed."""

import asyncio
import logging
from typing import TYPE_CHECKING

from coordinator.fleet.picture import picture
from coordinator.planning import planner
from coordinator.planning.model import Network, Plan
from coordinator.records import Revision
from coordinator.rounds.places import Placer, must_send
from coordinator.rounds.round import Round
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import Assignment, Place, encode
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Label
from treecast_core.system.daemon import now, wait_for

if TYPE_CHECKING:
    from coordinator.service.service import Service

log = logging.getLogger(__name__)

KEPT_REVISIONS = 100
PROBE_REPORTS_SECONDS = 1.4
PROBE_ROUND_TRIPS = 8
REPORT_SPREAD_SECONDS = 0.2
RATES_MOVED = "link rates changed"
PLACES_PER_TURN = 200


class Steering:
    def __init__(self, service: "Service", live: dict[int, Round]) -> None:
        self.lock = asyncio.Lock()  # Held while a round starts or changes.
        self._service, self._fleet, self._ledger, self._live = service, service.fleet, service.ledger, live
        self._unsettled = asyncio.Event()

    def unsettle(self, live: Round | None, why: str) -> None:
        if live and (why != RATES_MOVED or not live.unsettled):
            live.unsettled = why
            if why == RATES_MOVED:  # Other links may have changed too, and a new plan would drown their reports.
                live.hold_until = max(live.hold_until, now() + live.report_seconds + REPORT_SPREAD_SECONDS)
            self._unsettled.set()

    async def send_all_again(self, why: str) -> None:
        """Signs every live round afresh: after a restart, or with a new key."""
        async with self.lock:
            for live in list(self._live.values()):
                live.record.signed = self._service.signer.sign(Label.CONFIG, live.record.signed.payload)
                live.places.clear()
                await self.revise(live, why, force=True)

    async def run(self) -> None:
        while True:
            await wait_for(self._unsettled, None)
            await asyncio.sleep(0.02)  # Bad news comes in batches.
            looked_at = 0
            for live in list(self._live.values()):
                if live.unsettled == RATES_MOVED and now() < live.hold_until:
                    self._unsettled.set()
                elif live.unsettled:
                    why, live.unsettled, looked_at = live.unsettled, "", looked_at + len(live.members)
                    try:
                        async with self.lock:
                            await self.revise(live, why, force=len(live.places) < len(live.members))
                    except TreecastError as error:
                        log.error("%s", error)
                        self.unsettle(live, why)
                        await asyncio.sleep(1)
            await asyncio.sleep(0.1 + looked_at / 2000)  # Planning must leave time to hear what comes of it.

    async def revise(self, live: Round, why: str, *, force: bool) -> None:
        if force or live.is_active:
            network = picture(self._fleet, live.members.values(), live.number, live.config.sha256, now())
            job = live.job([node.id for node in network.nodes if not node.holds])
            await self.send(live, network, planner.replan(network, job, live.record.plan), why)
            if why == RATES_MOVED:
                self._service.survey.look_for_more(live)

    async def send(self, live: Round, network: Network, plan: Plan, why: str) -> None:
        """Sends a place to each member whose part has changed."""
        service, record, is_first = self._service, live.record, not live.record.revisions
        drawn = record.plan
        live.adopt(plan, now())
        record.revision += 1
        placer = Placer(live, network, service.coder_speed, rates_known=bool(self._fleet.known_root_up))
        places = {name: placer.place(device, may_probe=is_first) for name, device in live.members.items()}
        changed = {
            name: place
            for name, place in places.items()
            if must_send(live.places.get(name), place, holds=live.members[name].holds(live.config.sha256))
        }
        if not is_first and all(node.holds for node in network.nodes):
            record.plan = drawn  # Nothing travels any more, so keep the trees that did the work.
        if not changed:
            return
        record.revisions = [*record.revisions, Revision(live.elapsed, why, len(changed))][-KEPT_REVISIONS:]
        live.is_saved, live.report_seconds = False, placer.report_seconds
        first_hop = [child for stripe in range(len(plan.trees)) for child in placer.children(ROOT, stripe)]
        self._ledger.save_soon([live])
        try:
            await self._ledger.save()
        except TreecastError as error:
            live.places.clear()
            self.unsettle(live, why)
            raise TreecastError(f"{error} This change to round {live.number} takes effect once that works.") from None
        if not is_first:
            log.info("Round %d: %d new places (%s)", live.number, len(changed), why)
        if any(place.probe for place in changed.values()):
            live.hold_until = now() + PROBE_REPORTS_SECONDS + PROBE_ROUND_TRIPS * network.round_trip
        service.root.review()
        if not record.cancelled:
            service.root.call(first_hop)
        await self._hand_out(live, changed)

    async def _hand_out(self, live: Round, changed: dict[str, Place]) -> None:
        """Those nearest the root go first: everyone else waits for them."""
        service, record = self._service, live.record
        order = sorted(changed, key=lambda name: min(route.depth for route in changed[name].routes))
        for count, name in enumerate(order, 1):
            if (device := live.members.get(name)) and device.certificate == changed[name].certificate:
                place = live.places[name] = changed[name]
                device.assignment = encode(Assignment(record.signed, service.signer.sign(Label.PLACE, encode(place))))
                service.announcer.send_assignment(device)
            if count % PLACES_PER_TURN == 0:
                await asyncio.sleep(0)
