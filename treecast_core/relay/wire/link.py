"""A connection to one authenticated peer, whoever dialled it. Frames go both ways."""

from abc import ABC, abstractmethod
from typing import Protocol

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Peer
from treecast_core.relay.wire.frames import Frame, FrameReader, pack
from treecast_core.system.daemon import now


class LinkEvents(Protocol):
    def on_open(self, link: "Link") -> None: ...

    def on_frame(self, link: "Link", frame: Frame) -> None: ...

    def on_drained(self, link: "Link") -> None: ...

    def on_close(self, link: "Link", offence: str) -> None: ...


class Link(ABC):
    def __init__(self, events: LinkEvents, peer: str, certificate: bytes, round_trip: float, *, dialled: bool) -> None:
        self.events, self.peer, self.certificate, self.dialled = events, peer, certificate, dialled
        self.remote = ("", 0)
        self.round_trip = round_trip
        self.last_heard = self.last_sent = now()
        self.reader = FrameReader()
        self.is_compatible = True  # A peer that speaks another protocol version may only ask for a checkup.
        self.closed = False

    @property
    @abstractmethod
    def blocked(self) -> bool:
        """Whether bytes are waiting for the network. `on_drained` follows."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def unacknowledged(self) -> int:
        """Bytes that were written, and that the far end has yet to acknowledge."""

    @abstractmethod
    def recent_round_trip(self) -> float:
        """With the queues that are on the path now."""

    @abstractmethod
    def wake_after(self, size: int) -> None:
        """Lets this many bytes gather before they are read. 0 reads each packet as it comes."""

    @abstractmethod
    def _release(self) -> None: ...

    def send(self, frame: Frame) -> None:
        if not self.closed:
            self.write(pack(frame))

    def received(self, data: bytes) -> None:
        try:
            for frame in self.reader.feed(data):
                if not self.closed:
                    self.events.on_frame(self, frame)
        except Untrusted as offence:
            self.close(str(offence))

    def close(self, offence: str = "") -> None:
        if not self.closed:
            self.closed = True
            self._release()
            self.events.on_close(self, offence)


class Transport(Protocol):
    port: int

    async def serve(self, events: LinkEvents) -> None: ...

    async def dial(self, events: LinkEvents, peer: Peer, ip_version: int = 0) -> Link:
        """Raises OSError if no address leads to that peer. To punch, it dials from its listening port."""
