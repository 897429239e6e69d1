"""Learns from devices what the coordinator has lost, and gives them back what they have lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.rounds.round import Round
from coordinator.rounds.rounds import Rounds
from coordinator.service.keyring import Keyring
from treecast_core.errors import TreecastError, Untrusted
from treecast_core.protocol.messages import Assignment, Status
from treecast_core.protocol.trust import Target, open_assignment

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, fleet: Fleet, rounds: Rounds, keyring: Keyring) -> None:
        self._fleet, self._rounds, self._keyring = fleet, rounds, keyring
        self._restored_round = fleet.record.last_round  # Later ones are newer than any other, whatever the clock says.
        self._to_reissue: asyncio.Queue[Round] = asyncio.Queue()

    async def run(self, reissue: Callable[[Round], Awaitable[None]]) -> None:
        while True:
            try:
                await reissue(await self._to_reissue.get())
            except (TreecastError, OSError) as error:
                log.error("%s", error)

    def on_status(self, device: Device, status: Status) -> None:
        """A config with our own signature is the only way that a device can move our counters."""
        if status.answers:
            proofs = {position.channel: position.proof for position in status.positions}
            for channel in sorted({*proofs, *device.facts.channels}):
                self._compare(device, channel, proofs.get(channel))

    def _compare(self, device: Device, channel: str, proof: Assignment | None) -> None:
        live = self._rounds.target_of(device, channel)
        sent = live.last_sent(device.id) if live else None
        if sent and proof and proof.place.payload == sent.assignment.place.payload:
            return
        theirs = self._open(proof, device, channel)
        if theirs and theirs.config.round > self._fleet.record.last_round:
            log.warning("%s holds round %d, which we had lost track of", device.id, theirs.config.round)
            self._fleet.use_round_number(theirs.config.round)
        if theirs and (other := self._rounds.get(theirs.config.round)) and other.channel != channel:
            self._to_reissue.put_nowait(other)  # A device's relay tells rounds apart by their number alone.
        if not theirs or theirs.config.round < device.channels.target(channel):
            self._rounds.ensure_place(device, channel)
        elif live and theirs.config != live.config:
            # A target that came back with the backup is older than theirs, and must not roll them back.
            if live.number > self._restored_round or live.config.created_ms > theirs.config.created_ms:
                self._to_reissue.put_nowait(live)
        elif live and theirs.place.revision >= (sent.place.revision if sent else 0):
            live.skip_revisions(theirs.place.revision)
            if sent:
                live.resend_place(device.id, f"{device.id} had a later place")

    def _open(self, proof: Assignment | None, device: Device, channel: str) -> Target | None:
        try:
            theirs = open_assignment(self._keyring.signer.public_key, proof) if proof else None
        except Untrusted:
            return None
        is_its_own = theirs and (theirs.place.certificate, theirs.config.channel) == (device.certificate, channel)
        return theirs if is_its_own else None
