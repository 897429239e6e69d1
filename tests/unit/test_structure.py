"""Rules about imports. Those under TYPE_CHECKING and inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("treecast_core", "coordinator", "edge_agent", "treecast_flower")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return found


IMPORTS = {module: imports_of(path) for module, path in FILES.items()}


def test_imports_form_no_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # It raises CycleError, which names the circle.

    assert order.index("treecast_core.relay.node") < order.index("coordinator.service.service")


@pytest.mark.parametrize(
    "module",
    [
        "treecast_core.protocol.trust",
        "treecast_core.relay.receiving.subscriptions",
        "treecast_core.relay.receiving.patience",
        "treecast_core.relay.receiving.pulls",
        "treecast_core.relay.receiving.source",
        "treecast_core.relay.sending.gauge",
        "treecast_core.relay.sending.seeding",
        "treecast_core.relay.sending.window",
        "treecast_core.relay.sending.scheduler",
        "treecast_core.relay.sending.streams",
        "treecast_core.relay.wire.credit",
        "treecast_core.relay.wire.frames",
        "treecast_core.relay.wire.batching",
        "treecast_core.relay.tempo",
        "coordinator.planning.neighbours",
        "coordinator.planning.planner",
        "coordinator.planning.rates",
        "coordinator.fleet.blame",
        "coordinator.fleet.network",
        "coordinator.rounds.places",
        "coordinator.rounds.retention",
        "coordinator.rounds.round",
        "coordinator.rounds.tracker",
    ],
)
def test_decisions_use_no_clock_socket_or_disk(module):
    assert not IMPORTS[module] & {"asyncio", "os", "pathlib", "socket", "time", "treecast_core.system.daemon"}


def test_only_the_program_that_wires_them_up_knows_the_service_or_the_agent():
    def users_of(module):
        return {user for user, imported in IMPORTS.items() if module in imported}

    assert users_of("coordinator.service.service") == {"coordinator.server.main", "coordinator.server.metrics"}
    assert users_of("edge_agent.service.agent") == {"edge_agent.service.main"}
