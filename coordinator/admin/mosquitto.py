"""Finds Mosquitto and writes its files."""

import logging
import re
import subprocess
from hashlib import sha256
from pathlib import Path
from string import Template

from coordinator.settings import CoordinatorSettings
from treecast_core.errors import TreecastError
from treecast_core.protocol.messages import MAX_MESSAGE_BYTES
from treecast_core.system import programs
from treecast_core.system.files import template, write_atomically

log = logging.getLogger(__name__)

CONFIG_FILE = "mosquitto.conf"
ACL_FILE = "mosquitto.acl"
ACL_PLUGIN = "mosquitto_acl_file.so"
PLUGIN_FOLDERS = "lib*", "lib*/*", "lib/*/mosquitto"  # Below the prefix. Debian uses the last.
HEADER = "# treecast keeps this file in step with coordinator.yaml, until you edit it. Checksum: "


def find_program() -> str:
    if program := programs.find("mosquitto"):
        return program
    raise TreecastError(
        "Mosquitto is not installed. On Debian or Ubuntu: `sudo apt install mosquitto`. "
        "For other systems see https://mosquitto.org/download/."
    )


def _major_version(program: str) -> int:
    """0 if it does not tell. Starting it then shows what is wrong."""
    try:
        usage = subprocess.run([program, "-h"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    found = re.search(rb"version (\d+)\.", usage)
    return int(found[1]) if found else 0


def _acl_option() -> str:
    """Every Mosquitto 2 has `acl_file`, which needs no library. From 3.0 there is only the plugin."""
    program = programs.find("mosquitto")
    if not program or _major_version(program) < 3:
        return "acl_file"
    prefix = Path(program).resolve().parent.parent
    found = [path for folder in PLUGIN_FOLDERS for path in prefix.glob(f"{folder}/{ACL_PLUGIN}")]
    # Given a bare name, the loader searches for it. Mosquitto does not start if that fails.
    return f"global_plugin {min(found, default=ACL_PLUGIN)}\nplugin_opt_acl_file"


def write_files(folder: Path, settings: CoordinatorSettings, final_folder: Path | None = None) -> None:
    values = {
        "folder": final_folder or folder,
        # With one port only, `serve` passes the devices on.
        "port": settings.broker.port if settings.relay_port else f"{settings.broker.port} 127.0.0.1",
        "fleet": settings.fleet,
        "acl_option": _acl_option(),
    }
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
