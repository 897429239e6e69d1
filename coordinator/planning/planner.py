"""Plans a round. A site counts as one node, its gateway; the same method then plans the inside of each site."""

from collections import Counter

from msgspec.structs import replace

from coordinator.planning.model import Job, Network, Node, Plan, Tree, can_link, same_site
from coordinator.planning.rates import is_near
from coordinator.planning.shape import Shape, Supply
from coordinator.planning.trees import grow
from treecast_core.protocol.names import ROOT

HEADROOM = 0.8  # Relays give only this share of their uplinks, where that is enough.
SLOW_DOWNLINK = 0.8
LAN_MARGIN = 1.5


def plan(network: Network, job: Job) -> Plan:
    return _binary(network) if job.topology == "binary" else _striped(network, job, None)


def replan(network: Network, job: Job, current: Plan) -> Plan:
    """Keeps every edge that is still good, unless the fleet has doubled, or a star has become due or has failed."""
    if job.topology == "binary":
        return current if _still_fits(network, current) else _binary(network)
    fresh, count = _striped(network, job, None), len(network.nodes)
    is_outgrown = 2 * sum(node.id in current.trees[0] for node in network.nodes) < count
    is_early = 2 * sum(node.holds for node in network.nodes) < count  # For the last few, any plan is a star.
    if is_outgrown or (current.is_star and not fresh.is_star) or (fresh.is_star and is_early):
        return fresh
    if not is_near(fresh.rate, current.rate):
        current = replace(current, unit=fresh.rate / len(current.trees))
    return _striped(network, job, current)


def _striped(network: Network, job: Job, current: Plan | None) -> Plan:
    old = current.trees if current else []
    sites: dict[str, list[Node]] = {}
    for node in network.nodes:
        if node.site:
            sites.setdefault(node.site, []).append(node)
    gateways = {site: _gateway(members, old) for site, members in sites.items()}
    outer = [node for node in network.nodes if not node.site] + list(gateways.values())
    outer, apart, root_up = _set_apart(outer, network.root_up)

    def shape_for(supply: Supply) -> Shape:
        return Shape(len(old), current.unit) if current else supply.best(job, network.round_trip)

    shape = shape_for(supply := Supply(root_up, outer))
    pace = SLOW_DOWNLINK * shape.stripes * shape.unit
    if any(node.down < pace and node.up for node in outer):  # As a leaf, a slow device delays only itself.
        outer = [replace(node, up=0) if node.down < pace and not node.holds else node for node in outer]
        shape = shape_for(supply := Supply(root_up, outer))
    root = Node(ROOT, root_up, holds=True)
    trees = grow(root, outer, shape, network.broken, old, HEADROOM if supply.suffices(shape, HEADROOM) else 1)
    for tree in trees:
        tree.update(dict.fromkeys(apart, ROOT))

    outer_load = Counter(parent for tree in trees for parent in tree.values()) if sites else Counter()
    for site, members in sites.items():
        gateway = gateways[site]
        left = max(1, min(gateway.lan_up, gateway.limit - outer_load[gateway.id] * shape.unit))
        inside = [replace(node, up=node.lan_up, reachable=True) for node in members if node.id != gateway.id]
        unit = min(LAN_MARGIN * shape.unit, Supply(left, inside).fastest(shape.stripes).unit)
        kept = [{node.id: tree[node.id] for node in inside if node.id in tree} for tree in old]
        source = replace(gateway, up=left, reachable=True, holds=True)
        for tree, part in zip(
            trees, grow(source, inside, Shape(shape.stripes, unit), network.broken, kept), strict=True
        ):
            tree.update(part)
    return Plan(trees, shape.unit)


def _set_apart(nodes: list[Node], root_up: float) -> tuple[list[Node], list[str], float]:
    """Those for the trees, those that only the root can feed, and what is then left of its uplink."""
    if len(others := [node for node in nodes if not node.root_only]) in (0, len(nodes)):
        return nodes, [], root_up
    copies = sum(node.root_only and not node.holds for node in nodes)
    rate = min(root_up / (copies + 1), (root_up + sum(node.up for node in others)) / (copies + len(others)))
    return others, [node.id for node in nodes if node.root_only], root_up - copies * rate


def _gateway(members: list[Node], old: list[Tree]) -> Node:
    """The member through which every stripe enters its site."""
    ids = {node.id for node in members}

    def merit(node: Node) -> tuple[bool, bool, bool, bool, bool, float, float]:
        has_the_job = bool(old) and node.id in old[0] and old[0][node.id] not in ids and node.id in feeding
        return node.lan_up > 0, node.holds, has_the_job, node.up > 0, node.reachable, node.lan_up, node.up

    feeding = {tree.get(member) for tree in old for member in ids}
    return max(members, key=merit)


def _binary(network: Network) -> Plan:
    """One complete tree, filled level by level, with the best relays on top."""
    order = [Node(ROOT, network.root_up), *sorted(network.nodes, key=lambda node: (not node.reachable, -node.up))]
    tree, notes = {}, []
    for position, child in enumerate(order[1:], 1):
        ancestor = wanted = (position - 1) // 2
        while ancestor and (obstacle := _obstacle(network, order[ancestor], child)):
            ancestor, why = (ancestor - 1) // 2, obstacle
        tree[child.id] = order[ancestor].id
        if ancestor != wanted:
            notes.append(f"{order[wanted].id} cannot feed {child.id} ({why}), so {order[ancestor].id} does")
    relays = order[: max(1, len(order) // 2)]
    return Plan([tree], min(node.up for node in relays if node.up) / 2, notes)


def _obstacle(network: Network, parent: Node, child: Node) -> str:
    if not can_link(parent, child):
        return "both are behind NAT"
    if not (parent.lan_up if same_site(parent, child) else parent.up):
        return "it is metered or unreliable"
    return "that edge has failed" if (parent.id, child.id) in network.broken else ""


def _still_fits(network: Network, binary: Plan) -> bool:
    """Whether it covers just the devices that are there, by edges that may all be used."""
    nodes, (tree,) = {node.id: node for node in network.nodes}, binary.trees
    return nodes.keys() == tree.keys() and not any(
        parent != ROOT and not nodes[child].holds and _obstacle(network, nodes[parent], nodes[child])
        for child, parent in tree.items()
    )
