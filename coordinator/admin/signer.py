"""The signing key, with the chain of keys that led to it. One file holds both, so a rotation is all or nothing."""

from pathlib import Path

from nacl.signing import SigningKey

from coordinator.settings import credentials
from treecast_core.errors import TreecastError, Untrusted, UsageError
from treecast_core.protocol.messages import MAX_KEYS, Bulletin, KeyMessage, Message, Signed, decode, encode
from treecast_core.protocol.trust import Label, sign
from treecast_core.system.files import write_atomically


class _Stored(Message, frozen=True):
    private_key: bytes
    first_key: bytes
    successors: tuple[Signed, ...]


class Signer:
    def __init__(self, stored: _Stored) -> None:
        self._stored, self._key = stored, SigningKey(stored.private_key)
        self.public_key = bytes(self._key.verify_key)

    @staticmethod
    def generate() -> "Signer":
        key = SigningKey.generate()
        return Signer(_Stored(bytes(key), bytes(key.verify_key), ()))

    @staticmethod
    def load(folder: Path) -> "Signer":
        try:
            return Signer(decode(_path(folder).read_bytes(), _Stored))
        except (Untrusted, ValueError):
            raise UsageError(f"{_path(folder)} is damaged. Restore it from a backup.") from None

    def save(self, folder: Path) -> None:
        write_atomically(_path(folder), encode(self._stored))

    def rotated(self) -> "Signer":
        if len(self._stored.successors) >= MAX_KEYS:
            raise TreecastError(f"This fleet has used all {MAX_KEYS} key rotations. Set up a new one.")
        fresh = Signer.generate()
        successors = (*self._stored.successors, sign(self._key, Label.KEY, fresh.public_key))
        return Signer(_Stored(fresh._stored.private_key, self._stored.first_key, successors))

    def sign(self, label: Label, payload: bytes) -> Signed:
        return sign(self._key, label, payload)

    def key_message(self, bulletin: Bulletin) -> bytes:
        signed = self.sign(Label.BULLETIN, encode(bulletin))
        return encode(KeyMessage(self._stored.first_key, self._stored.successors, signed))


def _path(folder: Path) -> Path:
    return credentials(folder, "signing").key
