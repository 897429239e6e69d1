"""What a relay tells the program that it runs in: the coordinator, or an agent."""

from dataclasses import dataclass

from treecast_core.protocol.messages import Kind


@dataclass(frozen=True)
class Fault:
    """Something went wrong that the coordinator should hear of."""

    round: int
    kind: Kind
    detail: str
    sender: str | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class BaseSuspected:
    """A difference from this model did not work, so the model may be damaged."""

    sha256: bytes


@dataclass(frozen=True)
class ChunkDamaged:
    """A verified chunk has changed on disk, or could not be read."""

    round: int
    index: int
    error: OSError | None = None


@dataclass(frozen=True)
class RelayStalled:
    """A child of the root has stopped passing its first copies on."""

    round: int
    peer: str


@dataclass(frozen=True)
class ParentFellSilent:
    """The coordinator should hear of it before the next report is due."""


@dataclass(frozen=True)
class Knocking:
    """We are dialling a peer through its router, and it must be asked to dial us too."""

    peer: str


@dataclass(frozen=True)
class Punched:
    peer: str
    ip_version: int  # 0 if it failed.


RelayEvent = Fault | BaseSuspected | ChunkDamaged | RelayStalled | ParentFellSilent | Knocking | Punched
