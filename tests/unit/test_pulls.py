import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from treecast_core.relay.content import chunks
from treecast_core.relay.receiving.pulls import Pulls
from treecast_core.relay.receiving.source import FIRST_WINDOW
from treecast_core.relay.sending.seeding import Seeding, Taker
from treecast_core.relay.tempo import Tempo

COUNT = 100
ALL = chunks.everything(COUNT)


class Child(Pulls):
    """Its parent is to push everything, and it has the neighbours a and b."""

    def __init__(self, seed=0):
        self.file = SimpleNamespace(config=SimpleNamespace(chunks=COUNT), missing=ALL)
        super().__init__(self.file, 500, Tempo(), 0, random.Random(seed))
        for name, wanted in (("parent", ALL), ("a", 0), ("b", 0)):
            self.subscribe(name, wanted, 0.01, again=True)

    def at(self, now):
        self.tick(0, 0, now, is_held_up=False)
        return {name: pull for name, pull in self.take().items() if pull.pulled or pull.claimed}

    def receive(self, name, index, now):
        self.on_chunk(name, index, now)
        self.file.missing &= ~(1 << index)
        self.on_checked(index)


def test_nothing_is_pulled_or_wanted_while_the_parent_keeps_up():
    child = Child()
    for index in range(COUNT):
        child.on_news("a", chunks.everything(index + 1), 0, index / 10)
        assert child.at(index / 10) == {}
        child.receive("parent", index, index / 10 + 0.05)

    assert not child.is_hungry


def test_what_the_parent_sheds_is_pulled_at_once_and_the_rarest_first():
    child = Child()
    child.on_news("a", ALL, 0, 0)
    child.on_news("b", ALL ^ 0b111, 0, 0)
    child.on_news("parent", 0, ALL, 0)

    assert (child.at(0)["a"].pulled, child.is_starved) == (0b111, True)


def test_a_late_chunk_is_pulled_only_once_the_parent_has_let_go_of_it():
    child = Child()
    child.on_news("a", 0b1, 0, 0)
    child.at(0)
    assert {name: (pull.claimed, pull.pulled) for name, pull in child.at(1).items()} == {"parent": (0b1, 0)}
    assert child.at(1.1) == {}

    child.on_news("parent", 0, 0b1, 1.1)

    assert child.at(1.1)["a"].pulled == 0b1


def test_a_parent_that_answers_no_claim_is_not_waited_for():
    child = Child()
    child.on_news("a", 0b1, 0, 0)
    child.at(0)
    child.at(1)

    assert child.at(3)["a"].pulled == 0b1


def test_a_neighbour_that_offers_everything_and_never_answers_costs_only_its_first_window():
    child, taken = Child(), 0
    child.on_news("a", ALL, 0, 0)
    for tick in range(100):
        if claim := child.at(tick / 10).get("parent"):
            taken |= claim.claimed
            child.on_news("parent", 0, claim.claimed, tick / 10)

    assert 0 < taken.bit_count() <= 2 * FIRST_WINDOW


@given(st.integers(), st.sets(st.sampled_from(["parent", "a"])))
def test_one_honest_source_is_enough_and_few_chunks_are_asked_for_twice(seed, deaf):
    rng, child, pulled = random.Random(seed), Child(seed), 0
    for name in ("a", "b"):
        child.on_news(name, ALL, 0, 0)
    for now in (tick / 10 for tick in range(600)):
        for name, pull in child.at(now).items():
            pulled += pull.pulled.bit_count()
            if name not in deaf:
                child.on_news(name, 0 if name == "parent" else ALL, pull.claimed, now)
                for index in chunks.members(pull.pulled):
                    child.receive(name, index, now + rng.random() / 10)

    assert (child.file.missing, pulled <= COUNT + FIRST_WINDOW) == (0, True)


EVEN = chunks.stripe(0, 2, COUNT)


class Root(Seeding):
    """Two children that relay a stripe each, and a neighbour."""

    def __init__(self):
        super().__init__(COUNT, Tempo(), 0, lambda: None)
        self.even, self.odd, self.other = Taker(0, relays=EVEN), Taker(0, relays=ALL ^ EVEN), Taker(0)
        self.planned = {self.even: EVEN, self.odd: ALL ^ EVEN, self.other: 0}

    def run(self, ticks, reading, passing):
        """Returns what each got. Those that are reading take a chunk in each tick."""
        got = dict.fromkeys(self.planned, 0)
        for now in (tick / 20 for tick in range(ticks)):
            self.tick(self.planned, now)
            for taker in reading:
                if choices := self.choices(taker, self.planned[taker]):
                    bit = 1 << (index := next(chunks.members(choices)))
                    self.on_sent(taker, index, now, as_planned=bool(self.planned[taker] & bit))
                    self.planned[taker] &= ~bit
                    got[taker] |= bit
                if taker in passing:
                    self.on_passed_on(taker, got[taker], now)
        return got


def test_prompt_children_get_every_first_copy_and_nothing_is_offered_before_the_last():
    root = Root()
    got = root.run(45, root.planned, passing=root.planned)
    assert (got[root.other], root.offered) == (0, 0)

    root.run(10, root.planned, passing=root.planned)

    assert root.offered == ALL


def test_the_stripe_of_a_child_that_passes_nothing_on_goes_to_others_with_what_it_kept():
    root = Root()

    got = root.run(100, root.planned, passing=[root.even, root.other])

    assert got[root.odd].bit_count() < 15
    assert got[root.even] | got[root.other] == ALL


def test_a_stripe_waits_for_one_that_lags_but_not_for_long():
    root = Root()

    got = root.run(100, [root.even, root.other], passing=root.planned)

    assert (got[root.even] | got[root.other], root.withheld(root.even)) == (ALL, ALL ^ EVEN)


def test_a_metered_neighbour_gets_no_first_copy_to_pass_on():
    root = Root()
    root.other.may_relay = False

    assert root.run(100, root.planned, passing=[root.even, root.other])[root.other] == 0


def test_a_relay_that_falls_silent_is_named_once():
    root = Root()
    root.run(5, root.planned, passing=root.planned)
    root.on_sent(root.odd, 51, 0.3, as_planned=True)

    assert [root.take_stalled(root.odd, now) for now in (0.4, 1, 2)] == [False, True, False]


def test_once_the_root_offers_a_chunk_a_child_that_it_will_not_push_to_is_told_to_pull_it():
    root = Root()
    root.run(100, root.planned, passing=[root.even, root.other])

    assert (root.choices(root.odd, EVEN), root.withheld(root.odd)) == (0, ALL)


def test_an_outage_leaves_the_beat_short():
    tempo = Tempo()
    for count, seconds in ((10, 1), (10, 600), (11, 601)):
        tempo.note_chunks("a round", count, seconds)
        tempo.tick(0, 0)

    assert tempo.beat < 4


def test_two_rounds_at_half_the_pace_give_the_beat_of_one():
    alone, shared = Tempo(), Tempo()
    alone.note_chunks("a", 19, 2)
    for flow in "ab":
        shared.note_chunks(flow, 9, 2)
    for tempo in (alone, shared):
        tempo.tick(0, 0)

    assert shared.beat == alone.beat
