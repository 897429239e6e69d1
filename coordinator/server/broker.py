"""Runs the Mosquitto beside the coordinator, and starts it again when it ends."""

import asyncio
import ctypes
import logging
import signal
from contextlib import suppress
from pathlib import Path

from coordinator.admin import mosquitto
from coordinator.settings import SETTINGS_FILE
from treecast_core.errors import TreecastError
from treecast_core.system import sockets
from treecast_core.system.daemon import now

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
START_SECONDS = 20
RESTART_SECONDS = 1


class Mosquitto:
    def __init__(self, folder: Path, port: int) -> None:
        self._program, self._config, self._port = mosquitto.find_program(), folder / mosquitto.CONFIG_FILE, port
        self._process: asyncio.subprocess.Process | None = None
        sockets.listen(port, f"broker.port in {folder / SETTINGS_FILE}").close()

    async def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        process = self._process = await asyncio.create_subprocess_exec(
            self._program,
            "-c",
            self._config,
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),  # An orphan would keep the port.
        )
        deadline = now() + START_SECONDS
        while process.returncode is None and now() < deadline:
            if self._is_listening():
                return
            await asyncio.sleep(0.01)
        self.kill()
        raise TreecastError(f"Mosquitto did not start; its own message is above. Check {self._config}.")

    def _is_listening(self) -> bool:
        """Read from the kernel's table: a trial connection would show in the log as a failed handshake."""
        rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{self._port:04X}") and row[3] == "0A" for row in rows)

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
