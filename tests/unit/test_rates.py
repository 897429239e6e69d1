import msgspec
import pytest

from coordinator.planning.rates import DownlinkEstimate, FleetRate, RootWatch, UplinkEstimate, rounded
from coordinator.records import Facts
from treecast_core.protocol.messages import Traffic
from treecast_core.relay.sending.gauge import Gauge, Reading
from treecast_core.relay.sending.window import LEAST_BYTES, SendWindow


def estimate_after(*samples):
    estimate = UplinkEstimate()
    for rate, is_full in samples:
        estimate.note(Traffic(rate * 1000, is_full))
    return estimate.rate and estimate.rate // 1000


def test_an_uplink_is_the_best_of_its_recent_samples_and_an_idle_one_is_never_lowered():
    steady = [(100, True)] * 9
    assert estimate_after((100, True), (5, False), (5, False), (5, False)) is None
    assert estimate_after(*steady, *[(50, True)] * 8) == 100
    assert estimate_after(*steady, *[(50, True)] * 9) == 50
    assert estimate_after(*steady, *[(5, False)] * 20) == 100
    assert estimate_after(*steady, (300, False)) == 300


def test_a_downlink_is_slow_only_while_its_device_keeps_lagging_the_fleet():
    downlink = DownlinkEstimate()
    for rate in [*[0] * 20, *[200] * 5, 900, *[200] * 5]:
        downlink.note(rate * 1000, 1e6)
    assert downlink.rate is None

    downlink.note(200_000, 1e6)
    assert downlink.rate == 200_000

    downlink.note(900_000, 1e6)
    assert downlink.rate is None


def test_nearly_equal_rates_are_one_to_the_planner():
    assert [round(rounded(rate, 100)) for rate in (40, 85, 100, 120, 250)] == [40, 100, 100, 100, 252]


def test_rates_that_an_earlier_release_stored_still_count():
    stored = {"up": [[7, 8, 9], 9, 3, 10**6], "lan_up": [[], 0, None, 0], "down": [5, 0], "peak_rate": 9}

    facts = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Facts)

    assert (facts.up.rate, facts.down.rate) == (9, 5)


@pytest.mark.parametrize(("star_rate", "usual_downlink"), [(32_000_000, 1_000_000), (8_000_000, None)])
def test_a_root_that_surges_with_more_receivers_is_tried_as_ample_and_then_measured(star_rate, usual_downlink):
    watch = RootWatch(UplinkEstimate(), downlink := DownlinkEstimate())
    watch.note(Traffic(2_000_000, True, receivers=2))

    assert watch.note(Traffic(6_000_000, False, receivers=30))
    assert watch.rate > 100_000_000
    assert [watch.note(Traffic(star_rate, True, receivers=32)) for _ in range(13)] == [False] * 11 + [True, False]
    assert (watch.rate, downlink.rate) == (star_rate, usual_downlink)


def test_a_surge_is_not_tried_as_a_star_while_the_relays_bring_most_of_what_arrives():
    watch = RootWatch(UplinkEstimate(), DownlinkEstimate())
    watch.note(Traffic(2_000_000, True, receivers=2))

    watch.note(Traffic(5_000_000, False, receivers=25), fleet_rate=15_000_000)

    assert watch.rate == 5_000_000


def test_a_round_that_ends_just_after_a_surge_leaves_the_measured_rate():
    watch = RootWatch(UplinkEstimate(), DownlinkEstimate())
    for traffic in (Traffic(2_000_000, True, 2), Traffic(6_000_000, False, 30), *[Traffic(0, False)] * 20):
        watch.note(traffic)

    assert watch.rate == 6_000_000


def test_one_boaster_does_not_make_the_others_look_slow():
    rates = FleetRate()
    for device in "abcd" * 3:
        rates.note(device, 10**11 if device == "a" else 1000)

    assert rates.median == 1000


def test_slow_start_with_the_same_children_is_no_surge():
    watch = RootWatch(UplinkEstimate(), DownlinkEstimate())
    for rate in (100_000, 400_000, 1_600_000):
        watch.note(Traffic(rate, True, receivers=2))

    assert watch.rate == 1_600_000


def gauge_after(seconds, rate, round_trip=0.001, receive_rate=0, is_held_back=True):
    gauge = Gauge()
    for tick in range(1, 1 + round(seconds * 10)):
        gauge.note(Reading(tick / 10, rate * tick // 10, 2, 0, is_held_back), round_trip, receive_rate)
    return gauge


def test_a_gauge_waits_out_slow_start_and_says_whether_the_uplink_was_full():
    assert gauge_after(2, 500_000, round_trip=0.3).take_sample().send_rate == 0
    for is_held_back in (False, True):
        sample = gauge_after(2, 500_000, is_held_back=is_held_back).take_sample()
        assert (sample.send_rate, sample.is_uplink_full) == (pytest.approx(500_000, abs=2), is_held_back)


@pytest.mark.parametrize(
    ("rate", "is_held_back", "is_choked"), [(50_000, True, True), (300_000, True, False), (50_000, False, False)]
)
def test_only_a_full_uplink_far_below_the_download_is_choked(rate, is_held_back, is_choked):
    assert gauge_after(1, rate, receive_rate=1e6, is_held_back=is_held_back).is_choked == is_choked


class Pipe:
    queued = 0

    def unacknowledged(self):
        return int(self.queued)

    def recent_round_trip(self):
        return 0.02


@pytest.mark.parametrize("rate", [60_000, 1_200_000, 50_000_000])
def test_the_window_fills_any_uplink_and_queues_only_a_moment_of_it_beside_a_dead_link(rate):
    window, pipe, dead = SendWindow(), Pipe(), Pipe()
    window.on_written(dead, 10**6, 0)
    dead.queued = 10**6
    for step in range(1, 501):
        pipe.queued = max(0, pipe.queued - rate / 100)
        window.tick(step / 100)
        while window.has_room(True, step / 100):
            window.on_written(pipe, 16_000, step / 100)
            pipe.queued += 16_000

        assert pipe.queued <= 0.14 * rate + 2 * LEAST_BYTES
    assert window.delivered > 4 * rate
