import shutil

import pytest

from tests.harness import damage, until
from tests.weights import training

SIZE = 1_000_000


def test_the_second_round_travels_as_a_difference_and_publish_says_so(make_fleet):
    fleet, (first, second, third) = make_fleet(4, mbit=20), training(3)
    fleet.send(first)

    assert fleet.send(b"a header has grown" + second).wire_bytes < 0.6 * 4 * SIZE

    (file := fleet.home / "third").write_bytes(third)
    assert "and saved 2." in fleet.cli("publish", file).stdout
    assert fleet.errors("bad_coding") == []


def test_devices_with_different_bases_or_none_share_a_round(make_fleet):
    fleet, models = make_fleet(6, mbit=20), list(training(3))
    fleet.send(models[0], ["d1", "d2"])
    fleet.send(models[1], ["d3", "d4"])

    assert fleet.send(models[2]).wire_bytes < 0.95 * 6 * SIZE
    assert fleet.errors("bad_coding") == fleet.errors("bad_chunk") == []


@pytest.mark.parametrize("where", ["d1", "d3", "coordinator", "lost"])
def test_a_bad_base_costs_only_time_and_blames_nobody(make_fleet, where):
    fleet, (first, second) = make_fleet(4, mbit=20), training(2)
    base = fleet.send(first, topology="binary").sha256
    if where == "lost":
        shutil.rmtree(fleet.latest("d1").path.parent)
    else:
        damage(
            fleet.folder / "models" / base if where == "coordinator" else fleet.latest(where).path,
            *range(0, SIZE, SIZE // 4),
        )

    fleet.send(second, topology="binary")

    assert fleet.errors("bad_chunk") == []
    if where != "lost":
        assert {error.device for error in until(lambda: fleet.errors("bad_base"))} == {where}
