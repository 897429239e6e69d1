"""The fleet's certificate authority. Nothing that it signs depends on a clock: devices may think it is 1970."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from coordinator.settings import credentials
from treecast_core.errors import UsageError
from treecast_core.protocol.names import BROKER, BROKER_TLS_NAME, ROOT
from treecast_core.system import keys
from treecast_core.system.files import write_atomically

DAWN = datetime(1970, 1, 1, tzinfo=UTC)
NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280's "no well-defined expiration date".
REVOCATION_FILE = "revoked.crl"


class Authority:
    def __init__(self, folder: Path) -> None:
        self._files = credentials(folder, "ca")
        try:
            self._key = keys.key_from_pem(self._files.key.read_bytes())
            self._certificate = x509.load_pem_x509_certificate(self._files.certificate.read_bytes())
        except ValueError:
            raise UsageError(f"The authority's files in {self._files.folder} are damaged. Restore a backup.") from None

    @staticmethod
    def create(folder: Path, fleet: str, host: str) -> None:
        files, key = credentials(folder, "ca"), keys.new_key()
        files.folder.mkdir(mode=0o700)
        name = _name(f"treecast {fleet}"[:64])
        certificate = _draft(name, name, key.public_key(), key, is_authority=True).sign(key, hashes.SHA256())
        write_atomically(files.key, keys.key_to_pem(key))
        write_atomically(files.certificate, certificate.public_bytes(Encoding.PEM))
        authority = Authority(folder)
        for owner, names in ((ROOT, []), (BROKER, [x509.DNSName(BROKER_TLS_NAME), _alternative_name(host)])):
            key = keys.new_key()
            write_atomically(credentials(folder, owner).key, keys.key_to_pem(key))
            write_atomically(
                credentials(folder, owner).certificate, pem(authority.issue(owner, key.public_key(), names))
            )
        authority.write_revocations([])

    @property
    def certificate_pem(self) -> bytes:
        return self._certificate.public_bytes(Encoding.PEM)

    def issue(self, owner: str, key: ec.EllipticCurvePublicKey, names: Iterable[x509.GeneralName] = ()) -> bytes:
        """A DER certificate. A device's has no DNS name, so it can never pass for a broker."""
        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        alternatives = list(names) or [x509.UniformResourceIdentifier(f"treecast:{owner}")]
        draft = _draft(_name(owner), self._certificate.subject, key, self._key, is_authority=False)
        draft = draft.add_extension(uses, False).add_extension(x509.SubjectAlternativeName(alternatives), False)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(Encoding.DER)

    def write_revocations(self, certificates: Iterable[bytes]) -> None:
        entries = [
            x509.RevokedCertificateBuilder(x509.load_der_x509_certificate(der).serial_number, DAWN).build()
            for der in certificates
        ]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = x509.CertificateRevocationListBuilder(self._certificate.subject, DAWN, NEVER, [], entries)
        signed = draft.add_extension(issuer, False).sign(self._key, hashes.SHA256())
        write_atomically(self._files.folder / REVOCATION_FILE, signed.public_bytes(Encoding.PEM))


def self_signed(owner: str, key: keys.Key) -> bytes:
    draft = _draft(_name(owner), _name(owner), key.public_key(), key, is_authority=False)
    return draft.sign(key, hashes.SHA256()).public_bytes(Encoding.DER)


def pem(der: bytes) -> bytes:
    return x509.load_der_x509_certificate(der).public_bytes(Encoding.PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, signer: keys.Key, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), DAWN, NEVER)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )
