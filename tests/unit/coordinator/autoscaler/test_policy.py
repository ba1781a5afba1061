"""The policy and its diagnosis, on a virtual clock."""

import itertools
import random

import pytest

from coordinator.autoscaler.policy import Decision, Pool, ScalingPolicy, Snapshot
from coordinator.observability.diagnosis import diagnose
from coordinator.observability.load import Load, Traffic
from tests.support.fluid_cluster import FluidCluster, rules

PROMPT_HEAVY, DECODE_HEAVY, IDLE = (1.5, 0.3), (0.3, 1.5), (0, 0)
LATE_STARTS = {"first_tokens": 10, "late_first_tokens": 5}
LATE_GAPS = {"gaps": 100, "late_gaps": 20}


def reading_of(traffic, pools, has_launcher=True, **loads):
    ready = {name: pool.ready for name, pool in pools.items()}
    return Snapshot(Load(traffic, ready, **loads), pools, has_launcher)


def random_cluster(seed):
    draw = random.Random(seed)
    sizes, settings = [], {}
    for pool, lowest in (("prompt", 0), ("decode", 1)):
        least, size, most = sorted(draw.randint(lowest, 12) for _ in range(3))
        sizes.append(size)
        settings |= {f"min_{pool}_nodes": least, f"max_{pool}_nodes": most}
    devices = sum(sizes) + draw.choice((0, 2, 99))
    cluster = FluidCluster(*sizes, devices, knee=draw.uniform(0.4, 1), **settings)
    cluster.launcher, cluster.turns, cluster.waits_for_room = (draw.random() < 0.7 for _ in range(3))
    return cluster, draw


def reversals(cluster):
    """For each pool, how often it changed direction."""
    signs = {"prompt": [], "decode": []}
    for action, pool in cluster.moves:
        signs[pool].append(action != "drain")
        if action == "switch":
            signs["prompt" if pool == "decode" else "decode"].append(False)
    return [sum(a != b for a, b in itertools.pairwise(each)) for each in signs.values()]


@pytest.mark.parametrize(
    ("split", "traffic", "loads", "short"),
    [
        ("always", {**LATE_STARTS, "on_prompt_nodes": 6}, {}, {"prompt"}),
        ("always", {**LATE_STARTS, "on_prompt_nodes": 8, "awaiting_room": 30}, {}, {"prompt"}),
        ("always", {**LATE_STARTS, "streams": 8, "awaiting_room": 9}, {"stream_load": 1}, {"decode"}),
        ("always", {**LATE_GAPS, "streams": 8}, {}, {"decode"}),
        (
            "always",
            {**LATE_STARTS, **LATE_GAPS, "on_prompt_nodes": 6, "streams": 8},
            {},
            {"prompt", "decode"},
        ),
        # Queues that miss no target, and misses that no node would mend.
        ("always", {"first_tokens": 100, "late_first_tokens": 4, "on_prompt_nodes": 9}, {}, set()),
        ("always", {**LATE_STARTS, "on_prompt_nodes": 1}, {}, set()),
        ("always", {**LATE_STARTS, "on_prompt_nodes": 2, "in_transfer": 20}, {}, set()),
        ("always", {**LATE_STARTS, "on_prompt_nodes": 2, "preparing": 20}, {}, set()),
        ("always", {**LATE_GAPS, "streams": 8}, {"one_stream_is_too_slow": True}, set()),
        # What the router has moved to decode nodes is still the prompt pool's work, unless that has time.
        (
            "auto",
            {**LATE_STARTS, "on_prompt_nodes": 1, "prefilling_locally": 9},
            {"local_prefill_load": 1},
            {"prompt"},
        ),
        ("auto", {**LATE_GAPS, "on_prompt_nodes": 1, "streams": 2}, {"local_prefill_load": 0.8}, {"prompt"}),
        ("auto", {**LATE_STARTS, "prefilling_locally": 9}, {"local_prefill_load": 1}, {"decode"}),
        ("auto", {**LATE_STARTS, "on_prompt_nodes": 6}, {"unused_prompt_nodes": 1}, set()),
        ("never", {**LATE_STARTS, "prefilling_locally": 9}, {"local_prefill_load": 1}, {"decode"}),
    ],
)
def test_the_pool_that_misses_its_target_is_found(split, traffic, loads, short):
    traffic = {"busy_prompt_nodes": min(1, traffic.get("on_prompt_nodes", 0)), **traffic}
    load = Load(Traffic(**traffic), {"prompt": 1, "decode": 1}, **loads)
    assert set(diagnose(load, rules(split=split).targets).shortages) == short


def test_a_role_is_switched_first_and_a_node_added_second():
    cluster = FluidCluster(1, 2).run(100, (2.5, 0.3))
    assert cluster.moves == [("switch", "prompt"), ("add", "prompt")]
    assert "50% of first tokens take over 2000 ms" in cluster.changes[0][1].reason
    assert cluster.run(600, IDLE).moves[2:] == [("drain", "prompt")] * 2 and cluster.sizes == (1, 1)


def test_the_pools_follow_load_that_turns_and_turns_back_within_30_seconds():
    cluster = FluidCluster(1, 2)
    for demand, sizes in ((PROMPT_HEAVY, (2, 1)), (DECODE_HEAVY, (1, 2)), (PROMPT_HEAVY, (2, 1))):
        assert any(cluster.run(1, demand).sizes == sizes for _ in range(25))
    assert {action for action, _ in cluster.moves} == {"switch"}


def test_a_pool_that_is_still_working_off_its_load_is_waited_for():
    assert FluidCluster(2, 1).run(10, (1.5, 1.5)).run(10, DECODE_HEAVY).moves == [("switch", "decode")]
    assert FluidCluster(2, 1).run(20, (1.5, 1.5)).moves == [("add", "decode")]


def test_short_prompts_that_share_steps_leave_a_prompt_node_to_spare():
    traffic = Traffic(**LATE_GAPS, streams=16, on_prompt_nodes=1.5, busy_prompt_nodes=0.3)
    pools = {"prompt": Pool(2, switchable=2), "decode": Pool(1, has_room=True)}
    decisions = map(
        ScalingPolicy(rules()).decide, [reading_of(traffic, pools, stream_load=1)] * 10, range(10)
    )
    assert next(filter(None, decisions)).action == "switch"


def test_short_bursts_move_nothing():
    assert not FluidCluster(1, 2).run(100, lambda now: PROMPT_HEAVY if now % 15 < 6 else (0.5, 0.7)).moves


def test_a_backlog_that_is_being_worked_off_gets_no_further_node():
    def decisions(fall):
        policy, pools = (
            ScalingPolicy(rules()),
            {pool: Pool(2, has_room=True) for pool in ("prompt", "decode")},
        )
        readings = (
            reading_of(Traffic(**LATE_STARTS, on_prompt_nodes=100 * fall**now), pools) for now in range(20)
        )
        return list(filter(None, map(policy.decide, readings, itertools.count())))

    assert decisions(fall=1) and not decisions(fall=0.9)


@pytest.mark.parametrize(
    ("lack", "obstacle"),
    [
        ({"devices": 2}, "there is no room for another"),
        ({"launcher": False}, "this coordinator has no launcher"),
        ({"rules": rules(max_decode_nodes=1)}, "--max-decode-nodes is 1"),
    ],
)
def test_a_pool_that_cannot_grow_says_why(lack, obstacle):
    cluster = FluidCluster(1, 1)
    vars(cluster).update(lack)
    cluster.policy = ScalingPolicy(cluster.rules)
    assert not cluster.run(60, DECODE_HEAVY).moves and obstacle in cluster.holds[-1]


def test_one_node_waits_for_resources_and_is_withdrawn_when_the_load_has_gone():
    cluster = FluidCluster(1, 1, devices=2)
    cluster.waits_for_room = True
    assert cluster.run(300, DECODE_HEAVY).moves == [("add", "decode")]
    assert "waiting for resources" in cluster.holds[-1]
    assert cluster.run(300, IDLE).moves[1:] == [("drain", "decode")] and cluster.sizes == (1, 1)


def test_a_pending_node_does_not_keep_a_spare_one_out_of_a_pool_at_its_limit():
    cluster = FluidCluster(2, 1, devices=3, max_decode_nodes=2)
    cluster.waits_for_room = True
    cluster.run(30, (1.5, 1.5)).run(40, DECODE_HEAVY)
    assert cluster.ready == {"prompt": 1, "decode": 2} and cluster.sizes == (1, 2)


def test_a_spare_node_of_another_width_is_drained_to_make_room():
    cluster = FluidCluster(2, 1, devices=3)
    cluster.turns = False
    assert cluster.run(60, DECODE_HEAVY).moves == [("drain", "prompt"), ("add", "decode")]


def test_nodes_that_fail_to_start_are_tried_less_and_less_often():
    cluster = FluidCluster(1, 1)
    cluster.broken = True
    times = [at for at, _ in cluster.run(1200, DECODE_HEAVY).changes]
    assert [later - earlier - cluster.start_seconds for earlier, later in itertools.pairwise(times)] == [
        60,
        120,
        240,
        480,
    ]
    assert "a decode node has failed" in cluster.holds[-1]
    cluster.broken = False
    assert cluster.run(1000, DECODE_HEAVY).ready["decode"] == 2
    assert not cluster.policy.history.pools["decode"].failures


def test_pools_outside_their_bounds_are_brought_in():
    bounds = {"min_prompt_nodes": 3, "max_decode_nodes": 2, "min_decode_nodes": 2}
    assert FluidCluster(0, 7, **bounds).run(100, IDLE).sizes == (3, 2)


def test_the_last_prompt_node_decodes_if_requests_wait_and_nothing_else_can():
    def decisions(**traffic):
        policy, snapshot = (
            ScalingPolicy(rules()),
            reading_of(
                Traffic(**traffic), {"prompt": Pool(1, switchable=1), "decode": Pool()}, has_launcher=False
            ),
        )
        return {(each.action, each.is_loan) for now in range(20) if (each := policy.decide(snapshot, now))}

    assert (decisions(unplaced=1), decisions()) == ({("switch", True)}, {("hold", False)})


def test_a_prompt_pool_gets_back_the_node_that_it_lent():
    cluster = FluidCluster(0, 2)
    assert not cluster.run(30, IDLE).moves
    cluster.policy.note(Decision("switch", "decode", 1, "nothing could decode", is_loan=True), cluster.now)
    assert cluster.run(30, IDLE).sizes == (1, 1)


def test_any_load_keeps_the_bounds_and_a_decode_node():
    """The cluster checks each change."""
    changes = 0
    for seed in range(40):
        cluster, draw = random_cluster(seed)
        for _ in range(6):
            cluster.broken = draw.random() < 0.15
            cluster.run(
                draw.choice((5, 30, 160)), [draw.choice((0, 1, 14)) * draw.random() for _ in range(2)]
            )
        changes += len(cluster.changes)
    assert changes > 100


@pytest.mark.parametrize("noise", [0, 0.15])
def test_steady_and_noisy_loads_settle(noise):
    for seed in range(12):
        cluster, draw = random_cluster(seed)
        means = draw.uniform(0, 6), draw.uniform(0, 6)
        cluster.run(1500, lambda now: [mean * draw.uniform(1 - noise, 1 + noise) for mean in means])  # noqa: B023
        # It may have to find out once where a pool begins to miss.
        assert max(reversals(cluster)) <= 1, (seed, cluster.moves)


@pytest.mark.parametrize("half_period", [5, 12, 20, 45, 130])
@pytest.mark.parametrize("devices", [3, 4])
def test_an_oscillating_load_is_followed_less_and_less(half_period, devices):
    cluster = FluidCluster(1, 2, devices)
    cluster.run(4800, lambda now: (PROMPT_HEAVY, DECODE_HEAVY)[now // half_period % 2])
    late = [at for at, _ in cluster.changes if at > 3000]
    assert len(late) <= 4 and len(cluster.changes) <= 20, cluster.moves


def test_a_load_that_turns_slowly_is_followed_every_time():
    cluster = FluidCluster(1, 2, devices=3, autoscale_idle_seconds=1000)
    cluster.run(3999, lambda now: (PROMPT_HEAVY, DECODE_HEAVY)[now // 400 % 2])
    assert [at % 400 < 15 for at, _ in cluster.changes] == [True] * 10
