from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecast_core.protocol.messages import Signed
from treecast_core.relay.content import chunks
from treecast_core.relay.content.chunk_file import CodedChunk
from treecast_core.relay.sending.scheduler import Scheduler
from treecast_core.relay.sending.streams import SendQueue, SendStream
from treecast_core.relay.wire.credit import ReceiveWindow
from treecast_core.relay.wire.frames import CHUNK_OVERHEAD_BYTES, FrameReader, Subscribe

COUNT, SIZE = 1000, 10_000
COST = SIZE + CHUNK_OVERHEAD_BYTES


def stream(number, credit=1 << 40, rate=0):
    made = SendStream(request := Subscribe(number, Signed(b"", bytes(64)), b"\xff" * (COUNT // 8), credit))
    made.update(request)
    file = SimpleNamespace(config=SimpleNamespace(chunks=COUNT), have=chunks.everything(COUNT), hashes=b"")
    made.serve(file, SimpleNamespace(routes=[None], rate=rate), None)
    return made


def scheduler_for(*queues, limit=0):
    scheduler = Scheduler(lambda each: CodedChunk(b"", bytes(SIZE)) if each.ready else None, limit)
    for queue in queues:
        scheduler.add(queue, 0)
    return scheduler


def queue_of(*streams):
    return SendQueue({each.request.stream: each for each in streams})


def sent_at(scheduler, now, most=10**6):
    """The streams of the frames that may leave now."""
    order = []
    while len(order) < most and (turn := scheduler.next_frame(now)):
        order += [frame.stream for frame in FrameReader().feed(turn[1])]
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


def test_the_upload_limit_holds_and_the_peak_rate_shows_it():
    scheduler, now = scheduler_for(queue_of(stream(1)), queue_of(stream(2)), limit=500_000), 0.0
    while now < 10:
        sent_at(scheduler, now)
        now = scheduler.resume_at

    assert scheduler.sent_bytes == pytest.approx(5_000_000, rel=0.01)
    assert scheduler.peak_rate == pytest.approx(500_000, rel=0.1)


@pytest.mark.parametrize("sibling_lags", [False, True])
def test_a_child_is_held_to_its_planned_rate_only_while_a_sibling_lags(sibling_lags):
    sibling = queue_of(stream(2, rate=100_000 * sibling_lags))
    sibling.is_blocked = True
    scheduler = scheduler_for(sibling, queue_of(stream(1, rate=100_000)))

    assert len(sent_at(scheduler, 1)) == (pytest.approx(5, abs=2) if sibling_lags else COUNT)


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
