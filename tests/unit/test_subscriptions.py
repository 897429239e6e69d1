from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from treecast_core.protocol.messages import Kind, Peer, Place, RoundConfig, Route
from treecast_core.protocol.names import ROOT
from treecast_core.relay.events import Fault
from treecast_core.relay.receiving.subscriptions import Ask, Dial, Leave, Subscriptions

DIGEST = bytes(32)
EVEN, ODD = 0b0101, 0b1010


def place(*stripes, reachable=False):
    routes = tuple(Route(tuple(map(Peer, [*parents, ROOT])), (), 1) for parents in stripes)
    return Place(DIGEST, 7, 1, DIGEST, routes, reachable=reachable, rate=600_000)


def child(where, linked=("a", "b", "c", ROOT)):
    progress = SimpleNamespace(config=RoundConfig("f", 7, 0, "m", 4 * 8192, DIGEST, 8192, DIGEST, DIGEST), missing=15)
    subscriptions = Subscriptions(progress, set(linked), where)
    return subscriptions, progress, subscriptions.follow(where, now=0)


def test_each_stripe_is_asked_of_its_parent_and_one_parent_is_asked_once():
    assert child(place("a", "b"))[2] == [Ask("a", EVEN, True), Ask("b", ODD, True)]
    assert child(place("a", "a"))[2] == [Ask("a", EVEN | ODD, True)]


def test_a_child_that_can_be_dialled_gives_its_parent_a_moment_to_do_so():
    assert child(place("a"), linked=())[2] == [Dial(Peer("a"))]
    subscriptions, _, first = child(place("a", reachable=True), linked=())

    assert (first, subscriptions.tick(0.5), subscriptions.tick(1.5)) == ([], [], [Dial(Peer("a"))])


def test_a_new_place_leaves_only_the_parents_that_it_drops():
    subscriptions, *_ = child(place("a", "b"))

    assert subscriptions.follow(place("a", "c"), 1) == [Leave("b"), Ask("a", EVEN, False), Ask("c", ODD, True)]


def test_a_silent_parent_is_blamed_and_its_stripe_goes_to_the_fallback():
    subscriptions, *_ = child(place("ac", "b"))
    subscriptions.on_heard("b", last_heard=5, round_trip=0.01)

    assert subscriptions.tick(5) == [
        Fault(7, Kind.PARENT_LOST, "it is silent", "a"),
        Leave("a", close_link=True),
        Ask("c", EVEN, True),
        Ask("b", ODD, False),
    ]


@pytest.mark.parametrize("excuse", ["we have its stripe", "the delay was ours"])
def test_a_parent_is_not_blamed_for_a_silence_that_is_not_its_fault(excuse):
    subscriptions, progress, _ = child(place("a"))
    if excuse == "we have its stripe":
        progress.missing = 0
    else:
        subscriptions.forgive_delay(60)

    assert subscriptions.tick(60) == []


def test_a_new_place_brings_back_a_parent_that_declined_but_never_one_that_lied():
    subscriptions, *_ = child(where := place("a", "b"))
    subscriptions.give_up("a", 1)
    subscriptions.give_up("b", 1, Kind.BAD_CHUNK)

    assert subscriptions.follow(where, 10) == [Ask("a", EVEN, True), Ask(ROOT, ODD, False)]


@pytest.mark.parametrize("has_answered", [False, True])
def test_only_a_link_that_has_answered_makes_its_closing_the_parents_fault(has_answered):
    subscriptions, *_ = child(place("a"))
    if has_answered:
        subscriptions.on_answer("a")

    assert any(isinstance(action, Fault) for action in subscriptions.on_link_closed("a", "", 1)) == has_answered


def test_neighbours_get_a_stream_once_they_are_linked_and_a_liar_never_again():
    subscriptions, *_ = child(replace(place("a"), neighbours=(Peer("b"), Peer("far"))))

    assert subscriptions.greet(["a", "b", "far"], 9, now=1) == [Ask("b", 0, True)]
    assert subscriptions.give_up("b", 1, Kind.BAD_CHUNK)[1:] == [Leave("b")]
    assert (subscriptions.greet(["b"], 9, now=99), subscriptions.widen()) == ([], [Dial(Peer("far"))])


def test_a_place_without_neighbours_ends_their_streams():
    subscriptions, *_ = child(replace(place("a"), neighbours=(Peer("b"),)))
    subscriptions.greet(["b"], 9, now=1)

    assert subscriptions.follow(place(""), 2) == [Leave("b"), Leave("a"), Ask(ROOT, EVEN | ODD, True)]
