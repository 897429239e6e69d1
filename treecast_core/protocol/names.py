"""Device ids, file names and topics."""

import re
from dataclasses import dataclass

from treecast_core.errors import UsageError

ROOT = "coordinator"
BROKER = "broker"
DEFAULT_CHANNEL = "default"
BROKER_TLS_NAME = "broker.treecast.invalid"  # A name of its own lets the broker's address change.
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z"
MAX_FILE_NAME_BYTES = 255
# What a device keeps beside a model, so no model can have these names.
MANIFEST_FILE, METADATA_FILE = ".treecast-manifest", ".treecast-metadata"

BROKER_PORT = 8883
RELAY_PORT = 7400
JOIN_PORT = 7401
METRICS_PORT = 9740


def check_name(name: str, what: str) -> str:
    """Names end up in topics, paths and certificates, so they take only what is plain text in all three."""
    if not re.match(NAME_PATTERN, name):
        raise UsageError(
            f"{name[:80]!r} is not a valid {what}. Use 1 to 63 ASCII letters, digits, '-', '_' or '.', "
            "starting with a letter or a digit."
        )
    return name


def check_device_id(device: str) -> str:
    if check_name(device, "device id").lower() in (ROOT, BROKER):
        raise UsageError(f"The id {device!r} is reserved. Choose another one.")
    return device


def check_channel(channel: object) -> str:
    if not isinstance(channel, str):
        raise UsageError(f"A channel is named by text, not by {type(channel).__name__}.")
    return check_name(channel, "channel name")


def is_file_name(name: str) -> bool:
    unusable = re.search(r"[/\x00-\x1f\x7f-\x9f\ud800-\udfff]", name) or name in ("", ".", "..")
    return not unusable and len(name.encode()) <= MAX_FILE_NAME_BYTES


@dataclass(frozen=True)
class Topics:
    fleet: str

    @property
    def key(self) -> str:
        return f"treecast/{self.fleet}/key"

    def config(self, device: str) -> str:
        return self._of(device, "config")

    def status(self, device: str) -> str:
        return self._of(device, "status")

    def errors(self, device: str) -> str:
        return self._of(device, "errors")

    def _of(self, device: str, subject: str) -> str:
        return f"treecast/{self.fleet}/devices/{device}/{subject}"

    @staticmethod
    def device_of(topic: str) -> str:
        return topic.rpartition("/")[0].rpartition("/")[2]
