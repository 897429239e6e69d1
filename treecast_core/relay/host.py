"""What a relay needs of the program that it runs in: the coordinator's root, or an agent."""

from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from treecast_core.protocol.messages import Addresses, Flow, Kind
from treecast_core.protocol.trust import Trust
from treecast_core.relay.content.share import Share


class Absent(Enum):
    NOT_YET = auto()
    GONE = auto()


class Host(Protocol):
    trust: Trust

    def share_for(self, round_number: int) -> Share | Absent: ...

    def base_path(self, sha256: bytes) -> Path | None: ...

    def doubt_base(self, sha256: bytes) -> None:
        """A difference from this model did not work, so it may be damaged."""

    def on_rot(self, share: Share, index: int, error: OSError | None) -> None:
        """A verified chunk has changed on disk, or cannot be read."""

    def on_probed(self, flow: Flow) -> None: ...


class ReceivingHost(Host, Protocol):
    def report(self, kind: Kind, chunk: int | None = None, sender: str | None = None, detail: str = "") -> None: ...

    def root_addresses(self) -> Addresses: ...
