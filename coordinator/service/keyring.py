"""The signing key and the revocations, as the running coordinator knows them."""

from coordinator.admin.signer import Signer
from treecast_core.protocol.messages import MAX_REVOKED
from treecast_core.protocol.trust import Trust
from treecast_core.system.tls import fingerprint


class Keyring:
    def __init__(self, fleet: str, signer: Signer, revocations: dict[bytes, int]) -> None:
        self.trust = Trust(fleet, b"", signer.public_key)  # The root checks tickets as any relay does.
        self.update(signer, revocations)

    def update(self, signer: Signer, revocations: dict[bytes, int]) -> None:
        """`revocations` gives each certificate with the last round in which it may have had a place."""
        self.signer = signer
        self._last_rounds = {fingerprint(der): last_round for der, last_round in revocations.items()}
        self.trust.key = signer.public_key
        self.trust.revoked = dict.fromkeys(self._last_rounds)

    @property
    def revocation_count(self) -> int:
        return len(self._last_rounds)

    def revoked_since(self, round_number: int) -> tuple[bytes, ...]:
        """The revoked certificates that may have a place in this round or a later one."""
        found = [certificate for certificate, last_round in self._last_rounds.items() if last_round >= round_number]
        return tuple(found[-MAX_REVOKED:])
