import dataclasses

import pytest

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.contest import Contest, is_out_of_reach
from kvrelay.tools.plan.goodput import GoodputFinder, Probe, Scenario, climb
from kvrelay.tools.plan.setup import Drafting, PoolSizes, Setup, TierSizes
from kvrelay.tools.plan.simulator.cluster import SimulatedCluster, is_hopeless, simulate
from kvrelay.tools.plan.simulator.fast_forward import FastForwardScheduler
from kvrelay.tools.plan.simulator.record import Cause
from kvrelay.tools.plan.simulator.traffic import Loop, Replay
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.parallel import ParallelLayout
from tests.support.h100_costs import H100_COSTS, H100_PROFILE
from tests.support.hybrid_costs import STATE_BYTES, STATE_PROFILE, TOKEN_BYTES, WINDOW, WINDOW_PROFILE

SETUP = Setup(H100_PROFILE, Targets(1000, 20), LinkCost(50e9, 0.001), 64, 32768)
ONE, PAIR = PoolSizes(0, 1, "never"), PoolSizes(1, 1, "always")


SHARED = tuple(each / 2 for each in H100_COSTS.curve_seconds)
LOCKSTEP = H100_PROFILE.model_copy(
    update={"devices": 2, "layout": ParallelLayout(data=2), "shared_seconds": SHARED}
)
PIPELINE = H100_PROFILE.model_copy(update={"devices": 3, "layout": ParallelLayout(pipeline=3)})


def with_profile(setup=SETUP, **changes):
    return dataclasses.replace(setup, profile=H100_PROFILE.model_copy(update=changes))


def poisson(count, prompt, output, rate, prefix=0, prefixes=1):
    return Workload.of_fixed_lengths(count, prompt, output, prefix, prefixes).at_rate(rate)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_lone_request_takes_the_sum_of_its_steps(depth):
    traffic = Replay(Workload([TraceRequest(0, 1024, 300)]))
    record = simulate(with_profile(pipeline_depth=depth), ONE, traffic)
    prefill = H100_COSTS.step_seconds(1024, 1, 0, 1024 * 512)
    gaps = [H100_COSTS.step_seconds(1, 1, context) for context in range(1024, 1323)]
    assert record.first_tokens[0] == pytest.approx(prefill + H100_PROFILE.request_seconds)
    assert record.mean_gaps[0] == pytest.approx(sum(gaps) / 299)
    assert (record.steps, sum(record.gap_bins.values())) == (300, 299)


@pytest.mark.parametrize(
    "pools", [PoolSizes(0, 2, "never"), PoolSizes(1, 2, "always"), PoolSizes(1, 2, "auto")]
)
@pytest.mark.parametrize(
    ("depth", "profile", "prompt"),
    [
        (1, H100_PROFILE, 700),
        (2, H100_PROFILE, 700),
        (2, WINDOW_PROFILE, WINDOW - 40),
        (2, STATE_PROFILE, 700),
        (2, LOCKSTEP, 700),
    ],
    ids=["one step", "two steps", "windows", "states", "lockstep"],
)
def test_skipping_steps_changes_no_latency(pools, depth, profile, prompt, monkeypatch):
    setup = dataclasses.replace(SETUP, profile=profile.model_copy(update={"pipeline_depth": depth}))
    traffic = Replay(poisson(60, prompt, 90, rate=30))
    fast = simulate(setup, pools, traffic)
    monkeypatch.setattr(FastForwardScheduler, "uneventful_steps", lambda self: 0)
    slow = simulate(setup, pools, traffic)
    # A scheduled step rounds its mean context to whole tokens.
    assert sorted(fast.first_tokens) == pytest.approx(sorted(slow.first_tokens), rel=1e-4)
    assert sorted(fast.mean_gaps) == pytest.approx(sorted(slow.mean_gaps), rel=1e-4)
    assert fast.steps == slow.steps


@pytest.mark.parametrize("split", ["never", "always", "auto"])
def test_a_crowded_cluster_serves_everything_and_gives_everything_back(split):
    requests = poisson(80, 1500, 400, rate=60, prefix=1024, prefixes=3).requests
    requests[5::7] = [dataclasses.replace(each, output_tokens=1) for each in requests[5::7]]
    setup, traffic = with_profile(kv_blocks=500), Replay(Workload(requests))
    cluster = SimulatedCluster(
        setup, PoolSizes(1, 2, split), traffic, lambda record: False, lambda share: None
    )
    record = cluster.run()
    assert record.output_tokens == sum(each.output_tokens for each in requests)
    assert record.on_target + record.missed == 80
    assert record.preemptions and record.cached_tokens
    for view, node in cluster.replicas.items():
        assert (node.pool.counts().in_use, view.streams, view.prefill_tokens, view.claimed_blocks) == (0,) * 4


def test_a_cached_prefix_is_neither_computed_nor_sent_again():
    requests = [TraceRequest(moment, 1124, 4, (2**70, 8), 512) for moment in (0, 1)]
    record = simulate(SETUP, PAIR, Replay(Workload(requests)))
    assert record.cached_tokens == 1024
    assert record.kv_bytes == (1124 + 100) * H100_PROFILE.kv_bytes_per_token


def test_pulls_share_a_port():
    setup = dataclasses.replace(SETUP, link=LinkCost(1024 * H100_PROFILE.kv_bytes_per_token, 0.001))
    record = simulate(setup, PoolSizes(1, 4, "always"), Replay(Workload([TraceRequest(0, 1024, 2)] * 4)))
    assert sorted(record.mean_gaps) == pytest.approx([1, 2, 3, 4], abs=0.1)
    assert record.misses == {Cause.LINK: 4}


@pytest.mark.parametrize(
    ("pools", "prompt", "output", "cause"),
    [
        (PAIR, 4000, 8, Cause.PROMPT_POOL),
        (ONE, 4000, 8, Cause.DECODE_PREFILL),
        (PAIR, 64, 900, Cause.DECODE_ROOM),
    ],
)
def test_an_overload_is_blamed_on_its_pool_and_stopped_early(pools, prompt, output, cause):
    record = simulate(SETUP, pools, Replay(poisson(600, prompt, output, rate=100)), is_hopeless)
    assert record.failed and record.main_cause is cause
    assert len(record.first_tokens) < 400


def test_a_full_pool_is_not_taken_for_slow_prompts():
    record = simulate(with_profile(kv_blocks=400), ONE, Replay(poisson(60, 64, 2000, rate=4)))
    assert record.preemptions and record.main_cause is Cause.DECODE_ROOM


def test_a_request_misses_at_its_deadline_so_that_a_hopeless_run_stays_small():
    setup = with_profile(dataclasses.replace(SETUP, link=LinkCost(1e7, 0.001)), kv_blocks=4000)
    record = simulate(setup, PAIR, Loop(poisson(50, 8192, 16, rate=3), 3, 10, 50), is_hopeless)
    assert record.main_cause is Cause.LINK and record.most_live_requests < 30


def test_a_lead_in_does_not_thin_the_throughput():
    record = simulate(SETUP, ONE, Loop(poisson(200, 64, 500, rate=10), 10, 200, 200))
    assert record.output_rate == pytest.approx(10 * 500, rel=0.1)


@pytest.mark.parametrize("start", range(8))
def test_the_causes_of_misses_lead_to_the_best_ratio_beyond_a_dip(start):
    limits = [3, 5, 4, 7, 6, 8, 1, 1]

    def probe(pools, rate):
        cause = Cause.PROMPT_POOL if pools.prompt_nodes < 5 else Cause.DECODE_STEPS
        return Probe(rate <= limits[pools.prompt_nodes], cause, 0, 0)

    family = [PoolSizes.of(8, count, "auto") for count in range(8)]
    best = GoodputFinder(probe, 1.01).best(family, start, 5, 0, [Cause.PROMPT_POOL])
    assert best.pools.prompt_nodes == 5 and 8 / 1.011 < best.rate <= 8


@pytest.mark.parametrize("best_size", [None, 384, 2048, 8192])
def test_the_unsplit_search_finds_the_best_step_size_on_either_side_of_a_trough(best_size):
    def probe(scenario, pools, rate):
        size = pools.chunk_tokens
        limit = {None: 4, 256: 3, 384: 4, 512: 3, 2048: 4, 4096: 4.5, 8192: 4}.get(size, 1)
        limit = (5 if size == best_size else limit) / (1 if scenario.setup is SETUP else 2)
        cause = Cause.DECODE_PREFILL if (size or 0) < 384 else Cause.DECODE_STEPS
        return Probe(rate <= limit, cause, 0, 0, 0.9 * min(1, limit / rate))

    contest = Contest(Scenario(SETUP, poisson(10, 64, 8, rate=1), 0, 10), 2, probe, 1.02, origin=3)
    setup, found = contest.best_unsplit([with_profile(max_num_seqs=8), SETUP], guess=3)
    assert (setup, found.pools.chunk_tokens) == (SETUP, best_size) and 4.9 < found.rate <= 5


@pytest.mark.parametrize("pools", [ONE, PAIR, PoolSizes(0, 1, "never", 512)])
def test_a_rate_that_is_ruled_out_without_a_run_does_fail(pools):
    scenario = Scenario(SETUP, poisson(60, 4096, 2, rate=1, prefix=2048, prefixes=3), lead_in=0, judged=120)
    rate = next(each for each in range(5, 100) if is_out_of_reach(scenario, pools, each))
    assert rate > 10 and not scenario.probe(pools, rate).passed


def test_goodput_is_no_more_than_the_device_can_keep_up():
    scenario = Scenario(SETUP, poisson(100, 2048, 1, rate=1), lead_in=100, judged=400)
    found = GoodputFinder(scenario.probe, 1.02).find(ONE, guess=15)
    capacity = 4 / H100_COSTS.step_seconds(8192, 4, 0, 8192 * 1024)
    # The run lasts 23 s, and a queue of 1 s is on target.
    assert 0.85 * capacity < found.rate < 1.05 * capacity


@pytest.mark.parametrize("peak", [0, 7, 30, 62])
def test_climbing_finds_the_peak(peak):
    assert climb(lambda place: -abs(place - peak), 20, 63, 4) == peak


@pytest.mark.parametrize(
    ("profile", "moved"),
    [(WINDOW_PROFILE, (4096 + 3 * WINDOW) * TOKEN_BYTES), (STATE_PROFILE, 4096 * TOKEN_BYTES + STATE_BYTES)],
    ids=["windows", "states"],
)
def test_a_hand_off_moves_what_is_live_and_a_step_reads_it(profile, moved):
    setup = dataclasses.replace(SETUP, profile=profile)
    traffic = Replay(Workload([TraceRequest(0, 4096, 300)]))
    assert simulate(setup, PAIR, traffic).kv_bytes == moved
    gaps = [profile.costs.step_seconds(1, 1, profile.costs.context(length)) for length in range(4096, 4395)]
    assert simulate(setup, ONE, traffic).mean_gaps[0] == pytest.approx(sum(gaps) / 299, rel=1e-4)


def test_a_shared_prefix_hits_only_once_a_state_is_saved_after_it():
    traffic = Replay(poisson(6, 3000, 4, rate=0.1, prefix=2048))
    plain, recurrent = (
        simulate(dataclasses.replace(SETUP, profile=profile), PAIR, traffic).cached_tokens
        for profile in (H100_PROFILE, STATE_PROFILE)
    )
    assert (plain, recurrent) == (5 * 2048, 4 * 2048)


@pytest.mark.parametrize("profile", [WINDOW_PROFILE, STATE_PROFILE], ids=["windows", "states"])
@pytest.mark.parametrize("pools", [ONE, PAIR], ids=["unsplit", "split"])
def test_a_tight_pool_of_several_groups_preempts_and_finishes(profile, pools):
    setup = dataclasses.replace(SETUP, profile=profile.model_copy(update={"kv_blocks": 1200}))
    record = simulate(setup, pools, Replay(poisson(20, 200, 1500, rate=100)))
    assert record.preemptions and len(record.mean_gaps) == 20


def test_a_prefill_on_one_replica_holds_up_the_streams_of_another():
    def longest_gap_ms(profile):
        traffic = Replay(Workload([TraceRequest(0, 64, 200), TraceRequest(0.2, 4096, 1)]))
        return simulate(dataclasses.replace(SETUP, profile=profile), ONE, traffic).latencies_ms()[
            "inter_token_ms"
        ]["max"]

    apart = LOCKSTEP.model_copy(update={"shared_seconds": ()})
    step = H100_COSTS.step_seconds(4096, 1, 0, 4096 * 2048)
    # The experts' half of the step is shared with a replica that has one token.
    shared = step - (H100_COSTS.gemm_seconds(4096) - H100_COSTS.gemm_seconds(2048)) / 2
    assert longest_gap_ms(LOCKSTEP) == pytest.approx(1000 * shared, rel=0.01)
    assert longest_gap_ms(apart) == pytest.approx(1000 * H100_COSTS.gemm_seconds(1), rel=0.01)


def test_a_pipeline_overlaps_a_prompts_chunks_but_not_a_streams_tokens():
    traffic = Replay(Workload([TraceRequest(0, 8192, 300)]))
    setup = dataclasses.replace(SETUP, profile=PIPELINE.model_copy(update={"step_tokens": 1024}))
    record = simulate(setup, ONE, traffic)
    chunks = [H100_COSTS.step_seconds(1024, 1, at, H100_COSTS.pairs(at, 1024)) for at in range(0, 8192, 1024)]
    assert record.first_tokens[0] == pytest.approx(sum(chunks) + 2 * chunks[-1] + PIPELINE.request_seconds)
    assert record.mean_gaps[0] == pytest.approx(3 * H100_COSTS.step_seconds(1, 1, 8192 + 150), rel=0.05)


def test_a_family_fills_its_gpus_with_nodes_of_two_sizes():
    setup = dataclasses.replace(SETUP, profile=LOCKSTEP, prompt_profile=PIPELINE)
    counts = [(each.prompt_nodes, each.decode_nodes) for each in setup.family(12, "auto")]
    assert counts == [(0, 6), (1, 4), (2, 3), (3, 1)]


@pytest.mark.parametrize(
    "profile", [H100_PROFILE, WINDOW_PROFILE, STATE_PROFILE], ids=["full", "window", "state"]
)
@pytest.mark.parametrize(("tiers", "place"), [(TierSizes(40), "host"), (TierSizes(0, 40), "disk")])
@pytest.mark.parametrize("pools", [ONE, PAIR], ids=["unsplit", "split"])
def test_documents_that_exceed_the_pool_come_from_a_tier(profile, tiers, place, pools):
    setup = dataclasses.replace(SETUP, profile=profile.model_copy(update={"kv_blocks": 1500}), tiers=tiers)
    requests = [TraceRequest(2.0 * number, 4096, 3, (number % 8,), 4096) for number in range(24)]
    with_tier, without = (
        simulate(each, pools, Replay(Workload(requests)))
        for each in (setup, dataclasses.replace(setup, tiers=TierSizes()))
    )
    assert with_tier.cached_tokens >= 16 * (4096 - 256) > without.cached_tokens
    assert with_tier.cached_shares()[place] > 0.1
    assert place == "disk" or max(with_tier.first_tokens[8:]) < min(with_tier.first_tokens[:8]) / 3


def test_a_burst_on_one_prefix_spreads_by_fetching_it():
    requests = [TraceRequest(3.0 * bool(number), 9000, 3, (0,), 8192) for number in range(25)]
    record = simulate(SETUP, PoolSizes(0, 3, "never"), Replay(Workload(requests)))
    assert record.cached_tokens == 24 * 8192 and record.brought_tokens["peer"] >= 2 * 8192


def test_drafts_shorten_the_gaps_of_few_streams_and_never_lengthen_any():
    def gain(streams, acceptance):
        setups = SETUP, dataclasses.replace(SETUP, drafting=Drafting(acceptance, 0.05))
        traffic = Replay(Workload([TraceRequest(0, 16, 200)] * streams))
        plain, drafted = (simulate(each, ONE, traffic).mean_gaps[-1] for each in setups)
        return plain / drafted

    # Four drafts give 3.36 tokens, for a fifth of a step.
    assert gain(1, 0.8) == pytest.approx(3.36 / 1.2, rel=0.02)
    assert gain(1, 0.05) == 1 <= gain(250, 0.8) < 1.05
