"""The one gate between bytes from the network and what a device believes. No I/O and no clock."""

from dataclasses import dataclass, field
from enum import Enum
from hashlib import sha256

# With libsodium a running agent needs no `cryptography`, which saves it 5 MiB, and it verifies twice as fast.
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import (
    MAX_REVOKED,
    Assignment,
    Bulletin,
    Introduction,
    KeyMessage,
    Peer,
    Place,
    RoundConfig,
    Signed,
    decode,
)


class Label(Enum):
    """Signed along with a payload, so that one type can't pass for another."""

    CONFIG = b"treecast round config\0"
    PLACE = b"treecast place\0"
    BULLETIN = b"treecast bulletin\0"
    INTRODUCTION = b"treecast introduction\0"
    KEY = b"treecast next key\0"


class Stale(Untrusted):
    """Properly signed, but older than what the device has accepted."""

    def __init__(self, channel: str, why: str) -> None:
        super().__init__(why)
        self.channel = channel


def sign(key: SigningKey, label: Label, payload: bytes) -> Signed:
    return Signed(payload, key.sign(label.value + payload).signature)


def verified(key: bytes, label: Label, signed: Signed) -> bytes:
    try:
        VerifyKey(key).verify(label.value + signed.payload, signed.signature)
    except CryptoError:
        raise Untrusted(f"the {label.name.lower()} is not signed by the fleet's key") from None
    return signed.payload


@dataclass(frozen=True)
class Target:
    """An assignment whose signatures hold."""

    assignment: Assignment
    config: RoundConfig
    place: Place


def open_assignment(key: bytes, assignment: Assignment) -> Target:
    config = decode(verified(key, Label.CONFIG, assignment.config), RoundConfig)
    place = decode(verified(key, Label.PLACE, assignment.place), Place)
    if place.config_sha256 != sha256(assignment.config.payload).digest():
        raise Untrusted("the place belongs to another round")
    return Target(assignment, config, place)


def key_digest(key_message: bytes) -> bytes:
    return sha256(key_message).digest()[:4]


@dataclass(frozen=True, slots=True)
class Mark:
    """The latest assignment that a device has accepted in one channel."""

    round: int = 0
    revision: int = 0
    config_sha256: bytes = b""


@dataclass
class Trust:
    """What one host has pinned. Keys, rounds and revisions only move forward."""

    fleet: str
    certificate: bytes
    key: bytes
    generation: int = 0  # Rotations followed since enrolment.
    marks: dict[str, Mark] = field(default_factory=dict)  # By channel.
    revoked: dict[bytes, None] = field(default_factory=dict)  # A set that keeps its order.
    key_digest: bytes = b""

    def accept_keys(self, payload: bytes) -> Bulletin:
        message = decode(payload, KeyMessage)
        chain = [message.first_key, *(successor.payload for successor in message.successors)]
        if self.key not in chain:
            raise Untrusted("the published key neither is the pinned key nor follows from it")
        key, steps = self.key, message.successors[chain.index(self.key) :]
        for successor in steps:
            key = verified(key, Label.KEY, successor)
        bulletin = decode(verified(key, Label.BULLETIN, message.bulletin), Bulletin)
        if bulletin.fleet != self.fleet:
            raise Untrusted("the key message is for another fleet")
        self.key, self.generation = key, self.generation + len(steps)
        # A union, so that replaying an old bulletin takes back no revocation.
        self.revoked = dict.fromkeys([*self.revoked, *bulletin.revoked][-2 * MAX_REVOKED :])
        self.key_digest = key_digest(payload)
        return bulletin

    def mark(self, channel: str) -> Mark:
        return self.marks.get(channel, Mark())

    def accept_assignment(self, assignment: Assignment) -> Target:
        target = open_assignment(self.key, assignment)
        config, place, mark = target.config, target.place, self.mark(target.config.channel)
        if config.fleet != self.fleet or place.certificate != self.certificate:
            raise Untrusted("the config is for another fleet or another certificate")
        if (config.round, place.revision) < (mark.round, mark.revision):
            raise Stale(
                config.channel,
                f"round {config.round}.{place.revision} is older than round {mark.round}.{mark.revision}",
            )
        if config.round == mark.round and mark.config_sha256 not in (b"", place.config_sha256):
            raise Stale(config.channel, f"round {config.round} was already used for another config")
        self.marks[config.channel] = Mark(config.round, place.revision, place.config_sha256)
        return target

    def accept_introduction(self, signed: Signed) -> Peer:
        introduction = decode(verified(self.key, Label.INTRODUCTION, signed), Introduction)
        if introduction.certificate != self.certificate:
            raise Untrusted("the introduction is for another certificate")
        return introduction.peer

    def is_revoked(self, certificate: bytes) -> bool:
        return certificate in self.revoked

    def check_ticket(self, ticket: Signed, certificate: bytes) -> Place:
        """The place that lets the holder of `certificate` fetch a round."""
        place = decode(verified(self.key, Label.PLACE, ticket), Place)
        if place.certificate != certificate or self.is_revoked(certificate) or place.cancelled:
            raise Untrusted("the place is not this peer's, or is no longer valid")
        return place
