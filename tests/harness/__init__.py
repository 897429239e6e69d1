"""Starts a real broker, a real coordinator and real agents, and stops them again."""

from tests.harness.fleet import Fleet, run
from tests.harness.waiting import free_port, until

__all__ = ["Fleet", "free_port", "run", "until"]
