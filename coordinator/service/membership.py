"""Takes in what commands and joining devices have written to the coordinator's folder."""

from pathlib import Path

from coordinator.admin.signer import Signer
from coordinator.fleet.fleet import Fleet
from coordinator.records import Enrolment
from coordinator.registry import Registry
from coordinator.rounds.rounds import Rounds
from coordinator.service.announcer import Announcer
from coordinator.service.keyring import Keyring
from coordinator.service.steering import Steering
from treecast_core.relay.node import Relay
from treecast_core.system.daemon import now
from treecast_core.system.disk import Disk

TAKEN_ID_SECONDS = 180  # A device that keeps trying to join does so at least once a minute.
MAX_TAKEN_IDS = 20


class Membership:
    def __init__(
        self,
        folder: Path,
        registry: Registry,
        disk: Disk,
        fleet: Fleet,
        rounds: Rounds,
        keyring: Keyring,
        announcer: Announcer,
        steering: Steering,
        root: Relay,
    ) -> None:
        self._folder, self._registry, self._disk = folder, registry, disk
        self._fleet, self._rounds, self._keyring = fleet, rounds, keyring
        self._announcer, self._steering, self._root = announcer, steering, root
        self._seen_changes: int | None = None
        self._taken_ids: dict[str, float] = {}

    async def reload_if_changed(self) -> None:
        """A command writes to the registry first, and tells us a moment later."""
        if await self._disk.run(self._registry.change_count) != self._seen_changes:
            await self.reload()

    async def reload(self) -> None:
        async with self._steering.lock:
            enrolments, revocations, signer = await self._disk.run(self._read, self._fleet.record.last_round)
            is_rotated = signer.public_key != self._keyring.signer.public_key
            has_revoked = len(revocations) > self._keyring.revocation_count
            self._keyring.update(signer, revocations)
            for name in self._fleet.devices.keys() - enrolments.keys():
                self._rounds.release(self._fleet.forget(name), f"{name} was forgotten")
                self._announcer.clear(name)
                self._taken_ids.pop(name, None)
            for name, enrolment in enrolments.items():
                self._enrol(name, enrolment)
            if is_rotated or has_revoked:
                self._announcer.send_key()
                self._root.review()
            if is_rotated:
                for device in self._fleet.enrolled():
                    self._rounds.renew(device, "the key was rotated")
                await self._steering.replan(dict.fromkeys(self._rounds.loaded(), "the key was rotated"))

    def _read(self, last_round: int) -> tuple[dict[str, Enrolment], dict[bytes, int], Signer]:
        """In one transaction, so that every revocation that we date is one whose device we take out of its round."""
        with self._registry.transaction():
            self._seen_changes = self._registry.change_count()
            self._registry.date_revocations(last_round)
            return self._registry.enrolments(), self._registry.revocations(), Signer.load(self._folder)

    def _enrol(self, name: str, enrolment: Enrolment) -> None:
        has_changed, device = self._fleet.enrol(name, enrolment), self._fleet.devices[name]
        if has_changed and enrolment.revoked:
            self._rounds.release(device, f"{name} was revoked")
            self._announcer.clear(name)
        elif has_changed:
            self._rounds.renew(device, f"the enrolment of {name} changed")
        if not enrolment.revoked:
            self._rounds.apply_standing(device)

    async def on_joined(self, name: str) -> None:
        self._taken_ids.pop(name, None)
        if name in self._fleet.devices:  # It may have been forgotten a moment ago.
            await self.reload()
        elif enrolment := await self._disk.run(self._registry.enrolment, name):
            async with self._steering.lock:
                if name not in self._fleet.devices:  # A reload may have read a later enrolment meanwhile.
                    self._enrol(name, enrolment)

    def on_id_taken(self, name: str) -> None:
        self._taken_ids[name] = now()

    def notes(self) -> list[str]:
        self._taken_ids = {name: at for name, at in self._taken_ids.items() if now() - at < TAKEN_ID_SECONDS}
        return [
            f"A device is trying to join as {name}, but that id is taken. "
            f"If it was flashed anew, run `treecast forget {name}`."
            for name in sorted(self._taken_ids)[:MAX_TAKEN_IDS]
        ]
