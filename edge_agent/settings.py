"""agent.yaml."""

import ipaddress
import shlex
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from treecast_core.errors import UsageError
from treecast_core.protocol.messages import Address, Port
from treecast_core.protocol.names import RELAY_PORT, check_device_id, check_name
from treecast_core.system import settings
from treecast_core.system.bundle import SETTINGS_FILE
from treecast_core.system.proxy import Proxy
from treecast_core.system.settings import BrokerSettings, Mbit, Settings, check_host

MAX_KEPT_MODELS = 100

Hook = Literal["on_model", "accept_model"]


class AgentSettings(Settings, frozen=True, kw_only=True):
    format: Literal["1"] = "1"
    id: str
    fleet: str
    signing_key: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
    coordinator: str
    coordinator_port: Port = RELAY_PORT
    broker: BrokerSettings = BrokerSettings()
    relay_port: Port | None = None
    announce: str = ""
    proxy: str = ""
    upload_limit_mbit: Mbit | None = None
    download_limit_mbit: Mbit | None = None
    keep_models: Annotated[int, Meta(ge=1, le=MAX_KEPT_MODELS)] = 2
    on_model: str | list[str] = ""
    accept_model: str | list[str] = ""
    accept_timeout: Annotated[float, Meta(gt=0, le=86400)] = 300

    def __post_init__(self) -> None:
        check_device_id(self.id)
        check_name(self.fleet, "fleet name")
        check_host(self.coordinator, "coordinator")
        self.announced(RELAY_PORT)
        if self.proxy:
            Proxy.parse(self.proxy, "proxy")
        self.command("on_model")
        self.command("accept_model")

    def announced(self, relay_port: int) -> Address | None:
        if not self.announce:
            return None
        host, port = self.announce, str(relay_port)
        try:
            ipaddress.ip_address(host)
        except ValueError:
            if ":" in host and not host.endswith("]"):
                host, _, port = host.rpartition(":")
        if not (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536):
            raise UsageError(f"announce must be HOST or HOST:PORT, not {self.announce!r}.")
        check_host(host := host.strip("[]"), "announce")
        return host, int(port)

    def command(self, hook: Hook) -> list[str]:
        given: str | list[str] = getattr(self, hook)
        try:
            return shlex.split(given) if isinstance(given, str) else given
        except ValueError as error:
            raise UsageError(f"{hook} is not a command: {error}. Write it as a list of words.") from None


def load(folder: Path) -> AgentSettings:
    advice = "Give a folder that `treecast enroll` wrote, or run `treecast-agent join TOKEN` first."
    return settings.load(folder / SETTINGS_FILE, AgentSettings, advice)
