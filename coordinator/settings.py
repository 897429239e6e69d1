"""coordinator.yaml, and the names of the other files in the coordinator's folder."""

from pathlib import Path
from typing import Literal

from treecast_core.errors import UsageError
from treecast_core.protocol.messages import Port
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
    relay_port: Port = RELAY_PORT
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
        ports = [self.relay_port, self.join_port, self.metrics_port, 0 if self.broker.hosts else self.broker.port]
        for port in ports:
            if port and ports.count(port) > 1:
                raise UsageError(f"port {port} is given twice. Give each service a port of its own.")


def load(folder: Path) -> CoordinatorSettings:
    advice = "Give the coordinator's folder with --dir, or make one with `treecast init --host HOST`."
    return settings.load(folder / SETTINGS_FILE, CoordinatorSettings, advice)


def credentials(folder: Path, name: str = ROOT) -> Credentials:
    return Credentials(folder, folder / "keys", name)
