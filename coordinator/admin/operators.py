"""Operators: other machines that may publish and look. Each is a certificate in `keys/operators`, signed by itself.

The fleet's authority has no part in it, so no broker or device takes an operator for a device.
"""

import os
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from coordinator import settings
from coordinator.admin.authority import pem, self_signed
from coordinator.client import OPERATOR_FILE, remote
from treecast_core.errors import UsageError
from treecast_core.protocol.names import check_name
from treecast_core.system import keys
from treecast_core.system.files import make_folder, set_owner, sync, write_atomically
from treecast_core.system.settings import dump


def _home(folder: Path) -> Path:
    return settings.credentials(folder).folder / "operators"


def certificates(folder: Path) -> dict[str, bytes]:
    """A damaged one is empty. It matches nobody, and can be revoked."""
    found = {}
    for path in sorted(_home(folder).glob("*.crt")):
        found[path.stem] = b""
        with suppress(ValueError, FileNotFoundError):
            found[path.stem] = x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(Encoding.DER)
    return found


def add(folder: Path, name: str, out: Path) -> None:
    chosen, files = settings.load(folder), remote.credentials(out)
    if check_name(name, "operator name") in certificates(folder):
        raise UsageError(
            f"{name!r} is already an operator. Run `treecast revoke {name}` first, or choose another name."
        )
    if out.exists() and os.listdir(out):
        raise UsageError(f"{out} is not empty. Give a new folder.")
    authority, key = settings.credentials(folder).authority.read_bytes(), keys.new_key()
    certificate, owner = pem(self_signed(name, key)), _home(folder).parent.stat()
    for each in (out, files.folder, _home(folder)):
        make_folder(each, 0o700)
    set_owner(_home(folder), owner.st_uid, owner.st_gid)
    write_atomically(files.key, keys.key_to_pem(key))
    write_atomically(files.certificate, certificate)
    write_atomically(files.authority, authority)
    write_atomically(_home(folder) / f"{name}.crt", certificate)
    address = remote.OperatorSettings(coordinator=chosen.host, coordinator_port=chosen.device_port)
    write_atomically(out / OPERATOR_FILE, dump(address).encode())


def revoke(folder: Path, names: list[str]) -> None:
    for name in names:
        (_home(folder) / f"{name}.crt").unlink()
        sync(_home(folder))
