"""Uplinks that change every few seconds, as on Wi-Fi and mobile links."""

import random
import threading
import time
from contextlib import contextmanager

from bench.net import GOODPUT, bound

SECONDS = 600
CHANGE_CHANCE = 0.25  # In each second, so a rate holds for about four.
LOWEST_SHARE = 0.25


class Weather:
    """Each device's uplink moves between a quarter and all of its best. The coordinator's holds still."""

    def __init__(self, links, seed):
        rng, self._links = random.Random(seed), links
        self._changes = [
            {
                host: round(link.up * rng.uniform(LOWEST_SHARE, 1), 2)
                for host, link in enumerate(links)
                if host and (second == 0 or rng.random() < CHANGE_CHANCE)
            }
            for second in range(SECONDS)
        ]

    def bound(self, size):
        """The least seconds for `size` bytes to every device, if every uplink is full from the first second on."""
        uplinks = {0: self._links[0].up}
        mbit_left = size * 8 * (len(self._links) - 1) / (1e6 * GOODPUT)
        for second, changes in enumerate(self._changes):
            uplinks |= changes
            if (supply := sum(uplinks.values())) >= mbit_left:
                return max(second + mbit_left / supply, bound(self._links, size))
            mbit_left -= supply
        raise ValueError(f"{size} bytes take longer than the weather lasts")

    @contextmanager
    def over(self, net):
        """It starts from its first second each time, so that every contender meets the same weather."""
        ended = threading.Event()
        net.set_uplinks(self._changes[0])
        began = time.monotonic()

        def follow():
            for second, changes in enumerate(self._changes[1:], 1):
                if ended.wait(began + second - time.monotonic()):
                    return
                net.set_uplinks(changes)

        (thread := threading.Thread(target=follow)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class Calm:
    """Uplinks that hold still."""

    def __init__(self, links, _seed):
        self._links = links

    def bound(self, size):
        return bound(self._links, size)

    @contextmanager
    def over(self, _net):
        yield
