import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.flower import Federation, rounds_in
from edge_agent import Models
from tests.harness import free_port, until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fast"]])
def test_fedavg_with_pytorch_learns_the_digits_without_the_device_that_drops_out(options, make_fleet):
    fleet, program = make_fleet(4), (sys.executable, EXAMPLES / "fedavg.py")
    for shard, device in enumerate(fleet.ids):
        variables = os.environ | {"TREECAST_AGENT_DIR": str(fleet.home / device), "OMP_NUM_THREADS": "1"}
        fleet.spawn(f"trainer{shard}", *program, "device", shard, env=variables)

    output = subprocess.check_output(
        [*program, "server", *options], env=os.environ | {"TREECAST_DIR": str(fleet.folder)}, text=True
    )

    assert float(re.findall(r"3 devices, loss \S+, accuracy (\S+)", output)[-1]) > 0.9
    assert "without d1: it has not replied" in output


def test_flower_gives_the_same_model_with_and_without_treecast_on_a_mixed_fleet(make_fleet):
    fleet, names = make_fleet(2), itertools.count()
    (home := fleet.home / "flower").mkdir()
    federation = Federation(
        lambda _host, *words, **options: fleet.spawn(f"flower/{next(names)}", *words, **options),
        home,
        f"127.0.0.1:{free_port()}",
        fleet.folder,
        [fleet.home / "d1", fleet.home / "d2", fleet.home / "no agent here"],
        [free_port() for _ in range(3)],
    )

    plain, carried = (federation.run(nodes=3, rounds=2, treecast=treecast) for treecast in (False, True))

    assert len(rounds_in(plain)) == 3, plain
    assert rounds_in(plain)[-1][1] > 0.7
    assert [each[2] for each in rounds_in(carried)] == pytest.approx(
        [each[2] for each in rounds_in(plain)], rel=1e-5
    ), carried
    assert carried.count("summed 2 replies on the way") == 2
    assert carried.count("carries the model to 2 nodes") == 2
    assert "no agent is online" in carried
    assert [(each["channel"][:7], each["delivered"]) for each in fleet.json("rounds")] == [("flower-", 2)] * 2
    until(lambda: not Models(fleet.home / "d2").channels())
