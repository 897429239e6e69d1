import os
import pickle
import shutil
import signal
import stat
from hashlib import sha256

import pytest

from edge_agent import Models, ModelTimeout
from tests.harness import damage, mount_disk, until
from tests.weights import training
from treecast_core.relay.content import sources


def rounds_on(fleet, device):
    return [model.round for model in Models(fleet.home / device).all()]


def test_files_beside_a_model_are_never_taken_for_it(make_fleet):
    fleet, (first, second) = make_fleet(1, mbit=20), training(2)
    fleet.send(first, name="model.onnx")
    model = fleet.latest("d1")
    beside = [model.path.with_name(name) for name in ("model.onnx.sha256", "model.engine", "a", "z", ".hidden")]
    for path in beside:
        path.write_bytes(b"not the model")
    fleet.kill("d1")
    shutil.rmtree(fleet.home / "d1/seals")  # Release 0.2.0 stored none.

    assert fleet.latest("d1") == Models(fleet.home / "d1").wait_for(model.sha256) == model
    fleet.start_agent("d1")
    assert fleet.wait_online().send(second).wire_bytes < 0.6 * len(second)
    assert all(path.exists() for path in beside)


def edit_in_secret(path):
    before = path.stat()
    damage(path, 5000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = {
    "d1": lambda path: os.truncate(path, 1000),
    "d2": lambda path: damage(path, 5000),
    "d3": edit_in_secret,
    "d4": os.unlink,
    "d5": lambda path: shutil.rmtree(path.parent.parent),
}


def test_a_damaged_model_is_refused_at_once_and_then_mended(make_fleet):
    fleet = make_fleet(len(HARMS))
    result = fleet.send(file := fleet.file(300_000))
    (mine := fleet.latest("d2").path.with_name("model.engine")).write_text("mine")
    for device, harm in HARMS.items():
        fleet.processes[device].send_signal(signal.SIGSTOP)
        harm(fleet.latest(device).path)

        assert fleet.latest(device) is None
        with pytest.raises(ModelTimeout):
            Models(fleet.home / device).wait_for(result.sha256, timeout=0)
    for device in ("d3", "d4"):
        assert "round 1 is damaged or was deleted" in fleet.agent_cli("check", device, status=1).stdout
    for device in HARMS:
        fleet.processes[device].send_signal(signal.SIGCONT)

    fleet.wait_holding(file)
    until(lambda: {error.device for error in fleet.errors("stored_chunk")} == set(HARMS))
    assert mine.read_text() == "mine"


def test_readers_hash_only_a_file_that_was_touched_and_only_once(make_fleet, monkeypatch):
    fleet, hashed, real = make_fleet(1), [], sources.hash_model
    monkeypatch.setattr(sources, "hash_model", lambda path, manifest: hashed.append(path) or real(path, manifest))
    for _ in range(3):  # Rounds of one model share a file, and each new link changes how that looks.
        fleet.send(b"the same model")
    until(lambda: len(os.listdir(fleet.home / "d1/models")) == 2)
    fleet.send(b"another")
    until(lambda: len(os.listdir(fleet.home / "d1/models")) == 2)
    fleet.processes["d1"].terminate()  # It finishes what it is doing on disk.
    fleet.processes["d1"].wait()
    hashed.clear()
    assert (rounds_on(fleet, "d1"), hashed) == ([4, 3], [])

    os.utime(path := fleet.latest("d1").path, (0, 0))

    assert ([fleet.latest("d1").path for _ in range(3)], hashed) == ([path] * 3, [path])


def test_a_model_stays_for_as_long_as_a_program_holds_it(make_fleet):
    fleet = make_fleet(1)
    fleet.send(b"one")
    dropped = fleet.latest("d1")
    fleet.send(b"two")
    released = fleet.latest("d1")
    for model in (b"three", b"four", b"five"):
        fleet.send(model)
    until(lambda: rounds_on(fleet, "d1") == [5, 4, 2, 1])
    assert (dropped.path.read_bytes(), pickle.loads(pickle.dumps(dropped))) == (b"one", dropped)

    del dropped
    released.release()
    fleet.send(b"six")

    until(lambda: rounds_on(fleet, "d1") == [6, 5])


@pytest.mark.parametrize("mounted_on", ["", "models"], ids=["the folder", "models"])
def test_a_disk_with_room_for_two_models_gets_every_round_unless_the_spare_is_held(make_fleet, mounted_on):
    fleet = make_fleet(1, start=False)
    saved = shutil.copytree(fleet.home / "d1", fleet.home / "saved")
    mount_disk(fleet, fleet.home / "d1" / mounted_on, "2500k")
    shutil.copytree(saved, fleet.home / "d1", dirs_exist_ok=True)
    fleet.start()
    for _ in range(4):
        fleet.send(fleet.file(1_000_000))
    assert (rounds_on(fleet, "d1"), fleet.errors()) == ([4, 3], [])
    spare = Models(fleet.home / "d1").all()[1]

    result = fleet.coordinator.publish(file := fleet.file(1_000_000)).wait()

    assert "still hold the models of rounds 3" in result.missing["d1"]
    spare.release()
    fleet.wait_holding(file)


def test_a_disk_with_no_hard_links_or_modes_stores_rounds_and_rollbacks(make_fleet):
    fleet = make_fleet(1, start=False).start({"d1": "has a FAT disk"})
    old = fleet.file(100_000).read_bytes()
    for model in (old, b"newer"):
        fleet.send(model)

    assert fleet.send(old).wire_bytes == 0
    assert fleet.errors() == []


def test_the_group_can_reach_a_model_whatever_the_umask(make_fleet):
    fleet = make_fleet(1)
    fleet.kill("d1")
    fleet.start_agent("d1", umask=0o077)
    fleet.wait_online().send(b"model")

    path = fleet.latest("d1").path
    seal = fleet.home / "d1/seals" / f"1-{sha256(b'model').hexdigest()}"
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, seal, path.parent, path.parent.parent, seal.parent)]
    assert modes == [0o440, 0o640, 0o750, 0o750, 0o750]
