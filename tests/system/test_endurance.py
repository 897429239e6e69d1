import os

import psutil

from coordinator import settings
from coordinator.registry import KEPT_ROUNDS, Registry
from tests.harness import until
from tests.harness.peers import MqttPeer
from tests.weights import training


def test_nothing_grows_over_two_hundred_rounds(make_fleet):
    fleet, models = make_fleet(3), training(320, count=20_000)
    processes = [psutil.Process(process.pid) for process in fleet.processes.values()]

    def after(rounds):
        for number in range(rounds):
            fleet.send(next(models), fleet.ids if number % 2 else fleet.ids[:2], topology="binary")
        until(lambda: all(len(os.listdir(fleet.home / device / "models")) == 2 for device in fleet.ids))
        files = sum(len(names) for _, _, names in os.walk(fleet.home))
        return files, [each.num_fds() for each in processes], [each.memory_info().rss for each in processes]

    files, fds, memory = after(KEPT_ROUNDS + 20)
    later_files, later_fds, later_memory = after(200)

    assert later_files <= files + 3
    assert all(later <= first + 4 for first, later in zip(fds, later_fds, strict=True))
    assert all(later < first + (4 << 20) for first, later in zip(memory, later_memory, strict=True))
    assert len(Registry(fleet.folder).round_numbers()) == KEPT_ROUNDS
    fleet.kill("coordinator")
    with MqttPeer(fleet, settings.credentials(fleet.folder)) as broker:
        assert len(broker.retained()) == 1 + 2 * len(fleet.ids)
