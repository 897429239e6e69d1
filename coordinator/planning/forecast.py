"""How long a plan should take, and which link sets its pace."""

from collections import Counter
from dataclasses import dataclass

from coordinator.planning.model import Job, Network, Node, Plan, depths_in, same_site
from coordinator.planning.shape import transfer_seconds
from treecast_core.protocol.names import ROOT


@dataclass(frozen=True)
class Forecast:
    seconds: float
    limit: str
    limit_rate: float


def forecast(network: Network, job: Job, plan: Plan) -> Forecast:
    nodes = {node.id: node for node in (Node(ROOT, network.root_up, holds=True), *network.nodes)}
    edges = [(nodes[parent], nodes[child]) for tree in plan.trees for child, parent in tree.items()]
    load = Counter((parent.id, same_site(parent, child)) for parent, child in edges if not child.holds)
    if not load:
        return Forecast(0, "nothing: every device has the file or is away", 0)
    stripes, deepest = len(plan.trees), max(max(depths_in(tree, nodes).values()) for tree in plan.trees)
    # For each link: the pace of the whole file that it allows, its own rate, and its name.
    links = [(node.down, node.down, f"the downlink of {node.id}") for node in network.nodes if not node.holds]
    for (sender, inside), count in load.items():
        rate = max(1, nodes[sender].lan_up if inside else nodes[sender].up)
        if sender == ROOT or inside or not job.is_pulled:
            links.append((rate * stripes / count, rate, f"the {'LAN link' if inside else 'uplink'} of {sender}"))
    if job.is_pulled and not plan.is_star:  # What one relay sheds, another sends.
        links.append((_shared_rate(network), 0, "all uplinks together"))
    pace, rate, limit = min(links)
    return Forecast(transfer_seconds(job, stripes, pace / stripes, deepest, network.round_trip), limit, rate)


def _shared_rate(network: Network) -> float:
    """All uplinks, over the devices or sites that need the file. A site has that of its fastest member."""
    uplinks = {node.site or f"/{node.id}": node.up for node in sorted(network.nodes, key=lambda node: node.up)}
    needy = {node.site or f"/{node.id}" for node in network.nodes if not node.holds}
    return (network.root_up + sum(uplinks.values())) / max(1, len(needy))


def bound_seconds(network: Network, size: float) -> float:
    """The least time in which any scheme could move `size` bytes to every device, or into every site."""
    if not network.nodes:
        return 0
    return size / min(network.root_up, _shared_rate(network), *(node.down for node in network.nodes))
