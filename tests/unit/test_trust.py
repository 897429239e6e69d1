from hashlib import sha256

import pytest

from coordinator.admin.signer import Signer
from treecast_core.errors import Untrusted
from treecast_core.protocol.messages import Assignment, Bulletin, Peer, Place, RoundConfig, Route, decode, encode
from treecast_core.protocol.trust import Label, Stale, Trust

SIGNER, MINE = Signer.generate(), b"m" * 32


def assignment(number, revision=1, signer=SIGNER, certificate=MINE, fleet="f", name="model", channel="default"):
    config = encode(RoundConfig(fleet, number, 0, name, 0, MINE, 8192, MINE, MINE, channel))
    place = Place(sha256(config).digest(), number, revision, certificate, (Route((Peer("a"),), (), 1),))
    return Assignment(signer.sign(Label.CONFIG, config), signer.sign(Label.PLACE, encode(place)))


@pytest.fixture
def trust():
    trust = Trust("f", MINE, SIGNER.public_key)
    trust.accept_assignment(assignment(5, revision=3))
    return trust


@pytest.mark.parametrize(
    ("spoilt", "error"),
    [
        (assignment(4, revision=9), Stale),
        (assignment(5, revision=2), Stale),
        (assignment(5, revision=4, name="another"), Stale),
        (assignment(6, signer=Signer.generate()), Untrusted),
        (assignment(6, certificate=b"x" * 32), Untrusted),
        (assignment(6, fleet="other"), Untrusted),
        (Assignment(assignment(7).config, assignment(6).place), Untrusted),
        (Assignment(SIGNER.sign(Label.PLACE, assignment(6).config.payload), assignment(6).place), Untrusted),
    ],
)
def test_a_spoilt_assignment_changes_nothing(trust, spoilt, error):
    with pytest.raises(error):
        trust.accept_assignment(spoilt)

    assert (trust.mark("default").round, trust.mark("default").revision) == (5, 3)


def test_a_retired_key_cannot_start_a_chain_of_its_own(trust):
    bulletin, current = Bulletin("f", b"", (), ()), SIGNER.rotated().rotated()
    trust.accept_keys(current.key_message(bulletin))

    for rival in (SIGNER, SIGNER.rotated().rotated().rotated()):
        with pytest.raises(Untrusted):
            trust.accept_keys(rival.key_message(bulletin))
    assert (trust.key, trust.generation) == (current.public_key, 2)


def test_a_replayed_bulletin_takes_back_no_revocation(trust):
    ticket = assignment(5).place
    assert trust.check_ticket(ticket, MINE) == decode(ticket.payload, Place)

    for revoked in ((MINE,), ()):
        trust.accept_keys(SIGNER.key_message(Bulletin("f", b"", (), revoked)))

    with pytest.raises(Untrusted):
        trust.check_ticket(ticket, MINE)


def test_rounds_go_up_in_each_channel_by_itself(trust):
    trust.accept_assignment(assignment(3, channel="other"))
    trust.accept_assignment(assignment(9, channel="other"))
    trust.accept_assignment(assignment(6))

    with pytest.raises(Stale):
        trust.accept_assignment(assignment(8, channel="other"))
