import bisect

from treecast_core.protocol.mqtt_queue import MAX_QUEUED, Publish, PublishQueue
from treecast_core.system.settings import BrokerSettings, parse


def retained(topic, payload=b"", qos=1):
    return Publish(str(topic), payload, qos, retain=True)


def filled(publishes, window=2000, rate=0):
    queue = PublishQueue(window, rate, "key")
    for publish in publishes:
        assert queue.add(publish)
    return queue


def drain(queue, now=0.0):
    """Each publish with the time at which it leaves, to a broker that takes all."""
    sent = []
    while queue:
        now = max(now, queue.due_at())
        queue.settle(publish := queue.take(now))
        sent.append((now, publish))
    return sent


def departures(settings, count):
    rate = parse(settings, BrokerSettings).publishes_per_second
    return [time for time, _ in drain(filled(map(retained, range(count)), rate=rate))]


def test_a_hosted_broker_gets_at_most_100_in_any_second_and_a_small_fleet_does_not_wait():
    times = departures(b"host: mqtt.example.org", 1000)

    assert max(bisect.bisect_right(times, time + 1) - index for index, time in enumerate(times)) == 100
    assert times[99] == 0
    assert times[-1] < 12


def test_our_own_broker_and_a_rate_of_0_have_no_limit():
    assert departures(b"port: 8883", 10_000)[-1] == 0
    assert departures(b"host: mqtt.example.org\npublish_rate: 0", 10_000)[-1] == 0


def test_a_newer_retained_message_takes_the_older_ones_place_and_the_key_goes_first():
    events = [Publish("errors", payload, 1, retain=False) for payload in (b"1", b"2")]
    queue = filled([retained("a", b"old"), *events, retained("a", b"new", qos=0), retained("key")])

    assert [publish for _, publish in drain(queue)] == [retained("key"), retained("a", b"new"), *events]


def test_a_full_queue_takes_only_replacements():
    queue = filled(map(retained, range(MAX_QUEUED)))

    assert not queue.add(retained("more"))
    assert queue.add(retained(5, b"new"))
    assert len(queue) == MAX_QUEUED


def test_a_refused_publish_is_sent_again_after_a_pause_unless_a_newer_one_has_left():
    queue = filled([retained("a", b"old"), retained("b")])
    old, other = queue.take(0), queue.take(0)
    queue.add(retained("a", b"new"))
    queue.settle(queue.take(0))

    queue.retry(old, 0)
    queue.retry(other, 0)

    assert drain(queue) == [(1, other)]


def test_a_window_that_stays_full_is_stuck():
    queue = filled(map(retained, range(2)), window=1)
    queue.take(0)

    assert not queue.take(100)
    assert (queue.is_stuck(5), queue.is_stuck(100)) == (False, True)
