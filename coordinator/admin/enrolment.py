"""Lets devices into the fleet, changes what is said of them, and shuts them out."""

import difflib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from pathlib import Path

import msgspec
import yaml
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from coordinator import settings
from coordinator.admin.authority import Authority, pem
from coordinator.admin.signer import Signer
from coordinator.records import Enrolment
from coordinator.registry import Registry, TokenRecord
from treecast_core.errors import TreecastError, UsageError
from treecast_core.protocol.joining import Bundle, JoinRequest, Token
from treecast_core.protocol.names import check_device_id, check_name
from treecast_core.system import keys
from treecast_core.system.bundle import BROKER_AUTHORITY_FILE, SETTINGS_FILE, write_bundle, write_key

MAX_DEVICES = 100_000


class IdTaken(TreecastError):
    """A device with a good token wants an id that another key has."""


def unknown_device(device: str, known: Iterable[str]) -> UsageError:
    check_device_id(device)
    near = difflib.get_close_matches(device, list(known)[:5000], n=1)
    advice = (
        f"Did you mean {near[0]!r}?" if near else "`treecast status` lists them, and `treecast operator` operators."
    )
    return UsageError(f"No device {device!r} is enrolled. {advice}")


def describe(site: str | None, metered: bool, labels: Sequence[str]) -> Enrolment:
    """An enrolment that lacks only its certificate."""
    names = sorted({check_name(label, "label") for label in labels})
    return Enrolment(b"", check_name(site, "site name") if site else "", metered, names)


class Admin:
    def __init__(self, folder: Path) -> None:
        self._folder, self._settings = folder, settings.load(folder)
        self._authority, self._registry = Authority(folder), Registry(folder)

    def close(self) -> None:
        self._registry.close()

    def enroll(self, devices: Sequence[str], out: Path, description: Enrolment, *, replace: bool = False) -> None:
        """All of them or none. A replaced device keeps what was said of it, unless `description` says otherwise."""
        with self._registry.transaction():
            known = {check_device_id(device): self._registry.enrolment(device) for device in devices}
            for device, before in known.items():
                if before and not replace:
                    raise UsageError(f"{device!r} is already enrolled. Add --replace to revoke its old certificate.")
                if not before and (out / device / SETTINGS_FILE).exists() and not replace:
                    raise UsageError(f"{out / device} already holds a device. Use another --out, or add --replace.")
            signing_key = Signer.load(self._folder).public_key
            for device, before in known.items():
                key, old = keys.new_key(), before or description
                enrolment = Enrolment(
                    self._authority.issue(device, key.public_key()),
                    description.site or old.site,
                    description.metered or old.metered,
                    description.labels or old.labels,
                )
                write_key(out / device, keys.key_to_pem(key))
                write_bundle(out / device, self._bundle(device, enrolment.certificate, signing_key))
                self._registry.set_enrolment(device, enrolment)
            self._revoke([before.certificate for before in known.values() if before])

    def _bundle(self, device: str, certificate: bytes, signing_key: bytes) -> Bundle:
        chosen, ca_file = self._settings, self._settings.broker.ca_file
        broker = msgspec.structs.replace(
            chosen.broker,
            port=chosen.broker.port if chosen.broker.hosts else chosen.port or chosen.broker.port,
            ca_file=BROKER_AUTHORITY_FILE if ca_file else "",
            username=chosen.device_username.replace("{id}", device),  # Never the coordinator's own.
            password=chosen.device_password,
        )
        text = {
            "format": 1,
            "id": device,
            "fleet": chosen.fleet,
            "signing_key": signing_key.hex(),
            "coordinator": chosen.host,
            "coordinator_port": chosen.device_port,
            "broker": {key: value for key, value in msgspec.structs.asdict(broker).items() if value},
        }
        broker_authority = (self._folder / ca_file).read_bytes() if ca_file else b""
        return Bundle(
            yaml.safe_dump(text, sort_keys=False), pem(certificate), self._authority.certificate_pem, broker_authority
        )

    def change(self, devices: Sequence[str], edit: Callable[[Enrolment], None]) -> None:
        with self._registry.transaction():
            for device in devices:
                edit(enrolment := self._known(device))
                self._registry.set_enrolment(device, enrolment)

    def is_enrolled(self, device: str) -> bool:
        return self._registry.enrolment(device) is not None

    def _known(self, device: str) -> Enrolment:
        if not (enrolment := self._registry.enrolment(check_device_id(device))):
            raise unknown_device(device, self._registry.enrolments())
        return enrolment

    def revoke(self, devices: Sequence[str]) -> None:
        with self._registry.transaction():
            enrolments = {device: self._known(device) for device in devices}
            for device, enrolment in enrolments.items():
                self._registry.set_enrolment(device, msgspec.structs.replace(enrolment, revoked=True))
            self._revoke([enrolment.certificate for enrolment in enrolments.values()])

    def forget(self, devices: Sequence[str]) -> None:
        with self._registry.transaction():
            self._revoke([self._known(device).certificate for device in devices])
            for device in devices:
                self._registry.remove_device(device)

    def _revoke(self, certificates: list[bytes]) -> None:
        for certificate in certificates:
            self._registry.add_revocation(certificate)
        if certificates:
            self._authority.write_revocations(self._registry.revocations())

    def rotate_key(self) -> None:
        with self._registry.transaction():  # As a lock: two rotations at once would fork the chain.
            Signer.load(self._folder).rotated().save(self._folder)

    def new_token(self, seconds: float, description: Enrolment) -> tuple[str, Token]:
        if not self._settings.join_port:
            raise UsageError(f"Joining is off. Set join_port in {self._folder / settings.SETTINGS_FILE}.")
        secret = os.urandom(16)
        self._registry.add_token(
            TokenRecord(token_id(secret), sha256(secret).digest(), time.time() + seconds, description)
        )
        pin = settings.credentials(self._folder).fingerprint()
        return token_id(secret), Token(
            self._settings.host, self._settings.port or self._settings.join_port, pin, secret
        )

    def tokens(self) -> list[TokenRecord]:
        return [token for token in self._registry.tokens() if token.expires > time.time()]

    def withdraw_token(self, token_or_id: str) -> None:
        wanted = token_id(Token.parse(token_or_id).secret) if len(token_or_id) > 32 else token_or_id
        if not self._registry.remove_token(wanted):
            raise UsageError("There is no such token. `treecast token --list` shows those in force.")

    def admit(self, request: JoinRequest) -> Bundle:
        """Answers a device that joins over the network."""
        token = next((token for token in self.tokens() if token.digest == sha256(request.secret).digest()), None)
        if not token:
            raise TreecastError("The token has expired or was withdrawn. Make a new one with `treecast token`.")
        device, key = check_device_id(request.device), _proven_key(request.signing_request)
        with self._registry.transaction():
            enrolment = self._registry.enrolment(device)
            if not enrolment:
                if self._registry.device_count() >= MAX_DEVICES:
                    raise TreecastError(f"The fleet is full: it has {MAX_DEVICES} devices.")
                enrolment = msgspec.structs.replace(token.enrolment, certificate=self._authority.issue(device, key))
                self._registry.set_enrolment(device, enrolment)
            elif enrolment.revoked or x509.load_der_x509_certificate(enrolment.certificate).public_key() != key:
                raise IdTaken(
                    f"The id {device!r} is taken. If this device was flashed anew, run `treecast forget {device}` "
                    "on the server. Otherwise join with another --id."
                )
        return self._bundle(device, enrolment.certificate, Signer.load(self._folder).public_key)


def token_id(secret: bytes) -> str:
    return sha256(secret).hexdigest()[:8]


def _proven_key(signing_request: bytes) -> ec.EllipticCurvePublicKey:
    try:
        request = x509.load_der_x509_csr(signing_request)
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise TreecastError("The device's key is not a P-256 key that it can prove to own.")
