"""Builds trees from slots. A repair is the same work, starting from the edges that are still good."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Set
from itertools import islice

from coordinator.planning.model import Node, Tree, can_link
from coordinator.planning.shape import Shape, device_slots, root_slots
from treecast_core.protocol.names import ROOT

TOLERATED_OVERLOAD = 3  # Moving a child has a price, and what a relay sheds is pulled from others.
LOOK_AHEAD = 8


def grow(
    source: Node, nodes: list[Node], shape: Shape, broken: Set[tuple[str, str]], old: list[Tree], share: float = 1
) -> list[Tree]:
    """Trees that feed `nodes` from `source` and from those of them that hold the file."""
    everyone = {node.id: node for node in (source, *nodes)}
    receivers = [node for node in nodes if not node.holds]
    holders = [node for node in nodes if node.holds]

    def capacity(name: str, scale: float) -> int:
        up = everyone[name].up * scale if name in everyone else 0
        return root_slots(up, shape) if name == ROOT else device_slots(up, shape.unit)

    builders = [_Builder(everyone, receivers, broken) for _ in range(shape.stripes)]
    load: Counter[str] = Counter()
    accused = {parent for tree in old for child, parent in tree.items() if (parent, child) in broken} if broken else ()
    for builder, tree in zip(builders, old, strict=False):
        _keep_good_edges(builder, tree, load, lambda name: capacity(name, TOLERATED_OVERLOAD))
    spare = {
        name: 0 if name in accused else capacity(name, 1 if node.holds else share) - load.get(name, 0)
        for name, node in everyone.items()
    }
    sources = sorted([*holders, source], key=lambda node: -spare[node.id])  # On a tie, holders spare the root.
    _deal_evenly(sources, spare, builders)
    _deal_whole(sorted(receivers, key=lambda node: (-spare[node.id], node.base)), spare, builders)
    for builder, tree in zip(builders, old, strict=False):
        # Slots that a repair still lacks come from low in the tree, where what is shed costs least.
        lowest_first = [name for name in reversed(tree) if builder.keeps_children_of(name) and name not in accused]
        for name in lowest_first * TOLERATED_OVERLOAD:
            builder.grant(everyone[name], 1)
    trees = [builder.build(source, sources, turn / len(builders)) for turn, builder in enumerate(builders)]
    for tree, before in zip(trees, [*old, *[{}] * len(trees)], strict=False):
        for holder in holders:  # Its edge carries nothing, and is there to be drawn.
            was = everyone.get(before.get(holder.id, ""))
            tree[holder.id] = was.id if was and was.holds else source.id
    return trees


def _keep_good_edges(builder: "_Builder", tree: Tree, load: Counter[str], capacity: Callable[[str], int]) -> None:
    """A relay that is lost or useless leaves a slot. A low one moves up into it, so that the tree grows no deeper."""
    fans = Counter(tree.values())
    lost = {name for name in fans if name in tree and not capacity(name)}
    movable = [name for name in reversed(tree) if name in fans and name not in lost and builder.needs_parent(name)]
    widest = max((fans[name] for name in lost), default=0)
    promoted = set(heapq.nlargest(len(lost), movable, key=lambda name: min(widest, fans[name])))
    opened = []
    for child, parent in tree.items():
        if load[parent] >= capacity(parent):
            continue
        if child in lost or child in promoted or parent in promoted:
            opened.append(parent)
        elif builder.allows(parent, child):
            builder.keep(parent, child)
            load[parent] += 1
    for parent in opened:
        load[parent] += builder.grant(builder.everyone[parent], 1)


def _deal_evenly(sources: list[Node], spare: dict[str, int], builders: "list[_Builder]") -> None:
    """Every tree needs its share of the sources."""
    for node in sources:
        for _ in range(spare[node.id]):
            if not (needy := [builder for builder in builders if builder.room(node)]):
                break
            min(needy, key=lambda builder: builder.source_slots).grant(node, 1)


def _deal_whole(relays: list[Node], spare: dict[str, int], builders: "list[_Builder]") -> None:
    """A relay spends its uplink in as few trees as it can, which keeps every tree shallow."""
    for node in relays:
        left = spare[node.id]
        while left > 0 and (granted := max(builders, key=lambda builder: builder.room(node)).grant(node, left)):
            left -= granted


class _Builder:
    """One tree. Orphans are the devices that still need a parent; each brings its kept subtree along."""

    def __init__(self, everyone: dict[str, Node], receivers: list[Node], broken: Set[tuple[str, str]]) -> None:
        self.source_slots = 0
        self.everyone, self._broken = everyone, broken
        self._orphans = {node.id: node for node in receivers}
        self._unserved = len(receivers)
        self._unserved_reachable = sum(node.reachable for node in receivers)  # All that hidden parents can feed.
        self._kept: dict[str, list[str]] = {}
        self._free: dict[str, int] = {}
        self._tree: Tree = {}
        self._vacancies: dict[tuple[bool, bytes], list[tuple[int, int, str]]] = {}

    def allows(self, parent: str, child: str) -> bool:
        known = parent in self.everyone and child in self._orphans
        return known and (parent, child) not in self._broken and can_link(self.everyone[parent], self._orphans[child])

    def keep(self, parent: str, child: str) -> None:
        self._kept.setdefault(parent, []).append(child)
        self._unserved -= 1
        self._unserved_reachable -= self._orphans.pop(child).reachable
        self.source_slots += self.everyone[parent].holds

    def needs_parent(self, name: str) -> bool:
        return name in self._orphans

    def keeps_children_of(self, parent: str) -> bool:
        return parent in self._kept

    def room(self, node: Node) -> int:
        return self._unserved if node.reachable else min(self._unserved, self._unserved_reachable)

    def grant(self, node: Node, most: int) -> int:
        if granted := min(most, self.room(node)):
            self._free[node.id] = self._free.get(node.id, 0) + granted
            self._unserved -= granted
            self._unserved_reachable -= 0 if node.reachable else granted
            self.source_slots += granted * node.holds
        return granted

    def build(self, source: Node, sources: list[Node], rotation: float) -> Tree:
        for node in sources:
            self._connect(node.id, 0)
        # Each tree starts its leaves elsewhere, so that no device is last in all of them.
        orphans = deque(self._orphans.values())
        orphans.rotate(int(rotation * len(orphans)))
        offers: Mapping[str, float] = {node.id: self._offer(node.id) for node in orphans} if self._kept else self._free
        ranked = sorted(orphans, key=lambda node: -offers.get(node.id, 0))
        reachable, hidden = (deque(node for node in ranked if node.reachable == kind) for kind in (True, False))
        # Only a reachable parent can feed a hidden child, so that many of their slots are held back.
        surplus = sum(count for owner, count in self._free.items() if self.everyone[owner].reachable) - len(hidden)
        while reachable or hidden:
            queues = [queue for queue in (reachable, hidden) if queue]
            if len(queues) == 2 and offers.get(hidden[0].id, 0) > offers.get(reachable[0].id, 0):
                queues.reverse()
            for queue in queues:
                if vacancy := self._take_vacancy(queue[0], any_parent=surplus > 0 or not hidden):
                    break
            else:
                queue = queues[0]
                vacancy = self._make_way(queue) if self._broken else None
                vacancy = vacancy or (0, source.id if (source.id, queue[0].id) not in self._broken else ROOT)
            child, (depth, parent) = queue.popleft(), vacancy
            surplus -= child.reachable and (parent == ROOT or self.everyone[parent].reachable)
            self._tree[child.id] = parent
            if child.id in self._free or child.id in self._kept:
                self._connect(child.id, depth + 1)
        return self._tree

    def _make_way(self, queue: deque[Node]) -> tuple[int, str] | None:
        """A vacancy for the queue's head, whose edges to those that are open have failed. The root is the last resort.

        The next in line goes first. At the end of the line, a leaf gives up its slot and takes the open one.
        """
        for position, other in enumerate(islice(queue, 1, LOOK_AHEAD), 1):
            if vacancy := self._take_vacancy(other, any_parent=True):
                del queue[position]
                queue.appendleft(other)
                return vacancy
        parents = {parent for _, parent in islice(reversed(self._tree.items()), LOOK_AHEAD)}  # Children come later.
        for leaf, parent in islice(reversed(self._tree.items()), LOOK_AHEAD):
            is_movable = leaf not in parents and leaf not in self._free and self.allows(parent, queue[0].id)
            if is_movable and (vacancy := self._take_vacancy(self.everyone[leaf], any_parent=True)):
                del self._tree[leaf]
                self._tree[leaf] = vacancy[1]
                return vacancy[0], parent
        return None

    def _subtree(self, top: str, depth: int) -> Iterator[tuple[str, int]]:
        queue = deque([(top, depth)])
        while queue:
            yield (entry := queue.popleft())
            queue.extend((child, entry[1] + 1) for child in self._kept.get(entry[0], ()))

    def _offer(self, orphan: str) -> float:
        """The slots that it brings. Its own count most, and of two that bring none, the one with more below it."""
        return sum(self._free.get(member, 0) / (depth + 1) + 1e-6 for member, depth in self._subtree(orphan, 0))

    def _connect(self, top: str, top_depth: int) -> None:
        """`top` is now fed, so its subtree joins the tree and its free slots open."""
        for member, depth in self._subtree(top, top_depth) if self._kept else [(top, top_depth)]:
            for child in self._kept.get(member, ()):
                self._tree[child] = member
            if member in self._free:
                node = self.everyone[member]
                heap = self._vacancies.setdefault((node.reachable, node.base), [])
                heapq.heappush(heap, (depth, len(self._tree), member))

    def _take_vacancy(self, child: Node, *, any_parent: bool) -> tuple[int, str] | None:
        """The shallowest free slot. A parent with the child's base, which need not code again, is worth a level."""
        best = None
        for (reachable, base), heap in self._vacancies.items():
            if not heap or not ((reachable or child.reachable) and (any_parent or reachable != child.reachable)):
                continue
            entry: tuple[int, int, str] | None = heap[0]
            if self._broken and (heap[0][2], child.id) in self._broken:
                entry = min((other for other in heap if (other[2], child.id) not in self._broken), default=None)
            if entry:
                rank = entry[0] + (base != child.base and entry[2] != ROOT), reachable
                if best is None or rank < best[0]:
                    best = rank, entry, heap
        if best is None:
            return None
        _, entry, heap = best
        depth, _, parent = entry
        self._free[parent] -= 1
        if not self._free[parent]:
            if entry is heap[0]:
                heapq.heappop(heap)
            else:
                heap.remove(entry)
                heapq.heapify(heap)
        return depth, parent
