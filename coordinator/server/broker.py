"""Runs the Mosquitto beside the coordinator, and starts it again when it ends."""

import asyncio
import logging
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from coordinator.admin import apparmor, mosquitto
from coordinator.settings import SETTINGS_FILE
from treecast_core.errors import TreecastError
from treecast_core.system import sockets
from treecast_core.system.daemon import now
from treecast_core.system.libc import die_with_parent

log = logging.getLogger(__name__)

SOCKET_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
LISTED_SECONDS = 1
START_SECONDS = 20
RESTART_SECONDS = 1


class Mosquitto:
    def __init__(self, folder: Path, port: int) -> None:
        self._program, self._config, self._port = mosquitto.find_program(), folder / mosquitto.CONFIG_FILE, port
        self._process: asyncio.subprocess.Process | None = None
        sockets.listen(port, f"broker.port in {folder / SETTINGS_FILE}").close()

    async def start(self) -> None:
        process = self._process = await asyncio.create_subprocess_exec(
            self._program,
            "-c",
            self._config,
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent(signal.SIGKILL),  # An orphan would keep the port.
        )
        began = now()
        with ExitStack() as unless_started:
            unless_started.callback(self.kill)
            while process.returncode is None and now() < began + START_SECONDS:
                if self._is_listed() or (now() > began + LISTED_SECONDS and self._answers()):
                    unless_started.pop_all()
                    return
                await asyncio.sleep(0.01)
        advice = apparmor.advice(self._program, self._config.parent) or f"Check {self._config}."
        raise TreecastError(f"Mosquitto did not start; its own message is above. {advice}")

    def _is_listed(self) -> bool:
        """Read from the kernel's table: a trial connection would show in the log as a failed handshake."""
        rows = []
        for table in SOCKET_TABLES:
            with suppress(OSError):
                rows += [line.split() for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{self._port:04X}") and row[3] == "0A" for row in rows)

    def _answers(self) -> bool:
        """For sandboxes that hide the table, or leave it empty."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=0.1):
            return True
        return False

    def kill(self) -> None:
        """It keeps nothing on disk, and a clean stop would send every device's will."""
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def evict(self) -> None:
        """Mosquitto checks its revocation list only when a client connects, so all must connect again."""
        if self._process:
            self.kill()
            await self._process.wait()

    async def supervise(self) -> None:
        try:
            while self._process:
                began = now()
                log.warning("Mosquitto ended with status %d; starting it again", await self._process.wait())
                await asyncio.sleep(RESTART_SECONDS if now() - began < RESTART_SECONDS / 2 else 0)
                try:
                    await self.start()
                except TreecastError as error:
                    log.error("%s", error)
        finally:
            await self.evict()
