"""What the coordinator knows of one device in each channel: its target, its models, and how far it has come."""

from msgspec.structs import replace

from coordinator.records import ChannelFacts, Facts
from treecast_core.errors import printable
from treecast_core.protocol.messages import MAX_CHANNELS, Held, Place, Position, Status

REMEMBERED_MODELS = 4


class DeviceChannels:
    """It owns `channels` and `held` in the device's facts."""

    __slots__ = ("_facts", "_held", "_positions")

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._held: dict[str, list[Held]]
        self._positions: dict[str, Position] = {}
        self._index_held()

    def _index_held(self) -> None:
        self._held = {}
        for held in self._facts.held:
            self._held.setdefault(held.channel, []).append(held)

    def hear(self, status: Status) -> None:
        if not status.is_partial:
            self._facts.held, self._positions = status.held, {}
            self._index_held()
        for position in status.positions:
            if position.channel in self._facts.channels:
                self._positions[position.channel] = replace(position, proof=None) if position.proof else position

    def target(self, channel: str) -> int:
        return known.target if (known := self._facts.channels.get(channel)) else 0

    @property
    def targets(self) -> list[int]:
        return [known.target for known in self._facts.channels.values()]

    def is_leaving(self, channel: str) -> bool:
        return channel in self._facts.channels and self._facts.channels[channel].is_removed

    @property
    def names(self) -> list[str]:
        """Without those that it is leaving."""
        return [channel for channel, known in self._facts.channels.items() if not known.is_removed]

    def has_room_for(self, channel: str) -> bool:
        return len(self._facts.channels) < MAX_CHANNELS or len({channel, *self.names}) <= MAX_CHANNELS

    def held(self, channel: str) -> list[Held]:
        return self._held.get(channel, [])

    def bases(self, channel: str) -> list[bytes]:
        """A difference reveals its base, so what it claims to hold counts only if it was published to it."""
        known = self._facts.channels.get(channel)
        return [held.sha256 for held in self.held(channel) if held.sha256 in known.published] if known else []

    def can_serve(self, channel: str, sha256: bytes) -> bool:
        """Whether it has these bytes, if only on trial."""
        if (position := self._position(channel)) and position.is_on_trial:
            return self._facts.channels[channel].published[:1] == [sha256]
        return any(held.sha256 == sha256 for held in self.held(channel))

    def holds_target(self, channel: str) -> bool:
        """Whether it holds the model of its target now, and is to keep it."""
        target = self.target(channel)
        return any(held.round == target for held in self.held(channel)) and not self.is_leaving(channel)

    def _position(self, channel: str) -> Position | None:
        """Only if it is about its target."""
        position = self._positions.get(channel)
        return position if position and position.round == self.target(channel) != 0 else None

    def failure(self, channel: str) -> str:
        return printable(position.failure) if (position := self._position(channel)) else ""

    def has_failed(self, channel: str) -> bool:
        """It cannot get or store the model. One that only refuses it still relays."""
        position = self._position(channel)
        return position is not None and bool(position.failure) and not position.is_on_trial

    def is_trying(self, channel: str) -> bool:
        position = self._position(channel)
        return position is not None and position.is_on_trial and not position.failure

    def has_confirmed(self, place: Place) -> bool:
        position = self._positions.get(place.channel)
        return position is not None and (position.round, position.revision) == (place.round, place.revision)

    def set_target(self, channel: str, number: int, sha256: bytes, *, missed_last: bool) -> None:
        before = self._facts.channels.get(channel, ChannelFacts(0))
        published = list(dict.fromkeys([sha256, *self.bases(channel), *before.published]))[:REMEMBERED_MODELS]
        self._facts.channels[channel] = ChannelFacts(number, published, before.missed + missed_last, before.removed_at)

    def start_leaving(self, channel: str) -> None:
        self._facts.channels[channel] = ChannelFacts(self.target(channel), removed_at=self.target(channel))

    def clear_target(self, channel: str) -> None:
        del self._facts.channels[channel]
        self._positions.pop(channel, None)

    def note_reply(self, channel: str, number: int) -> None:
        if self.target(channel) == number:
            self._facts.channels[channel].replied = True

    def note_delivery(self, channel: str) -> None:
        if known := self._facts.channels.get(channel):
            known.missed = 0
