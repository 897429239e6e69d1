"""A round as one HTML page, with no script and no outside resource."""

import time
from dataclasses import dataclass
from pathlib import Path

import jinja2

from coordinator.cli.text import size
from coordinator.history import PastRound
from coordinator.planning.model import Tree, children_of
from treecast_core.protocol.names import ROOT

MAX_DRAWN = 300
MAX_ROWS = 500


@dataclass
class Dot:
    id: str
    parent: "Dot | None"
    level: int
    row: float = 0


def render(past: PastRound) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["size"] = size
    outcomes, config = past.outcomes, past.record.config
    finished = [outcome.finished for outcome in outcomes.values() if outcome.finished is not None]
    moments = [at for outcome in outcomes.values() for at, _ in outcome.timeline]
    slowest_first = sorted(outcomes.items(), key=lambda item: (item[1].finished is not None, -(item[1].finished or 0)))
    return templates.get_template("page.html").render(
        config=config,
        record=past.record,
        began=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(config.created_ms / 1000)),
        recipients=len(outcomes),
        delivered=len(finished),
        seconds=max(finished, default=0),
        span=max([0.01, past.record.bound_seconds, *moments]),
        wire_bytes=sum(outcome.wire_bytes for outcome in outcomes.values()),
        raw_bytes=sum(outcome.verified_bytes for outcome in outcomes.values()),
        replied=[outcome.replied for outcome in outcomes.values() if outcome.replied is not None],
        rows=slowest_first[:MAX_ROWS],
        errors=past.errors[:MAX_ROWS],
        error_count=len(past.errors),
        late={name for name, outcome in outcomes.items() if outcome.finished is None},
        trees=[_lay_out(tree) for tree in past.trees],
    )


def _lay_out(tree: Tree) -> list[Dot]:
    """The top of a tree, growing to the right: each leaf has a row, and each parent is level with its children."""
    children, dots = children_of(tree), [Dot(ROOT, None, 0)]
    below: dict[str, list[Dot]] = {}
    for dot in dots:
        below[dot.id] = [Dot(child, dot, dot.level + 1) for child in children.get(dot.id, [])[: MAX_DRAWN - len(dots)]]
        dots += below[dot.id]
    stack, row = [dots[0]], 0
    while stack:
        dot = stack.pop()
        stack += reversed(below[dot.id])
        dot.row, row = row, row + (not below[dot.id])
    for dot in reversed(dots):
        if below[dot.id]:
            dot.row = (below[dot.id][0].row + below[dot.id][-1].row) / 2
    return dots
