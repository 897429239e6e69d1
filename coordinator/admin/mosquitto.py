"""Finds Mosquitto and writes its files."""

import logging
import os
import shutil
from hashlib import sha256
from pathlib import Path
from string import Template

from coordinator.settings import CoordinatorSettings
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import MAX_MESSAGE_BYTES
from treecast_core.system.files import template, write_atomically

log = logging.getLogger(__name__)

CONFIG_FILE = "mosquitto.conf"
ACL_FILE = "mosquitto.acl"
HEADER = "# treecast keeps this file in step with coordinator.yaml, until you edit it. Checksum: "


def find_program() -> str:
    if program := shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin"):
        return program
    raise TreecastError(
        "Mosquitto is not installed. On Debian or Ubuntu: `sudo apt install mosquitto`. "
        "For other systems see https://mosquitto.org/download/."
    )


def write_files(folder: Path, settings: CoordinatorSettings, final_folder: Path | None = None) -> None:
    values = {"folder": final_folder or folder, "port": settings.broker.port, "fleet": settings.fleet}
    for name in (CONFIG_FILE, ACL_FILE):
        body = Template(template(f"mosquitto/{name}")).substitute(values, packet_bytes=2 * MAX_MESSAGE_BYTES).encode()
        path = folder / name
        found = path.read_bytes() if path.exists() else _stamped(b"")
        if found != _stamped(found.partition(b"\n")[2]):
            log.warning("%s was edited, so it is used as it is. Delete it to have it written again", path)
        elif found != _stamped(body):
            write_atomically(path, _stamped(body))


def _stamped(body: bytes) -> bytes:
    return f"{HEADER}{sha256(body).hexdigest()[:16]}\n".encode() + body
