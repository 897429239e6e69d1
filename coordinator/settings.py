"""coordinator.yaml, and the names of the other files in the coordinator's folder."""

from pathlib import Path
from typing import Literal

from coordinator.client import is_remote
from treecast_core.errors import UsageError
from treecast_core.protocol.names import JOIN_PORT, METRICS_PORT, RELAY_PORT, ROOT, check_name
from treecast_core.system import settings
from treecast_core.system.files import COORDINATOR
from treecast_core.system.settings import BrokerSettings, Mbit, PortOrOff, Settings, check_host
from treecast_core.system.tls import Credentials

SETTINGS_FILE = COORDINATOR.settings_file


class CoordinatorSettings(Settings, frozen=True, kw_only=True):
    format: Literal["1"] = "1"
    fleet: str
    host: str
    port: PortOrOff = 0  # For everything. Devices that are enrolled from then on use only this one.
    relay_port: PortOrOff = RELAY_PORT
    join_port: PortOrOff = JOIN_PORT
    metrics_host: str = "127.0.0.1"
    metrics_port: PortOrOff = METRICS_PORT
    upload_limit_mbit: Mbit | None = None
    broker: BrokerSettings = BrokerSettings()
    device_username: str = ""
    device_password: str = ""

    def __post_init__(self) -> None:
        check_name(self.fleet, "fleet name")
        check_host(self.host, "host")
        check_host(self.metrics_host, "metrics_host")
        if not (self.port or self.relay_port):
            raise UsageError("port and relay_port are both 0. Give devices one of them.")
        ports = [
            self.port,
            self.relay_port,
            self.own_join_port,
            self.metrics_port,
            0 if self.broker.hosts else self.broker.port,
        ]
        for port in ports:
            if port and ports.count(port) > 1:
                raise UsageError(f"port {port} is given twice. Give each service a port of its own.")

    @property
    def own_join_port(self) -> int:
        return 0 if self.join_port == self.port else self.join_port

    @property
    def device_port(self) -> int:
        """Where devices and operators reach `serve`."""
        return self.port or self.relay_port


def load(folder: Path) -> CoordinatorSettings:
    if is_remote(folder):
        raise UsageError(f"{folder} is an operator's folder, which cannot do this. Run it on the server.")
    advice = "Give the coordinator's folder with --dir, or make one with `treecast init --host HOST`."
    return settings.load(folder / SETTINGS_FILE, CoordinatorSettings, advice)


def credentials(folder: Path, name: str = ROOT) -> Credentials:
    return Credentials(folder, folder / "keys", name)
