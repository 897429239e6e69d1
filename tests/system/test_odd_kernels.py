from tests.harness import until


def test_a_device_works_where_the_kernel_refuses_every_tuning_option(make_fleet):
    fleet = make_fleet(2, start=False, mbit=8).start(dict.fromkeys(["d1", "d2"], "has a bare kernel"))

    fleet.send(fleet.file(500_000))

    until(lambda: fleet.device("d1").reachable)
    assert fleet.errors() == []
