"""`treecast serve`."""

import asyncio
import logging
from contextlib import ExitStack, closing
from pathlib import Path

from coordinator import control, history, settings
from coordinator.admin import mosquitto
from coordinator.gathering.method import Send
from coordinator.registry import Registry
from coordinator.server import control as control_server
from coordinator.server import join, metrics
from coordinator.server.broker import Mosquitto
from coordinator.server.front import ANY_OTHER, Front, forward
from coordinator.server.gateway import Gateway
from coordinator.service.service import Service, Storage
from treecast_core.protocol.mqtt import MqttBroker
from treecast_core.relay.content.coding import measure_speed
from treecast_core.relay.wire.opening import Opener
from treecast_core.relay.wire.tcp import TlsTransport
from treecast_core.system import daemon, sockets
from treecast_core.system.cli import command_line
from treecast_core.system.disk import Disk
from treecast_core.system.files import COORDINATOR, sole_owner
from treecast_core.system.tls import BROKER_PROTOCOL, JOIN_PROTOCOL, OPERATOR_PROTOCOL

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 512
BULLETIN_SECONDS = 0.1  # Time for a revocation to reach the devices before the broker restarts.


async def serve(folder: Path, *, run_broker: bool) -> None:
    chosen, credentials = settings.load(folder), settings.credentials(folder)
    where = folder / settings.SETTINGS_FILE
    with (
        sole_owner(folder, COORDINATOR),
        closing(Registry(folder)) as registry,
        closing(Registry(folder)) as reader,
        Disk() as registry_disk,
        Disk() as model_disk,
        ExitStack() as stack,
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
        front = Front()
        transport = TlsTransport(
            Opener(credentials), chosen.device_port, front.incoming_for(ANY_OTHER), MAX_HANDSHAKES, lambda: is_local
        )
        ports = {"port": chosen.port, "relay_port": chosen.relay_port, "join_port": chosen.own_join_port}
        listeners = {
            key: stack.enter_context(sockets.listen(port, f"{key} in {where}")) for key, port in ports.items() if port
        }
        if own_broker:
            await own_broker.start()
        storage = Storage(folder, registry, registry_disk, reader, model_disk)
        service = Service(chosen, storage, broker, transport, measure_speed(encoding=True))
        evicted = service.revocation_count

        async def handle(request: control.Request, body: int | None, send: Send) -> object:
            nonlocal evicted
            match request:
                case control.Publish() if body is not None:
                    return await service.publish(request, body)
                case control.Gather():
                    return await service.gather(request, send)
                case control.Acknowledge():
                    service.acknowledge(request.round, request.devices)
                case control.Look():
                    return await asyncio.to_thread(history.answer, folder, request)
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
            if chosen.join_port:
                membership, joining = service.membership, front.incoming_for(JOIN_PROTOCOL)
                tasks.create_task(join.serve(folder, joining, membership.on_joined, membership.on_id_taken))
            if chosen.port and not chosen.broker.hosts:
                tasks.create_task(forward(front.incoming_for(BROKER_PROTOCOL), chosen.broker.port))
            tasks.create_task(Gateway(folder, handle, service.make_room).serve(front.incoming_for(OPERATOR_PROTOCOL)))
            for key, listener in listeners.items():
                tasks.create_task(front.serve(listener, JOIN_PROTOCOL if key == "join_port" else None))
            await control_server.serve(folder, handle, on_ready)
