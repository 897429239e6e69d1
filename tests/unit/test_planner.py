import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from coordinator.planning.forecast import forecast
from coordinator.planning.model import Job, Network, Node, can_link, children_of, depths_in, same_site
from coordinator.planning.neighbours import Neighbours
from coordinator.planning.planner import plan, replan
from treecast_core.protocol.names import ROOT

MBIT = 120_000
JOB = Job(10e6, 16384)
rates = st.sampled_from([0.25, 2, 4, 8, 10, 20, 100, 1000]).map(lambda mbit: mbit * MBIT)
jobs = st.builds(Job, st.sampled_from([1e3, 1e5, 1e7, 1e9]), st.just(16384))


@st.composite
def networks(draw, sites=("", "", "", "a", "b"), holds=(False, False, False, True)):
    node = st.tuples(
        rates | st.just(0), st.booleans(), st.sampled_from(sites), st.sampled_from(holds), st.binary(max_size=1)
    )
    nodes = [
        Node(f"d{number}", up, lan_up=100 * MBIT, reachable=reachable, site=site, holds=held, base=base)
        for number, (up, reachable, site, held, base) in enumerate(draw(st.lists(node, min_size=1, max_size=40)))
    ]
    return Network(draw(rates), nodes)


def equal(count, **options):
    return Network(10 * MBIT, [Node(f"d{number}", 10 * MBIT, **options) for number in range(count)])


def assert_valid(network, made):
    nodes = {node.id: node for node in (Node(ROOT, network.root_up), *network.nodes)}
    for tree in made.trees:
        children, reached = children_of(tree), [ROOT]
        for name in reached:
            reached += children.get(name, [])
        assert sorted(reached) == sorted(nodes)
        for child, parent in ((nodes[child], nodes[parent]) for child, parent in tree.items()):
            if not child.holds:
                assert can_link(parent, child)
                assert parent.id == ROOT or (parent.id, child.id) not in network.broken
                assert parent.up > 0 or same_site(parent, child), "a metered device relays over its WAN link"


def seconds_for(network, job, made):
    """Sends the file down the trees, chunk by chunk, with each uplink shared evenly among its edges.

    It shares no code with the planner's own forecast.
    """
    uplinks = {ROOT: network.root_up} | {node.id: node.up for node in network.nodes}
    edges, slowest = Counter(parent for tree in made.trees for parent in tree.values()), 0
    count = max(1, round(job.size / job.chunk_size / len(made.trees)))
    piece = job.size / len(made.trees) / count
    for tree in made.trees:
        arrivals = {ROOT: [0] * count}
        for child, parent in tree.items():
            clock, arrivals[child] = 0, []
            for ready in arrivals[parent]:
                clock = max(clock, ready) + piece * edges[parent] / uplinks[parent]
                arrivals[child].append(clock)
            slowest = max(slowest, clock)
    return slowest


@given(networks(), jobs)
def test_striped_trees_span_the_fleet_and_enter_each_site_once(network, job):
    made = plan(network, job)

    assert_valid(network, made)
    site_of = {node.id: node.site for node in network.nodes if not node.holds}
    all_sites = {node.id: node.site for node in network.nodes}
    for tree in made.trees:
        entries = Counter(site for child, site in site_of.items() if site and all_sites.get(tree[child]) != site)
        assert set(entries.values()) <= {1}


@given(networks(holds=(False,)), jobs)
def test_no_uplink_is_planned_more_than_half_a_slot_beyond_its_capacity(network, job):
    made, nodes = plan(network, job), {node.id: node for node in (Node(ROOT, network.root_up), *network.nodes)}

    load = Counter(
        parent for tree in made.trees for child, parent in tree.items() if not same_site(nodes[parent], nodes[child])
    )

    assert all(
        (edges - 0.5 * (parent != ROOT)) * made.unit <= nodes[parent].up * 1.001 for parent, edges in load.items()
    )


@given(networks(sites=("",), holds=(False,)), st.sampled_from([1e3, 1e5, 3e6]))
def test_a_plan_is_never_slower_than_a_star(network, size):
    job = Job(size, 16384)

    assert seconds_for(network, job, plan(network, job)) <= 1.01 * len(network.nodes) * size / network.root_up


@given(st.lists(st.sampled_from([2, 4, 8, 10, 20]), min_size=8, max_size=30), st.sampled_from([10, 20, 40]))
def test_a_plan_for_unequal_uplinks_has_the_root_feed_it_near_the_bound(uplinks, root):
    network = Network(root * MBIT, [Node(f"d{number}", up * MBIT) for number, up in enumerate(uplinks)])
    least = JOB.size / min(root, (root + sum(uplinks)) / len(uplinks)) / MBIT

    made = plan(network, JOB)

    evened_out = Network(network.root_up, [replace(node, up=math.inf) for node in network.nodes])  # By pulling.
    assert seconds_for(evened_out, JOB, made) < 1.3 * least
    assert least <= forecast(network, JOB, made).seconds < 1.35 * least


@given(networks(), jobs)
def test_neighbours_can_be_dialled_may_relay_and_open_no_second_way_into_a_site(network, job):
    made, nodes = plan(network, job), {node.id: node for node in network.nodes}
    neighbours = Neighbours(network, made)
    with_outside_links = set()
    for node in network.nodes:
        for other in map(nodes.get, neighbours.of(node)):
            assert other is not node
            if not same_site(node, other):
                assert other is None or (other.reachable and other.up > 0)
                with_outside_links |= {each for each in (node, other) if each and each.site and not each.holds}

    assert set(Counter(node.site for node in with_outside_links).values()) <= {1}


def test_neighbours_are_drawn_by_their_uplink():
    network = Network(MBIT, [Node(f"d{number}", MBIT * (1 + 8 * (number % 2))) for number in range(200)])
    neighbours = Neighbours(network, plan(network, JOB))

    drawn = Counter(int(name[1:]) % 2 for node in network.nodes for name in neighbours.of(node) if name != ROOT)

    assert drawn[1] / drawn.total() == pytest.approx(0.9, abs=0.04)


@given(networks(), st.data(), st.sampled_from(["striped", "binary"]))
def test_repairs_leave_valid_trees(network, data, topology):
    job = Job(1e7, 16384, topology)
    made = plan(network, job)
    for _ in range(3):
        assert_valid(network, made)
        fates = [data.draw(st.sampled_from(["same"] * 5 + ["gone", "done", "slow", "accuses"])) for _ in network.nodes]
        changes = {"done": {"holds": True}, "slow": {"up": 0.1 * MBIT}}
        broken = {
            (made.trees[0][node.id], node.id)
            for node, fate in zip(network.nodes, fates, strict=True)
            if fate == "accuses"
        }
        nodes = [
            replace(node, **changes.get(fate, {}))
            for node, fate in zip(network.nodes, fates, strict=True)
            if fate != "gone"
        ]
        network = Network(network.root_up, nodes, {edge for edge in broken | network.broken if edge[0] != ROOT})
        made = replan(network, job, made)
    assert_valid(network, made)


def test_equal_links_get_two_trees_and_each_device_relays_in_one():
    made = plan(equal(32), JOB)

    first, second = (set(tree.values()) - {ROOT} for tree in made.trees)
    assert len(first & second) <= 1  # One device is left with a slot to spare for each.
    assert seconds_for(equal(32), JOB, made) < 1.05 * JOB.size / (10 * MBIT)


@given(networks(sites=("",), holds=(False,)), st.sampled_from([6e5, 4e6, 1e8]))
def test_trees_that_are_pulled_beside_have_a_second_stripe_to_overtake_a_slow_one(network, size):
    made = plan(Network(network.root_up, network.nodes, round_trip=0.06), Job(size, 16384))

    assert len(made.trees) > 1 or made.is_star


def test_a_fat_root_or_a_fleet_behind_nat_gets_a_star():
    for network in (Network(1000 * MBIT, equal(8, down=50 * MBIT).nodes), equal(8, reachable=False)):
        assert [set(tree.values()) for tree in plan(network, JOB).trees] == [{ROOT}]


def test_a_device_with_a_slow_downlink_is_a_leaf():
    network = equal(16)
    network.nodes[0] = replace(network.nodes[0], down=MBIT)

    made = plan(network, JOB)

    assert all("d0" not in tree.values() for tree in made.trees)
    assert forecast(network, JOB, made).limit == "the downlink of d0"


@pytest.mark.parametrize("lost", range(0, 1000, 97))
def test_losing_one_device_of_a_thousand_moves_only_a_few(lost):
    network = equal(1000)
    before = plan(network, JOB)
    del network.nodes[lost]

    after = replan(network, JOB, before)

    assert sum(len(new.items() - old.items()) for old, new in zip(before.trees, after.trees, strict=True)) <= 10


def test_binary_says_when_nat_makes_an_edge_impossible():
    made = plan(equal(4, reachable=False), Job(1e6, 8192, "binary"))

    assert made.notes[0] == "d0 cannot feed d2 (both are behind NAT), so coordinator does"


def test_a_slower_relay_keeps_its_children_since_they_can_pull():
    network = equal(32)
    before = plan(network, JOB)
    network.nodes[0] = replace(network.nodes[0], up=5 * MBIT)

    assert replan(network, JOB, before).trees == before.trees


def test_losing_the_top_relays_one_by_one_makes_no_tree_much_deeper_and_adds_no_child_to_the_root():
    network = equal(32)
    made, nodes = plan(network, JOB), {node.id: node for node in network.nodes}
    for tree in (0, 1, 0):
        top = next(child for child, parent in made.trees[tree].items() if parent == ROOT)
        nodes[top] = replace(nodes[top], up=0)
        made = replan(Network(network.root_up, list(nodes.values())), JOB, made)

    assert [list(tree.values()).count(ROOT) for tree in made.trees] == [1, 1]
    assert max(max(depths_in(tree, nodes).values()) for tree in made.trees) <= 7


def test_a_late_joiner_is_fed_by_a_holder_that_is_as_fast_as_the_root():
    network, job = equal(3, holds=True), Job(1e6, 8192)
    before = plan(network, job)
    network.nodes.append(Node("late", 10 * MBIT, reachable=False))

    assert replan(network, job, before).trees[0]["late"] != ROOT


@pytest.mark.parametrize("factor", [0.03, 30])
def test_the_planned_rate_follows_the_links_when_the_trees_stay(factor):
    before = plan(equal(20), JOB)
    network = Network(10 * MBIT * factor, [replace(node, up=node.up * factor) for node in equal(20).nodes])

    after = replan(network, JOB, before)

    assert after.rate == pytest.approx(plan(network, JOB).rate)
    assert 0.6 * 10 * MBIT * factor < after.rate <= 10 * MBIT * factor


def test_devices_that_turn_out_to_share_a_site_get_one_copy_between_them():
    before = plan(Network(1000 * MBIT, equal(20, reachable=False).nodes), JOB)

    after = replan(Network(1000 * MBIT, equal(20, reachable=False, site="a", lan_up=100 * MBIT).nodes), JOB, before)

    assert [list(tree.values()).count(ROOT) for tree in after.trees] == [1] * len(after.trees)
