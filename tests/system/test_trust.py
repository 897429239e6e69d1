import os
from hashlib import sha256

import pytest
from msgspec.structs import replace

from coordinator import settings
from coordinator.admin.signer import Signer
from tests.harness import until
from tests.harness.peers import MqttPeer, ask_for_chunks
from treecast_core.protocol.messages import (
    Assignment,
    Assignments,
    Bulletin,
    Place,
    Position,
    RoundConfig,
    Status,
    decode,
    encode,
)
from treecast_core.protocol.names import Topics
from treecast_core.protocol.trust import Label
from treecast_core.system.bundle import device_credentials

TOPICS = Topics("test")


def lying_broker(fleet):
    """With the coordinator's connection, but not its signing key, we can do what a hostile broker could."""
    fleet.kill("coordinator")
    return MqttPeer(fleet, settings.credentials(fleet.folder))


def retained(fleet):
    with lying_broker(fleet) as broker:
        messages = broker.retained()
    fleet.start_coordinator()
    return messages


def only_assignment(payload):
    (assignment,) = decode(payload, Assignments).items
    return assignment


def resigned(payload, signer, **changes):
    old = only_assignment(payload)
    config = encode(replace(decode(old.config.payload, RoundConfig), **changes))
    place = replace(decode(old.place.payload, Place), config_sha256=sha256(config).digest(), round=changes["round"])
    return encode(
        Assignments((Assignment(signer.sign(Label.CONFIG, config), signer.sign(Label.PLACE, encode(place))),))
    )


def refuses(fleet, kind, *messages):
    with lying_broker(fleet) as broker:
        for topic, payload in messages:
            broker.publish(topic, payload)
        until(lambda: kind in (fleet.home / "d1.log").read_text())
    fleet.start_coordinator()
    until(lambda: fleet.errors(kind))  # Reported while the coordinator was away, and not lost.


def test_a_device_refuses_a_replayed_round_a_forged_config_and_a_swapped_key(make_fleet):
    fleet, forger, topic = make_fleet(1), Signer.generate(), TOPICS.config("d1")
    fleet.send(b"one")
    first = retained(fleet)[topic]
    fleet.send(b"two")

    refuses(fleet, "old_round", (topic, first))
    refuses(fleet, "bad_config", (topic, resigned(first, forger, round=9)))
    swapped = forger.key_message(Bulletin("test", b"epoch", (), ()))
    refuses(fleet, "bad_key", (TOPICS.key, swapped), (topic, resigned(first, forger, round=9)))

    assert (fleet.latest("d1").round, fleet.holds("d1", b"two")) == (2, True)
    assert fleet.send(b"three").round == 3


def test_a_truncated_state_file_neither_stops_the_agent_nor_lets_an_old_round_in(make_fleet):
    fleet, topic = make_fleet(1), TOPICS.config("d1")
    fleet.send(b"one")
    first = retained(fleet)[topic]
    fleet.send(b"two")
    fleet.kill("d1")
    for state in (fleet.home / "d1/state").iterdir():
        os.truncate(state, 7)
    (fleet.home / "d1/models").rename(fleet.home / "elsewhere")  # So that nothing else remembers round 2.

    with lying_broker(fleet) as broker:
        broker.publish(topic, first)
        fleet.start_agent("d1")
        until(lambda: "old_round" in (fleet.home / "d1.log").read_text())
    fleet.start_coordinator()

    fleet.wait_holding(b"two")


def test_a_file_hash_that_the_chunks_do_not_add_up_to_is_reported_and_nothing_is_stored(make_fleet):
    fleet = make_fleet(1)
    fleet.send(b"one")
    genuine = retained(fleet)[TOPICS.config("d1")]
    wrong = resigned(genuine, Signer.load(fleet.folder), round=2, sha256=b"x" * 32)
    (fleet.home / "d1/incoming" / f"{(b'x' * 32).hex()}.part").write_bytes(b"one")

    refuses(fleet, "file_hash", (TOPICS.config("d1"), wrong))

    assert fleet.latest("d1").round == 1


def test_only_the_owner_of_a_place_in_the_round_gets_a_chunk(make_fleet):
    fleet, other = make_fleet(3), make_fleet(1, start=False, name="other")
    fleet.send(b"for all")
    old = only_assignment(retained(fleet)[TOPICS.config("d3")]).place
    fleet.send(b"secret", ["d1", "d2"])
    ticket = only_assignment(retained(fleet)[TOPICS.config("d2")]).place
    d2, d3, stranger = map(device_credentials, (fleet.home / "d2", fleet.home / "d3", other.home / "d1"))
    relay, root = fleet.device("d1").address, f"127.0.0.1:{fleet.settings.relay_port}"

    assert ask_for_chunks(d3, relay, old) == []
    for address in (relay, root):
        assert [chunk.data for chunk in ask_for_chunks(d2, address, ticket)] == [b"secret"]
        assert ask_for_chunks(d3, address, ticket) == []
        assert ask_for_chunks(stranger, address, ticket, trusting=d2.authority) == []


def test_the_acl_keeps_a_device_to_its_own_topics(make_fleet):
    fleet = make_fleet(2)
    fleet.send(b"one")
    fleet.kill("d1")

    with MqttPeer(fleet, device_credentials(fleet.home / "d1")) as device:
        assert set(device.retained()) == {TOPICS.key, TOPICS.config("d1")}
        for topic in (TOPICS.key, TOPICS.config("d1"), TOPICS.status("d2"), TOPICS.errors("d2")):
            assert not device.publish(topic, b"x")
        assert device.publish(TOPICS.errors("d1"), b"\x01garbage")
        epoch = decode(decode(device.messages[TOPICS.key], tuple)[2][0], Bulletin).epoch
        assert device.publish(
            TOPICS.status("d1"),
            encode(Status(b"", True, epoch, positions=(Position("default", 10**9, 1, failure="\x1b[2J"),))),
        )
        until(lambda: fleet.device("d1").online)

    assert fleet.send(b"two", ["d2"]).round == 2  # A bare claim moves no counter.


@pytest.mark.parametrize("how", ["revoke", "replace"])
def test_a_revoked_certificate_loses_the_broker_and_its_peers_in_mid_round(make_fleet, how):
    fleet = make_fleet(4, mbit=2, supervised=True)
    file, old = fleet.file(1_500_000), device_credentials(fleet.home / "d1")
    fleet.coordinator.publish(file)
    fleet.wait_written("d1", 50_000)
    state = max((fleet.home / "d1/state").glob("channel-*")).read_bytes()
    ticket = decode(decode(state, dict)["assignment"], Assignment).place

    fleet.cli("revoke", "d1") if how == "revoke" else fleet.cli(
        "enroll", "--out", fleet.home / "new", "--replace", "d1"
    )

    fleet.wait_holding(file, "d2", "d3", "d4")
    assert fleet.latest("d1") is None
    with MqttPeer(fleet, old) as connection:
        assert not connection.connected
    for address in (fleet.device("d2").address, f"127.0.0.1:{fleet.settings.relay_port}"):
        assert ask_for_chunks(old, address, ticket) == []
    assert "refuses our certificate" in fleet.agent_cli("check", "d1", status=1).stdout
    if how == "replace":
        fleet.start_agent("new/d1", stdout=None, stderr=None)
        fleet.wait_holding(file, "new/d1")
    else:
        assert fleet.send(b"next").delivered == ["d2", "d3", "d4"]


def test_a_device_follows_rotations_that_it_slept_through_and_then_refuses_the_old_key(make_fleet):
    fleet, topic = make_fleet(2, mbit=4), TOPICS.config("d1")
    fleet.send(b"one")
    old_key, messages = Signer.load(fleet.folder), retained(fleet)
    fleet.kill("d1")
    fleet.coordinator.publish(file := fleet.file(1_000_000))
    for _ in range(3):
        fleet.cli("rotate-key")
    fleet.start_agent("d1")
    fleet.wait_holding(file)
    fleet.kill("d1")
    fleet.start_agent("d1")

    refuses(fleet, "bad_key", (TOPICS.key, messages[TOPICS.key]))
    refuses(fleet, "bad_config", (topic, resigned(messages[topic], old_key, round=9)))

    assert fleet.latest("d1").round == 2


def test_a_coordinator_whose_key_is_out_of_date_is_told_so(make_fleet):
    fleet = make_fleet(1)
    outdated = Signer.load(fleet.folder)
    fleet.cli("rotate-key")
    fleet.send(b"one")
    fleet.kill("coordinator")
    outdated.save(fleet.folder)

    fleet.start_coordinator()

    until(lambda: "refuses the signing key" in (fleet.device("d1").problem or ""))
    assert "refuses the signing key" in fleet.cli("publish", fleet.file(9), status=1).stderr
