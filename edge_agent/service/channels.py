"""The channels that a device is in: starts and ends them, and answers for all of them together."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from edge_agent.service.channel import Channel
from edge_agent.service.transfer import Changed, TransferContext
from edge_agent.storage.layout import stored_channels
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import Store
from treecast_core.protocol.messages import MAX_LISTED_CHANNELS, Held, Place, Position, fitting
from treecast_core.protocol.trust import Mark, Target
from treecast_core.relay.content.chunk_file import Unavailable
from treecast_core.relay.content.sources import OnDisk, Source
from treecast_core.relay.sending.upload import Offer


class Channels:
    def __init__(self, state_file: StateFile, context: TransferContext, tasks: asyncio.TaskGroup) -> None:
        self._state_file, self._context, self._tasks = state_file, context, tasks
        self._channels: dict[str, Channel] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._ended: dict[str, Position] = {}  # Reported until the next config, so that the coordinator hears.

    def __iter__(self) -> Iterator[Channel]:
        return iter(self._channels.values())

    def get(self, name: str) -> Channel | None:
        return self._channels.get(name)

    def open(self, name: str) -> Channel:
        if name not in self._channels:
            self._channels[name] = Channel(name, self._state_file, self._context, self._on_removed)
            self._running[name] = self._tasks.create_task(self._channels[name].run())
        return self._channels[name]

    async def resume(self, scan: Callable[[Store], Awaitable[None]]) -> list[Target]:
        """Opens those that are on disk, and returns their targets."""
        state_file = self._state_file
        targeted = (name for name, state in state_file.channels.items() if state.assignment and not state.is_removed)
        channels = [self.open(name) for name in sorted({*targeted, *stored_channels(state_file.folder)})]
        for channel in channels:
            if not channel.is_removed:
                await scan(channel.store)
            if (models := channel.store.models) and models[0].round > channel.round:  # The state folder was lost.
                state_file.trust.marks[channel.name] = Mark(models[0].round)
        for channel in channels:
            channel.replace_transfer()  # A removal goes on even if its key has been retired since.
        return [target for channel in channels if (target := state_file.stored_target(channel.name))]

    def _on_removed(self, channel: Channel) -> None:
        del self._channels[channel.name]
        self._running.pop(channel.name).cancel()
        self._state_file.end_channel(channel.name, self._channels)
        self.report_if_ended(channel.name)

    def report_if_ended(self, name: str) -> None:
        if name not in self._channels and (target := self._state_file.stored_target(name)):
            self._ended[name] = Position(name, target.config.round, target.place.revision, proof=target.assignment)
            self._context.emit(Changed.STATUS)

    def forget_ended(self) -> None:
        self._ended.clear()

    # For the relay

    def find_offer(self, place: Place) -> Offer | Unavailable:
        if channel := self.get(place.channel):
            return channel.offer(place.round)
        is_ahead = place.round > self._state_file.trust.mark(place.channel).round
        return Unavailable.NOT_YET if is_ahead else Unavailable.GONE

    def find_base(self, sha256: bytes) -> Source | None:
        model = next(filter(None, (channel.store.find(sha256) for channel in self)), None)
        return OnDisk(model.path) if model else None

    # For a status

    def report_interval(self) -> float | None:
        return min(filter(None, (channel.report_interval for channel in self)), default=None)

    def _newest_first(self) -> list[Channel]:
        return sorted(self, key=lambda channel: -channel.round)[:MAX_LISTED_CHANNELS]

    def held(self) -> tuple[Held, ...]:
        return tuple(held for channel in self._newest_first() for held in channel.held())

    def command_trouble(self) -> str:
        troubles = (self._state_file.channel(channel.name).command_trouble for channel in self._newest_first())
        return next(filter(None, troubles), "")

    def positions(self, *, only_under_way: bool, with_proof: bool) -> tuple[Position, ...]:
        every = list(self._ended.values())
        for channel in self._newest_first():
            if channel.report_interval or not only_under_way:
                every.append(replace(channel.position(), proof=channel.target.assignment if channel.target else None))
        proofs = fitting(position.proof for position in every if position.proof and with_proof)
        return tuple(
            each if each.proof in proofs else replace(each, proof=None) for each in every[:MAX_LISTED_CHANNELS]
        )
