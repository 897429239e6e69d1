"""Who reports on each sender under a plan. Their flows added up are that sender's uplink."""

from collections.abc import Mapping, Set

from coordinator.fleet.device import Device
from coordinator.planning.model import Plan, same_site

SETTLING_SECONDS = 0.4


class Audiences:
    def __init__(self) -> None:
        self._audiences: dict[tuple[str, bool], set[str]] = {}  # By the sender, and whether they share its site.
        self._steady_from: dict[str, float] = {}

    def of(self, sender: str, lan: bool, now: float) -> Set[str]:
        """Just after a change it is nobody, as reports from before and after it would add up to nonsense."""
        return self._audiences.get((sender, lan), set()) if now > self._steady_from.get(sender, 0) else set()

    def follow(self, plan: Plan, members: Mapping[str, Device], receiving: Set[str], next_report: float) -> None:
        """A sender's audience is its children. A leaf's is the parent that it probes."""
        before, audiences = self._audiences, dict[tuple[str, bool], set[str]]()
        for tree in plan.trees:
            for child, parent in tree.items():
                if child in receiving:
                    audiences.setdefault((parent, same_site(members.get(parent), members[child])), set()).add(child)
        senders = {sender for sender, _ in audiences}
        for leaf, parent in plan.trees[0].items():
            if leaf not in senders:
                audiences[leaf, same_site(members.get(parent), members.get(leaf))] = {parent}
        for (sender, lan), audience in audiences.items() if before else ():
            if audience == before.get((sender, lan)):
                audiences[sender, lan] = before[sender, lan]  # With the same object, its flows go on adding up.
            else:
                self._steady_from[sender] = next_report + SETTLING_SECONDS
        self._audiences = audiences
