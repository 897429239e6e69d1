import itertools
import re
import subprocess
import sys
from pathlib import Path

from bench.flower import Federation, rounds_in
from edge_agent import Models
from tests.harness import free_port, until

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_fedavg_on_the_plain_api_learns_the_digits(make_fleet):
    fleet, program = make_fleet(2), (sys.executable, EXAMPLES / "fedavg.py")
    for shard, device in enumerate(fleet.ids):
        fleet.spawn(f"client{shard}", *program, "client", fleet.home / device, fleet.home, shard)

    output = subprocess.check_output([*program, "server", fleet.folder, fleet.home], text=True)

    assert float(re.findall(r"2 devices, accuracy (\S+)", output)[4]) > 0.85


def test_flower_gives_the_same_bytes_with_and_without_treecast_on_a_mixed_fleet(make_fleet):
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
    assert [digest for _, _, digest in rounds_in(carried)] == [digest for _, _, digest in rounds_in(plain)], carried
    assert carried.count("carries the model to 2 nodes") == 2
    assert "no agent is online" in carried
    assert [(each["channel"][:7], each["delivered"]) for each in fleet.json("rounds")] == [("flower-", 2)] * 2
    until(lambda: not Models(fleet.home / "d2").channels())
