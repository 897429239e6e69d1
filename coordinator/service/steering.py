"""Keeps the plans of rounds good, and sends the places that change. Nothing is sent before it is committed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.fleet.fleet import Fleet
from coordinator.fleet.network import build_network
from coordinator.planning import planner
from coordinator.planning.model import Network, Plan
from coordinator.rounds.places import Placer, RootFacts, must_send
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from coordinator.rounds.tracker import Sent
from coordinator.service.announcer import Announcer
from coordinator.service.checkpointer import Checkpointer
from coordinator.service.keyring import Keyring
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import Assignment, Peer, Place, encode
from treecast_core.protocol.names import ROOT
from treecast_core.protocol.trust import Label
from treecast_core.relay.node import Relay
from treecast_core.system.daemon import now, wait_for

log = logging.getLogger(__name__)

PLACES_PER_TURN = 200
BATCH_SECONDS = 0.02  # Bad news comes in batches.
REST_SECONDS = 0.1
PLANNED_DEVICES_PER_SECOND = 2000  # Planning must leave time to hear what comes of it.
RETRY_SECONDS = 1


@dataclass(frozen=True)
class _Revision:
    round: Round
    cause: str
    places: dict[str, Place]  # Only those that have to be sent.
    first_hop: list[Peer]


class Steering:
    def __init__(
        self,
        fleet: Fleet,
        rounds: Rounds,
        snapshots: Snapshots,
        keyring: Keyring,
        checkpointer: Checkpointer,
        announcer: Announcer,
        root: Relay,
        coder_speed: int,
    ) -> None:
        self.lock = asyncio.Lock()  # Held while a round starts, or its members or its plan change.
        self._fleet, self._rounds, self._snapshots = fleet, rounds, snapshots
        self._keyring, self._checkpointer, self._announcer = keyring, checkpointer, announcer
        self._root, self._coder_speed = root, coder_speed

    async def run(self, replan_wanted: asyncio.Event) -> None:
        while True:
            await wait_for(replan_wanted, None)
            await asyncio.sleep(BATCH_SECONDS)
            due = {live: cause for live in self._rounds.loaded() if (cause := live.take_replan_cause())}
            try:
                async with self.lock:
                    await self.replan(due)
            except TreecastError as error:
                log.error("%s", error)
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(REST_SECONDS + sum(len(live.members) for live in due) / PLANNED_DEVICES_PER_SECOND)

    async def replan(self, causes: Mapping[Round, str]) -> None:
        """Plans these rounds again, with one commit for all. The caller holds the lock."""
        revisions = []
        for live, cause in causes.items():
            if live.owes_places or live.is_active:
                members, sha256 = live.members.values(), live.config.sha256
                network = build_network(self._fleet, members, live.channel, live.number, sha256, now())
                job = live.remaining_job([node.id for node in network.nodes if not node.holds])
                plan = await asyncio.to_thread(planner.replan, network, job, live.record.plan)
                revisions.append(self._revise(live, network, plan, cause))
        await self._carry_out([revision for revision in revisions if revision.places])

    async def start(self, live: Round, network: Network, plan: Plan) -> None:
        """The caller holds the lock."""
        await self._carry_out([self._revise(live, network, plan, "start")])

    def _revise(self, live: Round, network: Network, plan: Plan, cause: str) -> _Revision:
        is_first, sha256 = not live.record.revisions, live.config.sha256
        live.adopt(plan, now())
        root = RootFacts(self._coder_speed, bool(self._fleet.known_root_up), sha256 in self._snapshots)
        placer, changed = Placer(live, network, plan, root), {}
        for name, device in live.members.items():
            place = placer.place(device)
            if not device.upgrade_advice and must_send(
                live.last_place(name), place, holds=device.channels.can_serve(live.channel, sha256)
            ):
                changed[name] = place
        if changed or is_first:
            live.note_revision(cause, len(changed), placer.report_seconds, now())
            # The key may have been rotated since the round began.
            live.record.signed = self._keyring.signer.sign(Label.CONFIG, live.record.signed.payload)
        if changed and not is_first:
            log.info("Round %d: %d new places (%s)", live.number, len(changed), cause)
        stripes = range(0 if live.record.cancelled else len(plan.trees))
        first_hop = [child for stripe in stripes for child in placer.children(ROOT, stripe)]
        return _Revision(live, cause, changed, first_hop)

    async def _carry_out(self, revisions: list[_Revision]) -> None:
        if not revisions:
            return
        try:
            await self._checkpointer.save()
        except TreecastError as error:
            for revision in revisions:
                for name in revision.places:
                    revision.round.resend_place(name, revision.cause)
            number = revisions[0].round.number
            raise TreecastError(f"{error} This change to round {number} takes effect once that works.") from None
        self._root.review()
        for revision in revisions:
            self._root.ensure_links(revision.first_hop)
        await self._send(revisions)

    async def _send(self, revisions: list[_Revision]) -> None:
        """Those nearest the root go first, since everyone else waits for them. Each device gets one message."""
        due = [(name, each.round, place) for each in revisions for name, place in each.places.items()]
        left = Counter(name for name, _, _ in due)
        due.sort(key=lambda each: min(route.depth for route in each[2].routes))
        for count, (name, live, place) in enumerate(due, 1):
            ticket = self._keyring.signer.sign(Label.PLACE, encode(place))
            live.on_place_sent(name, Sent(place, Assignment(live.record.signed, ticket)), now())
            left[name] -= 1
            if not left[name]:
                self._announcer.send_config(live.members[name])
            if count % PLACES_PER_TURN == 0:
                await asyncio.sleep(0)
