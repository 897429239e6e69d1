from coordinator.api import quorum_count
from coordinator.cli import text
from coordinator.fleet.fleet import Fleet
from coordinator.fleet.views import fleet_view
from coordinator.records import ChannelFacts, Enrolment, Facts, FleetRecord
from treecast_core.protocol.messages import Held
from treecast_core.relay.receiving.patience import PathEstimate, Timers, Verdict

FAST = PathEstimate(rate=600_000, round_trip=0.001, depth=1, chunk_size=16384)


def test_heartbeats_do_not_excuse_a_parent_that_sends_no_chunks():
    assert Timers(last_heard=5, paid_until=0).judge(FAST, now=5) is Verdict.KEEP
    assert Timers(last_heard=9, paid_until=0).judge(FAST, now=9) is Verdict.STALLED
    assert Timers(last_heard=0, paid_until=0).judge(FAST, now=3) is Verdict.SILENT


def test_slow_distant_and_deep_paths_get_more_time():
    assert Timers(0, 0).judge(PathEstimate(16_000, 0.001, 1, 8192), now=5) is Verdict.KEEP
    assert Timers(0, 0).judge(PathEstimate(600_000, 0.3, 1, 8192), now=4) is Verdict.KEEP
    assert Timers(9, 0).judge(PathEstimate(600_000, 0.001, 3, 8192), now=9) is Verdict.KEEP


def test_a_child_with_neighbours_is_in_no_hurry_to_leave_a_quiet_parent():
    assert Timers(0, 0).judge(PathEstimate(600_000, 0.001, 3, 8192, has_neighbours=True), now=5) is Verdict.KEEP


def test_a_trickle_runs_out_of_credit_and_a_fair_rate_never_does():
    def verdict_after_a_minute(rate):
        timers = Timers(60, 0)
        for second in range(1, 61):
            timers.progress(rate, FAST.rate, second)
        return timers.judge(FAST, 60)

    assert (verdict_after_a_minute(16_000), verdict_after_a_minute(200_000)) == (Verdict.STALLED, Verdict.KEEP)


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
    facts = Facts(held=(Held(2, b"theirs"), Held(1, b"mine")), channels={"default": ChannelFacts(1, [b"mine"])})

    assert fleet_of([facts]).devices["d0"].channels.bases("default") == [b"mine"]


def test_the_status_of_thousands_is_a_summary_and_then_those_that_need_attention():
    fleet = fleet_of(
        Facts(online=n != 7, instance=b"i", channels={"default": ChannelFacts(1, missed=3 * (n == 7))}, reachable=False)
        for n in range(5000)
    )
    for device in fleet.devices.values():
        device.answered = True

    lines = text.fleet(fleet_view(fleet, 0, [], (), {}, None), everyone=False).splitlines()

    assert "5000 devices, 4999 online" in lines[0]
    assert "No two devices can reach each other" in lines[1]
    assert (len(lines) < 10, lines[-1].split()[:3]) == (True, ["d7", "-", "3"])
