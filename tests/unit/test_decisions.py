import pytest

from coordinator.api import quorum_count
from coordinator.cli import text
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.links import LinkRates
from coordinator.fleet.views import fleet_view
from coordinator.planning.rates import (
    DownlinkEstimate,
    FlowAggregator,
    Observation,
    RateSample,
    UplinkEstimate,
    classes,
)
from coordinator.records import Enrolment, Facts, FleetRecord
from treecast_core.protocol.messages import Flow, Held, decode, encode
from treecast_core.relay.receiving.patience import PathEstimate, Timers, Verdict
from treecast_core.relay.wire.meter import RAMP_ROUND_TRIPS, Meter

FAST = PathEstimate(rate=600_000, round_trip=0.001, depth=1, chunk_size=16384)


def test_heartbeats_do_not_excuse_a_parent_that_sends_no_chunks():
    assert Timers(last_heard=5, paid_until=0).judge(FAST, now=5) is Verdict.KEEP
    assert Timers(last_heard=9, paid_until=0).judge(FAST, now=9) is Verdict.STALLED
    assert Timers(last_heard=0, paid_until=0).judge(FAST, now=3) is Verdict.SILENT


def test_slow_distant_and_deep_paths_get_more_time():
    assert Timers(0, 0).judge(PathEstimate(16_000, 0.001, 1, 8192), now=5) is Verdict.KEEP
    assert Timers(0, 0).judge(PathEstimate(600_000, 0.3, 1, 8192), now=4) is Verdict.KEEP
    assert Timers(9, 0).judge(PathEstimate(600_000, 0.001, 3, 8192), now=9) is Verdict.KEEP


def test_a_trickle_runs_out_of_credit_and_a_fair_rate_never_does():
    def verdict_after_a_minute(rate):
        timers = Timers(60, 0)
        for second in range(1, 61):
            timers.progress(rate, FAST.rate, second)
        return timers.judge(FAST, 60)

    assert (verdict_after_a_minute(16_000), verdict_after_a_minute(200_000)) == (Verdict.STALLED, Verdict.KEEP)


def noted(*samples):
    estimate = UplinkEstimate()
    for rate, full in samples:
        estimate.note(RateSample(rate * 1000, 10**6, full), 50_000, 1)
    return estimate.rate and estimate.rate // 1000


def test_a_gauge_ignores_one_bad_sample_follows_two_or_a_collapse_and_is_never_lowered_by_an_idle_link():
    steady = [(100, True)] * 5
    assert noted(*steady, (50, True)) == 100
    assert noted(*steady, (50, True), (50, True)) == 50
    assert noted(*steady, (5, True)) == 5
    assert noted(*steady, *[(5, False)] * 5) == 100
    assert noted(*steady, (300, False)) == 300
    assert noted((5, False)) is None


def test_a_child_that_alone_keeps_lagging_is_blamed_on_its_own_downlink():
    aggregator, slow = FlowAggregator({"fast", "slow"}), DownlinkEstimate()
    for _ in range(4):
        assert not aggregator.add(
            "fast", Observation(Flow("p", 500_000, 10**6, False), 10**6, False, DownlinkEstimate()), None
        )
        sample = aggregator.add("slow", Observation(Flow("p", 300_000, 10**6, True), 600_000, True, slow), None)
        assert (sample.rate, sample.full) == (800_000, False)

    assert slow.rate == 600_000


def test_nearly_equal_rates_are_one_class():
    assert set(classes([50, 95, 100, 115, 200]).values()) == {50, 100, 200}


def test_a_share_is_rounded_up_without_floating_point_surprises():
    assert [quorum_count(0.07, 100), quorum_count(0.9, 32), quorum_count(1.0, 5), quorum_count(1, 5)] == [7, 29, 5, 1]


def fleet_of(facts):
    return Fleet({f"d{n}": (Enrolment(b""), each) for n, each in enumerate(facts)}, FleetRecord(), 0)


def test_two_homes_on_the_same_private_range_are_different_sites():
    def behind(public_host, router):
        return Facts(addresses=(("192.168.1.2", 7400),), public_host=public_host, lan=router, reachable=False)

    homes = [behind("192.0.2.1", b"a"), behind("192.0.2.1", b"a"), behind("192.0.2.1", b"b"), behind("192.0.2.2", b"a")]
    *sites, no_nat = [device.site for device in fleet_of([*homes, behind("192.168.1.2", b"a")]).devices.values()]

    assert (sites[0] == sites[1], len(set(sites)), no_nat) == (True, 3, "")


def test_a_claim_to_hold_someone_elses_model_gives_no_base():
    facts = Facts(held=(Held(2, b"theirs"), Held(1, b"mine")), published=[b"mine"])

    assert fleet_of([facts]).devices["d0"].bases == [b"mine"]


def test_the_status_of_thousands_is_a_summary_and_then_those_that_need_attention():
    fleet = fleet_of(Facts(online=n != 7, instance=b"i", missed=3 * (n == 7), reachable=False) for n in range(5000))
    for device in fleet.devices.values():
        device.answered = True

    lines = text.fleet(fleet_view(fleet, 0, [], (), {}), everyone=False).splitlines()

    assert "5000 devices, 4999 online" in lines[0]
    assert "No two devices can reach each other" in lines[1]
    assert (len(lines) < 10, lines[-1].split()[:3]) == (True, ["d7", "-", "3"])


def test_no_claim_puts_a_number_out_of_range():
    estimate, meter = UplinkEstimate(), Meter(0)
    for _ in range(5000):
        estimate.note(RateSample(10**6, 1 << 53, True), 0, 1)
    for sent in (9e12, 0, 2, 2):
        meter.padding_arrived(8192, sent, False, now=1)

    assert decode(encode(estimate), UplinkEstimate).rate == 10**6
    assert decode(encode(meter.end_probe("a")), Flow).size == 8192


def slow_start(meter, link_rate, round_trip, seconds):
    """A probe whose window doubles in each round trip until the link is full."""
    clock, rate = 0, 14_000 / round_trip
    while clock < seconds:
        meter.padding_arrived(8192, clock, True, now=clock)
        clock += 8192 / min(link_rate, rate * 2 ** (clock / round_trip))
    return meter.end_probe("a")


@pytest.mark.parametrize("round_trip", [0.02, 0.1, 0.3])
def test_slow_start_is_not_taken_for_a_slow_link(round_trip):
    whole = slow_start(Meter(round_trip), 1e6, round_trip, 0.7 + RAMP_ROUND_TRIPS * round_trip)
    cut_short = slow_start(Meter(round_trip), 1e6, round_trip, 3 * round_trip)

    assert (whole.rate, whole.limited) == (pytest.approx(1e6, rel=0.05), True)
    assert not cut_short.limited


def test_only_more_children_getting_more_shows_that_downlinks_were_the_limit():
    def typical_down_after(receivers):
        links = LinkRates(fleet := fleet_of([]), lambda: 10**7)
        links.note_root(RateSample(800_000, 10**6, True, intake=400_000, receivers=2))
        links.note_root(RateSample(3_200_000, 10**6, True, intake=400_000, receivers=receivers))
        return fleet.record.typical_down.rate

    assert (typical_down_after(2), typical_down_after(8)) == (None, 400_000)


def test_a_child_that_goes_on_slowly_after_its_siblings_have_finished_has_a_slow_downlink():
    aggregator, slow = FlowAggregator({"fast", "slow"}), DownlinkEstimate()
    aggregator.add("fast", Observation(Flow("p", 500_000, 500_000, False), 10**6, False, DownlinkEstimate()), None)
    for _ in range(5):
        aggregator.add("slow", Observation(Flow("p", 50_000, 500_000, True), 200_000, True, slow), None)

    assert slow.rate == 200_000


def test_a_short_pause_between_rounds_does_not_count_as_sending_time():
    meter = Meter(0)
    for start in (0, 1.5):
        meter.restart()
        for step in range(100):
            meter.arrived(10_000, start + step / 100, True, now=start + step / 100)

    assert meter.take("a", now=2.5).rate == pytest.approx(10**6, rel=0.02)


def test_children_that_slow_down_together_keep_their_downlinks_when_a_third_has_finished():
    aggregator, downlinks = FlowAggregator({"a", "b", "c"}), {name: DownlinkEstimate() for name in "abc"}
    for names, size in [("abc", 500_000), *[("ab", 100_000)] * 6]:
        for name in names:
            aggregator.add(name, Observation(Flow("p", size, 500_000, True), 2 * size, True, downlinks[name]), None)

    assert [downlink.rate for downlink in downlinks.values()] == [None] * 3


def test_a_link_that_was_overdue_before_its_first_chunk_is_still_measured():
    meter = Meter(0.01)
    meter.expect(now=0)
    meter.take("a", now=2, overdue_after=1)
    for step in range(1, 11):
        meter.arrived(10_000, step / 10, True, now=2 + step / 10)

    assert meter.take("a", now=3).rate == pytest.approx(100_000)


@pytest.mark.parametrize(("its_uplink", "parent_rate"), [(10**6, 300_000), (50_000, 10**6)])
def test_a_child_whose_uplink_has_collapsed_does_not_lower_its_parent(its_uplink, parent_rate):
    fleet = fleet_of([Facts(up=UplinkEstimate([rate] * 5, 10**6, 1, 10**7)) for rate in (10**6, its_uplink)])
    rates, children = LinkRates(fleet, lambda: 0), {"d1"}
    for _ in range(5):
        rates.learn("d1", [Flow("d0", 300_000, 10**6, True)], lambda *_: children)

    assert fleet.devices["d0"].facts.up.rate == parent_rate
