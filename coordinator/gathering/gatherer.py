"""Answers the operator's requests for a round's replies."""

import asyncio
import importlib
import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from coordinator.control import Gather, Gathered
from coordinator.fleet.fleet import Fleet
from coordinator.gathering.collecting import Collecting
from coordinator.gathering.gathering import Gathering
from coordinator.gathering.method import Method, Send
from coordinator.gathering.reception import Reception
from coordinator.planning.rates import guess_uplink
from coordinator.rounds.places import CODER_MARGIN
from coordinator.rounds.round import Round
from coordinator.rounds.snapshots import Snapshots
from treecast_core.errors import TreecastError
from treecast_core.system.daemon import in_thread
from treecast_core.system.libc import return_free_memory, reuse_freed_memory

log = logging.getLogger(__name__)

ENCODING_SHARE = 1 / 2  # Devices report how fast they decode, and they encode about half as fast.


class Gatherer:
    def __init__(self, fleet: Fleet, reception: Reception, snapshots: Snapshots) -> None:
        self.totals: Counter[str] = Counter()
        self._fleet, self._reception, self._snapshots = fleet, reception, snapshots
        self._running: list[Gathering] = []

    async def warm_up(self) -> None:
        """Loads NumPy at the first reply, since many fleets never have one."""
        with self._reception.listening((has_reply := asyncio.Event()).set):
            await has_reply.wait()
        reuse_freed_memory()
        await in_thread(importlib.import_module, "coordinator.gathering.averaging")

    def notes(self) -> list[str]:
        return [
            f"The replies to round {each.round.number} are being {'averaged' if each.record.is_sum else 'collected'}."
            for each in self._running
        ]

    async def gather(self, request: Gather, live: Round, send: Send, why_stuck: Callable[[], str]) -> Gathered:
        def using(method: Method) -> Gathering:
            return Gathering(request, live, self._fleet, self._reception, method, send, why_stuck)

        with self._snapshots.pinned(live.config.sha256) as model:
            if not request.is_sum:
                may_code = partial(self._may_code, len(live.outcomes))
                return await self._run(using(Collecting(request, model, may_code, send)))
            if not model:
                raise TreecastError(
                    f"The coordinator no longer has the model of round {live.number}, from which the replies are "
                    "changes. `collect` does not need it."
                )
            from coordinator.gathering.averaging import Averaging

            with await in_thread(Averaging, live.config, model, request.bits, self._snapshots, send) as averaging:
                return await self._run(using(averaging))

    async def _run(self, gathering: Gathering) -> Gathered:
        self._running.append(gathering)
        try:
            result = await gathering.run()
        finally:
            self._running.remove(gathering)
            return_free_memory()
        record = gathering.record
        self.totals.update(counted=record.counted, missing=len(result.missing), setbacks=gathering.setback_count)
        log.info("Round %d: %d replies count, after %.1f s", result.round, record.counted, record.seconds)
        return result

    def _may_code(self, recipients: int, name: str) -> bool:
        """Not on a link that is faster than the coder."""
        if not (device := self._fleet.devices.get(name)):
            return False
        root_up = self._fleet.known_root_up
        rate = device.facts.up.rate or max(guess_uplink(root_up), root_up / recipients)
        return ENCODING_SHARE * device.facts.coder_speed >= CODER_MARGIN * rate
