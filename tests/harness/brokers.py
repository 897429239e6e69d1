"""Mosquitto on the coordinator's own config: in a container where Docker has the image, else as a process."""

import functools
import os
import subprocess

from coordinator.admin.mosquitto import find_program
from tests.harness.waiting import is_listening, until

IMAGE = os.environ.get("TREECAST_TEST_IMAGE", "eclipse-mosquitto:2")


class LocalBroker:
    def __init__(self, folder, port):
        self.folder, self.port, self.running = folder, port, None

    def start(self):
        self.running = self._launch()
        until(lambda: is_listening(self.port))

    def stop(self):
        if self.running:
            self._end()
            self.running = None

    def _launch(self):
        return subprocess.Popen([find_program(), "-c", self.folder / "mosquitto.conf"], stderr=subprocess.DEVNULL)

    def _end(self):
        self.running.kill()
        self.running.wait()


class ContainerBroker(LocalBroker):
    """Not MosquittoContainer: its `start` insists on a plain listener at 1883."""

    def _launch(self):
        from testcontainers.core.container import DockerContainer

        container = DockerContainer(IMAGE, command=["mosquitto", "-c", str(self.folder / "mosquitto.conf")])
        container.with_volume_mapping(str(self.folder), str(self.folder)).with_kwargs(network_mode="host")
        return container.start()

    def _end(self):
        self.running.stop()


@functools.cache
def broker_kind():
    import docker

    os.environ.setdefault("TESTCONTAINERS_RYUK_DISABLED", "true")  # We stop our own, and need no second image.
    try:
        docker.from_env().images.get(IMAGE)
    except docker.errors.DockerException:
        return LocalBroker
    return ContainerBroker
