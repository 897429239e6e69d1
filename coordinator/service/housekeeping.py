"""Frees the disk of the snapshots and the records that are no longer needed."""

from coordinator.fleet.fleet import Fleet
from coordinator.registry import Registry
from coordinator.rounds import retention
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from treecast_core.system.disk import Disk

MAX_LISTED = 5


class Housekeeping:
    """Callers hold the steering's lock, so that no snapshot goes between being kept and having its round."""

    def __init__(self, fleet: Fleet, rounds: Rounds, snapshots: Snapshots, registry: Registry, disk: Disk) -> None:
        self._fleet, self._rounds, self._snapshots, self._registry, self._disk = (
            fleet,
            rounds,
            snapshots,
            registry,
            disk,
        )

    async def prune_snapshots(self, *, room_for: int | None = None) -> bool:
        """Returns whether it deleted any. With `room_for`, a file of that size has just failed to fit."""
        unfinished = retention.unfinished(self._rounds.loaded())
        needed = {live.config.sha256 for live in unfinished} | {each.sha256 for each in self._fleet.record.standing}
        spare = retention.spare_bases(unfinished, self._fleet.enrolled(), self._snapshots.available() - needed)
        if await self._disk.run(self._snapshots.keep_only, {*needed, *spare}):
            return True
        if room_for is None:
            must_give_way = not await self._disk.run(self._snapshots.has_room, 0)
        else:
            must_give_way = await self._disk.run(self._snapshots.has_room, room_for, spare)
        if not (spare and must_give_way):
            return False
        return await self._disk.run(self._snapshots.keep_only, {*needed, *spare[:-1]})

    async def prune_history(self) -> None:
        self._rounds.unload_retired()
        await self._disk.run(self._registry.forget_old_rounds, self._fleet.targets())

    def advice_on_space(self) -> str:
        unfinished = [
            live for live in retention.unfinished(self._rounds.loaded()) if live.config.sha256 in self._snapshots
        ]
        standing = [f"  round {each.round}: it is standing in {each.channel}" for each in self._fleet.record.standing]
        if not (unfinished or standing):
            return "Make room there, then publish again."
        largest = sorted(unfinished, key=lambda live: -live.config.size)[:MAX_LISTED]
        lines = []
        for live in largest:
            waiting = [device.id for device in live.waiting()]
            lines.append(f"  round {live.number}: {live.config.size / 1e6:.1f} MB, for {_some_of(waiting)}")
        if len(unfinished) > MAX_LISTED:
            lines.append(f"  and {len(unfinished) - MAX_LISTED} more rounds")
        advice = "Make room there, or give one up with `treecast cancel --round N`. Then publish again."
        return "\n".join(["These rounds hold space:", *lines, *standing[:MAX_LISTED], advice])


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED]) + (f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else "")
