"""How long a plan should take, and which link sets its pace."""

import math
from collections import Counter
from dataclasses import dataclass

from coordinator.planning.model import Job, Network, Node, Plan, depths_in, same_site
from coordinator.planning.shape import transfer_seconds
from treecast_core.protocol.names import ROOT


@dataclass(frozen=True)
class Forecast:
    seconds: float
    relay_seconds: float  # Without the slow downlinks of leaves, which no plan can help.
    relay_pace: float
    limit: str
    limit_rate: float


def forecast(network: Network, job: Job, plan: Plan) -> Forecast:
    nodes = {node.id: node for node in (Node(ROOT, network.root_up, holds=True), *network.nodes)}
    edges = [(nodes[parent], nodes[child]) for tree in plan.trees for child, parent in tree.items()]
    load = Counter((parent.id, same_site(parent, child)) for parent, child in edges if not child.holds)
    if not load:
        return Forecast(0, 0, 0, "nothing: every device has the file or is away", 0)
    stripes, deepest = len(plan.trees), max(max(depths_in(tree, nodes).values()) for tree in plan.trees)
    # For each link: the pace of the whole file that it allows, its own rate, its owner and its kind.
    links = []
    for (sender, inside), count in load.items():
        node = nodes[sender]
        rate = max(1, node.lan_up if inside else node.up)
        links.append((rate * stripes / count, rate, sender, "LAN link" if inside else "uplink"))
        links.append((math.inf if node.holds else node.down, node.down, sender, "downlink"))
    leaves = [(node.down, node.down, node.id, "downlink") for node in network.nodes if not node.holds]
    relay_pace, (pace, rate, owner, kind) = min(links)[0], min(links + leaves)
    relay_seconds = transfer_seconds(job, stripes, relay_pace / stripes, deepest, network.round_trip)
    return Forecast(max(relay_seconds, job.size / pace), relay_seconds, relay_pace, f"the {kind} of {owner}", rate)


def bound_seconds(network: Network, size: float) -> float:
    """The least time in which any scheme could move `size` bytes to every device, or into every site."""
    groups = {node.site or f"/{node.id}": node for node in network.nodes}.values()
    if not groups:
        return 0
    shared = (network.root_up + sum(node.up for node in groups)) / len(groups)
    return size / min(network.root_up, shared, *(node.down for node in groups))
