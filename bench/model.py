"""A chunk-by-chunk timing model of the production planner's trees, for fleets too large to run."""

import numpy

from bench.net import GOODPUT
from coordinator.planning import planner
from coordinator.planning.model import Job, Network, Node
from treecast_core.protocol.names import ROOT
from treecast_core.relay.content.chunks import HASH_BYTES, choose_chunk_size

START_SECONDS = 0.15  # The command's start, the snapshot and the last report.
HASHING_RATE = 400e6
CONFIG_BYTES = 620  # A signed config and place, with MQTT's and TLS's framing.
ACKNOWLEDGEMENTS = 0.02  # The share of an uplink that goes to acknowledging what comes down.
QUEUE_SECONDS = 0.08  # A full link's queue.


def rate(mbit):
    return mbit * 1e6 / 8 * GOODPUT


def seconds(links, size, broker_mbit=None):
    """With `broker_mbit`, configs cross the coordinator's link and then the broker's; else only the first."""
    ups = {f"d{host:06}": rate(link.up) * (1 - ACKNOWLEDGEMENTS) for host, link in enumerate(links) if host}
    chunk = choose_chunk_size(int(size))
    plan = planner.plan(Network(rate(links[0].up), [Node(*each) for each in ups.items()]), Job(size, chunk))
    ups[ROOT] = rate(links[0].up)
    load = dict.fromkeys(ups, 0)
    for tree in plan.trees:
        for parent in tree.values():
            load[parent] += 1
    configs = (len(links) - 1) * CONFIG_BYTES
    start = (
        START_SECONDS + size / HASHING_RATE + configs / ups[ROOT] + (configs / rate(broker_mbit) if broker_mbit else 0)
    )
    count, last = -(-int(size) // chunk), 0.0
    for stripe, tree in enumerate(plan.trees):
        sizes = numpy.array([count * HASH_BYTES] + [chunk] * len(range(stripe, count, len(plan.trees))), float)
        arrivals = {ROOT: numpy.full(len(sizes), start)}
        for child, parent in tree.items():
            # Each piece leaves when it has arrived and the one before it has left.
            took = sizes / (ups[parent] / load[parent])
            busy = took.cumsum()
            arrivals[child] = busy + numpy.maximum.accumulate(arrivals[parent] - busy + took) + QUEUE_SECONDS
            last = max(last, arrivals[child][-1])
    return last
