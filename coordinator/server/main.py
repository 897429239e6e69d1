"""`treecast serve`."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path

from coordinator import control, settings
from coordinator.admin import mosquitto
from coordinator.registry import Registry
from coordinator.server import control as control_server
from coordinator.server import join, metrics
from coordinator.server.broker import Mosquitto
from coordinator.service.service import Service, Storage
from treecast_core.errors import TreecastError
from treecast_core.protocol.mqtt import MqttBroker
from treecast_core.relay.content.coding import measure_speed
from treecast_core.relay.wire.tcp import TlsTransport
from treecast_core.system import daemon, sockets
from treecast_core.system.cli import command_line
from treecast_core.system.disk import Disk
from treecast_core.system.files import COORDINATOR, sole_owner

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 512
BULLETIN_SECONDS = 0.1  # Time for a revocation to reach the devices before the broker restarts.


async def serve(folder: Path, *, run_broker: bool) -> None:
    chosen, credentials = settings.load(folder), settings.credentials(folder)
    where = folder / settings.SETTINGS_FILE
    with (
        sole_owner(folder, COORDINATOR),
        closing(Registry(folder)) as registry,
        closing(Registry(folder)) as history,
        Disk() as registry_disk,
        Disk() as model_disk,
    ):
        if not chosen.broker.hosts:
            mosquitto.write_files(folder, chosen)
        own_broker = Mosquitto(folder, chosen.broker.port) if run_broker and not chosen.broker.hosts else None
        broker = MqttBroker(
            chosen.fleet,
            chosen.broker,
            lambda: chosen.broker.hosts or ["127.0.0.1"],
            credentials.broker_context(chosen.broker),
        )
        is_local = sockets.is_loopback(chosen.host)
        transport = TlsTransport(
            credentials, sockets.listen(chosen.relay_port, f"relay_port in {where}"), MAX_HANDSHAKES, lambda: is_local
        )
        join_listener = sockets.listen(chosen.join_port, f"join_port in {where}") if chosen.join_port else None
        if own_broker:
            await own_broker.start()
        storage = Storage(folder, registry, registry_disk, history, model_disk)
        service = Service(chosen, storage, broker, transport, measure_speed(encoding=True))
        evicted = service.revocation_count

        async def handle(request: control.Request, files: list[int]) -> object:
            nonlocal evicted
            match request:
                case control.Publish() | control.Gather() if not files:
                    raise TreecastError("The coordinator is out of open files. Raise its limit, then try again.")
                case control.Publish():
                    return await service.publish(request, files[0])
                case control.Gather():
                    async with control_server.sending_on(files[0]) as send:
                        return await service.gather(request, send)
                case control.Recall():
                    return service.recall(request.round, request.channel)
                case control.Watch():
                    return await service.watch(request)
                case control.Cancel():
                    return await service.cancel(request.round, request.channel)
                case control.RemoveChannel():
                    return await service.remove_channel(request.channel)
                case control.Describe():
                    return service.describe(request.channel)
                case control.Flush():
                    await service.save()
                case control.Reload():
                    await service.membership.reload()
                    if own_broker and evicted < service.revocation_count:
                        evicted = service.revocation_count
                        await asyncio.sleep(BULLETIN_SECONDS)
                        await own_broker.evict()
                    return own_broker is not None
            return True

        def on_ready() -> None:
            daemon.notify("READY=1")
            log.info(
                "Serving fleet %s at %s. Next: %s",
                chosen.fleet,
                chosen.host,
                command_line("treecast", "publish", "--dir", folder, "FILE"),
            )

        if chosen.metrics_port:
            metrics.start(service.statistics, chosen, folder)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(service.run())
            if own_broker:
                tasks.create_task(own_broker.supervise())
            if join_listener:
                membership = service.membership
                tasks.create_task(join.serve(folder, join_listener, membership.on_joined, membership.on_id_taken))
            await control_server.serve(folder, handle, on_ready)
