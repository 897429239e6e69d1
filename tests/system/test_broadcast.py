import json
import os
import re
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from coordinator import UsageError
from coordinator.admin.signer import Signer
from edge_agent import Models, ModelTimeout
from tests.harness import Fleet, run, until
from tests.harness.fleet import BIN
from treecast_core.protocol.trust import Label


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("a fleet é") / ("long" * 30), 7) as fleet:
        yield fleet.start()


@pytest.mark.parametrize("size", [0, 1, 8191, 8192, 3 * 8192, 3_000_001])
@pytest.mark.parametrize("topology", ["striped", "binary"])
def test_every_device_gets_exactly_the_file(fleet, size, topology):
    file = fleet.file(size, "mon modèle $(x).bin")

    result = fleet.json("publish", file, "--topology", topology)

    assert (result["delivered"], result["missing"]) == (fleet.ids, {})
    assert result["sha256"] == sha256(file.read_bytes()).hexdigest()
    fleet.assert_holding(file)
    stored = fleet.latest("d7")
    assert (stored.path.name, stored.round, stat.S_IMODE(stored.path.stat().st_mode)) == (
        file.name,
        result["round"],
        0o440,
    )


def test_show_gives_the_signed_config_and_a_complete_binary_tree(fleet):
    data = fleet.file(100_000).read_bytes()
    fleet.send(data, topology="binary")

    shown = fleet.json("show")

    step, (tree,) = shown["chunk_size"], shown["trees"]
    assert shown["chunk_sha256"] == [sha256(data[at : at + step]).hexdigest() for at in range(0, len(data), step)]
    assert [len(node["children"]) for node in tree] == [2, 2, 2, 1, 0, 0, 0, 0]
    assert (tree[0]["id"], all(node["address"] for node in tree)) == ("coordinator", True)
    config = bytes.fromhex(shown["config"])
    key = Ed25519PublicKey.from_public_bytes(Signer.load(fleet.folder).public_key)
    key.verify(bytes.fromhex(shown["signature"]), Label.CONFIG.value + config)
    assert shown["config_sha256"] == sha256(config).hexdigest()
    assert "└─" in fleet.cli("show").stdout


def test_only_selected_devices_get_a_round(fleet):
    file = fleet.file(50_000)

    assert fleet.json("publish", file, "--to", "d2, d5,d2")["delivered"] == ["d2", "d5"]

    assert [device for device in fleet.ids if fleet.holds(device, file)] == ["d2", "d5"]
    status = {device["id"]: device for device in fleet.json("status")["devices"]}
    assert (status["d2"]["sha256"], status["d2"]["online"]) == (sha256(file.read_bytes()).hexdigest(), True)


def test_a_seed_repeats_a_sample(fleet):
    samples = [fleet.json("publish", fleet.file(10), "--sample", 3, "--seed", seed)["delivered"] for seed in (1, 1, 2)]

    assert len(samples[0]) == 3
    assert samples[0] == samples[1] != samples[2]


def test_selection_by_site_and_label_follows_later_changes(fleet):
    fleet.cli("set", "d1", "d2", "--site", "lab", "--label", "gpu,blue")
    fleet.cli("set", "d2", "d3", "--no-label", "gpu", "--label", "blue")

    assert fleet.json("publish", fleet.file(10), "--site", "lab")["delivered"] == ["d1", "d2"]
    assert fleet.json("publish", fleet.file(10), "--label", "blue")["delivered"] == ["d1", "d2", "d3"]
    assert fleet.json("publish", fleet.file(10), "--label", "blue", "--label", "gpu")["delivered"] == ["d1"]
    fleet.cli("set", "d1", "d2", "--site", "")
    assert fleet.device("d1").site is None


def test_an_old_model_published_again_needs_no_transfer(fleet):
    old = os.urandom(300_000)
    fleet.send(old)
    fleet.send(os.urandom(300_000))

    again = fleet.send(old)

    assert (again.wire_bytes, fleet.latest("d1").round) == (0, again.round)


def test_a_dry_run_shows_the_plan_and_starts_nothing(fleet):
    before = fleet.view().round

    text = fleet.cli("publish", fleet.file(1_000_000), "--dry-run").stdout

    assert "─ d7" in text
    assert re.search(r"Expected time: [\d.]+ s, limited by (the \w+ of \w+|all uplinks together)", text), text
    assert fleet.view().round == before


def test_latest_and_wait_print_the_path(fleet):
    first = fleet.send(b"first")
    waiter = subprocess.Popen(
        [BIN / "treecast-agent", "wait", "--after", str(first.round)],
        env={"TREECAST_AGENT_DIR": str(fleet.home / "d1")},
        stdout=subprocess.PIPE,
    )
    fleet.cli("publish", "/dev/stdin", input="second")

    newest = f"{fleet.latest('d1').path}\n"
    assert waiter.communicate()[0].decode() == fleet.agent_cli("latest", "d1").stdout == newest
    assert fleet.holds("d1", b"second")
    assert f"/{first.round}-" in fleet.agent_cli("wait", "d1", "--sha256", first.sha256.upper()).stdout
    assert "within 0.1 s" in fleet.agent_cli("wait", "d1", "--sha256", "0" * 64, "--timeout", 0.1, status=1).stderr
    with pytest.raises(ModelTimeout):
        Models(fleet.home / "d1").wait_for("0" * 64, timeout=0)


def test_threads_publish_overlapping_rounds_to_different_devices(fleet):
    with ThreadPoolExecutor(7) as pool:
        results = list(pool.map(lambda device: fleet.send(os.urandom(400_000), [device]), fleet.ids))

    assert len({result.round for result in results}) == 7


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["missing.bin"], 2, "No such file"),
        (["/"], 2, "plain UTF-8 name"),
        ([""], 2, "path is empty"),
        (["FILE", "--channel", "a/b"], 2, "not a valid channel name"),
        (["FILE", "--metadata", "lr"], 2, "KEY=VALUE"),
        (["FILE", "--name", "../x"], 2, "with no slash"),
        (["FILE", "--standing", "--sample", "1"], 2, "cannot be standing"),
        (["/dev/zero"], 2, "not a file"),
        (["FILE", "--to", "d11"], 2, "Did you mean 'd1'"),
        (["FILE", "--to", "a/b"], 2, "not a valid device id"),
        (["FILE", "--to", ""], 2, "names no device id"),
        (["FILE", "--site", ""], 2, "names no site"),
        (["FILE", "--label", ","], 2, "names no label"),
        (["FILE", "--label", "none"], 2, "No enrolled device"),
        (["FILE", "--seed", "1"], 2, "repeats a sample"),
        (["FILE", "--site", "moon"], 2, "No device is at"),
        (["FILE", "--sample", "8"], 1, "7 are online"),
        (["FILE", "--quorum", "8"], 2, "more than the 7"),
        (["FILE", "--quorum", "0.9"], 2, "such as 90%"),
        (["FILE", "--timeout", "nan"], 2, "number of seconds"),
    ],
)
def test_bad_arguments_get_one_message_and_start_no_round(fleet, words, status, message):
    before, words = fleet.view().round, [fleet.file(10) if word == "FILE" else word for word in words]

    assert message in fleet.cli("publish", *words, status=status).stderr
    assert fleet.view().round == before


@pytest.mark.parametrize("quorum", [0, 8, 1.5, 0.0, float("nan"), "90%"])
def test_the_api_refuses_a_quorum_that_means_nothing(fleet, quorum):
    with pytest.raises(UsageError, match="quorum"):
        fleet.coordinator.publish(b"x").wait(quorum)


def test_a_file_that_is_being_written_is_refused(fleet):
    file, done = fleet.file(40_000_000), threading.Event()

    def keep_writing():
        with file.open("ab", buffering=0) as growing:
            while not done.wait(0.0005):
                growing.write(b"x")

    threading.Thread(target=keep_writing).start()
    try:
        assert "changed while it was read" in fleet.cli("publish", file, status=1).stderr
    finally:
        done.set()
    assert not list(fleet.folder.glob("models/new-*"))


def test_a_quorum_returns_without_an_offline_device_which_catches_up_from_its_peers(make_fleet):
    fleet = make_fleet(4, mbit=20)
    fleet.kill("d4")
    until(lambda: not fleet.device("d4").online)
    file = fleet.file(1_500_000)

    assert fleet.json("publish", file, "--quorum", "75%", "--grace", 0.2)["missing"] == {"d4": "offline"}
    failed = fleet.cli("publish", file, "--json", status=1)
    assert (json.loads(failed.stdout)["missing"], "d4: offline" in failed.stderr) == ({"d4": "offline"}, True)
    assert fleet.device("d4").missed == 1

    fleet.start_agent("d4")
    fleet.wait_holding(file, "d4")
    assert {tree["d4"] for tree in fleet.parents()} - {"coordinator"}
    until(lambda: fleet.device("d4").missed == 0)


def test_a_timeout_names_who_is_missing_and_the_round_goes_on(make_fleet):
    fleet = make_fleet(1, mbit=2)
    file = fleet.file(600_000)

    assert "d1: in progress" in fleet.cli("publish", file, "--timeout", 0.1, status=1).stderr
    fleet.wait_holding(file)


def test_the_demo_trains_or_sends_a_file_and_cleans_up(tmp_path):
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}}

    accuracies = list(map(int, re.findall(r"accuracy (?:of )?(\d+)%", run("treecast", "demo", **options).stdout)))

    assert len(accuracies) == 5 and accuracies == sorted(accuracies) and accuracies[-1] > 80
    assert "reached 8 of 8 devices" in run("treecast", "demo", __file__, **options).stdout
    assert not list(tmp_path.iterdir())
