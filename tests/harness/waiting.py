import itertools
import os
import socket
import time
from contextlib import suppress

# Below the kernel's own range and apart for each pytest worker, so nobody takes a port between choice and use.
_ports = itertools.cycle(
    range(first := 20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]), first + 1000)
)


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("", port := next(_ports))):
            return port


def until(condition, seconds=90):
    """The limit is there to end a broken test, not to measure speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return value


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False
