"""Cases register here, and their figures go from here to the screen, results.json and the docs."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from treecast_core import __version__

ROOT = Path(__file__).parent.parent
STORED = ROOT / "bench/results.json"
PAGE = ROOT / "docs/benchmarks.md"
CHART = ROOT / "docs/speed.svg"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@dataclass
class Figure:
    what: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    beside: str = ""
    race: dict | None = None  # Seconds by contender, for the chart.
    worst: tuple | None = None  # Where `value` is a median: the worst run, and the most that it may be.
    release: str = __version__

    @property
    def met(self):
        if self.worst and self.worst[0] > self.worst[1]:
            return False
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )

    def cells(self):
        target = f"≤ {self.at_most:g}" if self.at_most is not None else f"≥ {self.at_least:g}" if self.at_least else ""
        measured = f"{self.value:.3g} {self.unit}"
        if self.worst:
            measured, target = f"{measured}, worst {self.worst[0]:.3g}", f"{target}, worst ≤ {self.worst[1]:g}"
        what = self.what + " †" * (self.release != __version__)
        return what, measured, target + ("" if self.met else " **missed**"), self.beside


def store(name, figures):
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    stored[name] = [asdict(figure) for figure in figures]
    STORED.write_text(json.dumps({name: stored[name] for name in CASES if name in stored}, indent=1) + "\n")


def publish():
    """Rewrites each table that the page marks with `<!-- cases: a b -->`, and draws the chart."""
    stored = {name: [Figure(**row) for row in rows] for name, rows in json.loads(STORED.read_text()).items()}

    def table(marker):
        rows = [figure.cells() for name in marker[2].split() for figure in stored.get(name, ())]
        lines = [("case", "measured", "target", "beside it"), ("---",) * 4, *rows]
        return marker[1] + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    PAGE.write_text(re.sub(r"(<!-- cases: ([\w ]+) -->\n)(?:\|.*\n)*", table, PAGE.read_text()))
    for figure in (figure for figures in stored.values() for figure in figures if figure.race):
        _draw(figure)


def _draw(figure):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.hashsalt": "treecast", "svg.fonttype": "none", "font.size": 10})
    _, axes = pyplot.subplots(figsize=(8, 0.4 * len(figure.race) + 0.8), layout="constrained")
    longest = 1.6 * sorted(figure.race.values())[-2]  # The slowest would leave the others no room.
    colours = ["#2767c5" if name.startswith("treecast") else "#b4bcc8" for name in figure.race]
    bars = axes.barh(list(figure.race), [min(longest, seconds) for seconds in figure.race.values()], color=colours)
    axes.bar_label(
        bars, [f"{seconds:.1f} s" + " (cut off)" * (seconds > longest) for seconds in figure.race.values()], padding=3
    )
    axes.set(xticks=[], xlim=(0, 1.25 * longest), title="A whole round: 6.7 MB to 32 devices, and their mean back")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    pyplot.savefig(CHART, metadata={"Date": None})
