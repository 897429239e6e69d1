"""The files in a device's folder, as `enroll` and `join` write them."""

from pathlib import Path

from treecast_core.protocol.joining import Bundle
from treecast_core.system.files import AGENT, SHARED, make_folder, write_atomically
from treecast_core.system.tls import Credentials

SETTINGS_FILE = AGENT.settings_file
BROKER_AUTHORITY_FILE = "broker-ca.crt"


def device_credentials(folder: Path) -> Credentials:
    return Credentials(folder, folder, "device")


def write_key(folder: Path, pem: bytes) -> None:
    make_folder(folder)
    write_atomically(device_credentials(folder).key, pem)


def write_bundle(folder: Path, bundle: Bundle) -> None:
    credentials = device_credentials(folder)
    write_atomically(credentials.authority, bundle.authority, SHARED)
    write_atomically(credentials.certificate, bundle.certificate, SHARED)
    if bundle.broker_authority:
        write_atomically(folder / BROKER_AUTHORITY_FILE, bundle.broker_authority, SHARED)
    write_atomically(folder / SETTINGS_FILE, bundle.settings.encode())  # Last: it marks the folder as whole.
