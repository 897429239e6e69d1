"""Starts a real broker, a real coordinator and real agents, and stops them again."""

from tests.harness.disks import damage, mount_disk
from tests.harness.fleet import Fleet, run
from tests.harness.waiting import free_port, until

__all__ = ["Fleet", "damage", "free_port", "mount_disk", "run", "until"]
