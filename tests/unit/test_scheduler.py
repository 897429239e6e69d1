from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecast_core.protocol.messages import Signed
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import CodedChunk
from treecast_core.relay.limit import RateLimit
from treecast_core.relay.sending.scheduler import Scheduler
from treecast_core.relay.sending.streams import Coverage, SendQueue, SendStream, Terms
from treecast_core.relay.tempo import Tempo
from treecast_core.relay.wire.credit import ReceiveWindow
from treecast_core.relay.wire.frames import CHUNK_OVERHEAD_BYTES, FrameReader, Request, Subscribe

COUNT, SIZE = 1000, 10_000
COST = SIZE + CHUNK_OVERHEAD_BYTES


def stream(number, credit=1 << 40, pushed=COUNT, neighbours=(), coverage=None):
    request = Subscribe(number, Signed(b"", bytes(64)), chunks.to_bitmap(chunks.everything(pushed)), credit)
    (made := SendStream(request, Tempo())).update(request)
    file = SimpleNamespace(everything=chunks.everything(COUNT), have=chunks.everything(COUNT), hashes=b"")
    made.serve(Terms(file, SimpleNamespace(neighbours=neighbours), coverage or Coverage(), False, False), None)
    return made


def first_ready(each):
    return (next(chunks.members(each.upcoming)), CodedChunk(b"", bytes(SIZE))) if each.upcoming else None


def scheduler_for(*queues, limit=0, has_room=lambda *_: True):
    scheduler = Scheduler(first_ready, has_room, RateLimit(limit, 0.02))
    for queue in queues:
        scheduler.wake(queue)
    return scheduler


def queue_of(*streams):
    return SendQueue({each.request.stream: each for each in streams})


def sent_at(scheduler, now, most=10**6):
    """The streams of the frames that may leave now."""
    order = []
    while len(order) < most and (turn := scheduler.next_frame(now)):
        order += [frame.stream for frame in FrameReader().feed(turn[1])]
        scheduler.wake(turn[0])
    return order


def test_links_take_turns_and_so_do_the_streams_of_one_link():
    scheduler = scheduler_for(queue_of(stream(1), stream(2)), queue_of(stream(3)))

    assert sent_at(scheduler, 0, most=6) == [1, 3, 2, 3, 1, 3]


def test_a_stream_without_credit_holds_up_no_other_and_goes_on_when_it_gets_some():
    scheduler = scheduler_for(queue := queue_of(starved := stream(1, credit=2 * COST), stream(2)))
    assert Counter(sent_at(scheduler, 0)) == {1: 2, 2: COUNT}

    starved.grant(5 * COST)
    starved.grant(3 * COST)
    scheduler.wake(queue)

    assert sent_at(scheduler, 0) == [1] * 3


def test_the_upload_limit_holds():
    scheduler, now = scheduler_for(queue_of(stream(1)), queue_of(stream(2)), limit=500_000), 0.0
    while now < 10:
        sent_at(scheduler, now)
        now = scheduler.resume_at(now)

    assert scheduler.sent_bytes == pytest.approx(5_000_000, rel=0.01)


def pulling(number, need, pulled=b"\x03"):
    (made := stream(number, pushed=0, neighbours=["n"])).on_request(Request(number, need, pulled), 0)
    return made


def test_pushes_go_before_pulls_and_then_the_neediest_goes_first():
    streams = pulling(1, need=5), pulling(2, need=50), stream(3, pushed=2)

    assert sent_at(scheduler_for(*map(queue_of, streams)), 0) == [3, 3, 2, 2, 1, 1]


def test_one_that_claims_to_lack_everything_cannot_keep_the_others_from_their_turn():
    streams = pulling(1, 1 << 53, b"\xff" * 100), pulling(2, need=5)

    assert sent_at(scheduler_for(*map(queue_of, streams)), 0, most=8).count(2) == 2


def test_a_receiver_cannot_make_us_send_news_without_end():
    made, answers = stream(1, neighbours=["n"]), []
    for _ in range(100):
        made.on_request(Request(1, pulled=b"\x01", claimed=b"\x01"), 0)
        answers.append(made.take_news(0))

    assert 0 < sum(map(bool, answers)) < 5


def test_a_window_with_room_only_for_pushes_holds_pulls_back_and_is_looked_at_again():
    queues = queue_of(pulling(1, need=5)), queue_of(stream(2, pushed=2))
    scheduler = scheduler_for(*queues, has_room=lambda is_push, now: is_push or now > 0)

    assert sent_at(scheduler, 0) == [2, 2]
    assert sent_at(scheduler, scheduler.resume_at(0)) == [1, 1]


@pytest.mark.parametrize(("neighbours", "shed"), [((), None), (["n"], b"\x0f")])
def test_what_has_queued_is_shed_only_for_a_child_that_can_pull_it(neighbours, shed):
    made = stream(1, pushed=4, neighbours=neighbours)
    made.tick(0, is_choked=False)
    assert made.to_push == 0b1111

    made.tick(1, is_choked=False)

    assert (getattr(made.take_news(1), "shed", None), made.to_push) == (shed, 0 if shed else 0b1111)


def test_a_claim_that_crosses_its_own_shedding_is_not_answered_twice():
    made = stream(1, pushed=1, neighbours=["n"])
    for now in (0, 1):
        made.tick(now, is_choked=False)
    assert made.take_news(1).shed == b"\x01"

    made.on_request(Request(1, claimed=b"\x01"), 1)

    assert made.take_news(1) is None


def test_a_relay_that_is_behind_gives_its_children_different_chunks():
    coverage = Coverage()
    children = [stream(number, neighbours=["n"], coverage=coverage) for number in (1, 2)]

    sent_at(scheduler_for(*map(queue_of, children)), 0, most=4)

    assert [child.sent for child in children] == [0b0101, 0b1010]


@given(st.integers(1, 50_000), st.lists(st.integers(256, 20_000), max_size=60), st.randoms())
def test_credit_never_deadlocks_and_bounds_what_waits_at_the_receiver(size, costs, rng):
    window, waiting = ReceiveWindow(size), []
    window.grant()
    for cost in costs:
        while window.received >= window.granted or (waiting and rng.random() < 0.3):
            window.consume(waiting.pop(0))  # With nothing left to consume, this would be a deadlock.
            window.grant()
        assert window.receive(cost)
        waiting.append(cost)
        assert sum(waiting) < size + cost
