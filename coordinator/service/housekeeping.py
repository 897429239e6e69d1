"""Frees the disk of the snapshots and the records that are no longer needed."""

from coordinator.fleet.fleet import Fleet
from coordinator.registry import Registry
from coordinator.rounds import retention
from coordinator.rounds.rounds import Rounds
from coordinator.rounds.snapshots import Snapshots
from treecast_core.system.disk import Disk

NAMED = 5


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

    async def prune_snapshots(self, *, drop_a_base: bool = False) -> bool:
        """Returns whether it deleted any."""
        unfinished = retention.unfinished(self._rounds.loaded())
        needed = {live.config.sha256 for live in unfinished}
        spare = retention.spare_bases(unfinished, self._fleet.enrolled(), self._snapshots)
        if await self._disk.run(self._snapshots.keep_only, {*needed, *spare}):
            return True
        if not spare or (not drop_a_base and await self._disk.run(self._snapshots.has_room, 0)):
            return False
        return await self._disk.run(self._snapshots.keep_only, {*needed, *spare[:-1]})

    async def prune_history(self) -> None:
        self._rounds.unload_retired()
        await self._disk.run(self._registry.forget_old_rounds, self._fleet.targets())

    def advice_on_space(self) -> str:
        unfinished = [
            live for live in retention.unfinished(self._rounds.loaded()) if live.config.sha256 in self._snapshots
        ]
        if not unfinished:
            return "Make room there, then publish again."
        largest = sorted(unfinished, key=lambda live: -live.config.size)[:NAMED]
        lines = []
        for live in largest:
            waiting = [device.id for device in live.waiting()]
            lines.append(f"  round {live.number}: {live.config.size / 1e6:.1f} MB, for {_some_of(waiting)}")
        if len(unfinished) > NAMED:
            lines.append(f"  and {len(unfinished) - NAMED} more rounds")
        advice = "Make room there, or give one up with `treecast cancel --round N`. Then publish again."
        return "\n".join(["These rounds hold space until their devices have them:", *lines, advice])


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + (f" and {len(names) - NAMED} more" if len(names) > NAMED else "")
