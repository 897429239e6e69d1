"""python -m bench [CASE...]: runs the cases, and exits 1 if one misses its target."""

import os
import sys

from bench import results
from bench.cases import (  # noqa: F401
    broadcast,
    changing,
    channels,
    coding,
    commands,
    faults,
    fleets,
    networks,
    replies,
    resources,
    rounds,
    routers,
    scale,
)

if os.geteuid():
    sys.exit("The benchmark builds network namespaces, so it needs root.")
if unknown := set(sys.argv[1:]) - set(results.CASES):
    sys.exit(f"No such case: {', '.join(unknown)}. There are: {', '.join(results.CASES)}.")
all_met = True
for name in sys.argv[1:] or results.CASES:
    print(name, flush=True)
    figures = []
    for figure in results.CASES[name]():
        print(" ", " | ".join(figure.cells()), flush=True)
        figures.append(figure)
        all_met &= figure.met
    results.store(name, figures)
results.publish()
sys.exit(not all_met)
