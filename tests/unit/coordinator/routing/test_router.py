import dataclasses
import random

import pytest

from coordinator.routing import cache_index, shortlist
from coordinator.routing.cost_estimator import price_of_work
from coordinator.routing.node_view import NodeView, Work
from coordinator.routing.router import Router, RoutingRequest
from kvrelay_common.cost_model.cache_shape import GroupSize
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import short_key, state_key, window_key
from tests.support.h100_costs import H100_COSTS
from tests.support.hybrid_costs import STATE_GROUPS, WINDOW, WINDOW_COSTS, WINDOW_GROUPS

KEYS = list(range(2000))
LONG = RoutingRequest(prompt_tokens=1600, max_tokens=10, choices=1, keys=KEYS[:100])
FAST, SLOW = LinkCost(200e9, 0.0005), LinkCost(1e9, 0.001)


def node(epoch, queued=(), link=FAST, **state):
    sources = {source: LinkMeter(link) for source in (1, 2)}
    view = NodeView(epoch, 16, 65536, 256, **{"unpinned_blocks": 1000, "sources": sources, **state})
    for tokens in queued:
        view.add(Work(prefill_tokens=tokens))
    return view


def gpu(epoch, streams=0, itl=0.03, cached=0, **state):
    """A node that reports its costs. Each of its streams has 1,000 tokens."""
    return node(
        epoch,
        **{
            "token_budget": TokenBudget(H100_COSTS, itl),
            "pipeline_depth": 2,
            "groups": (GroupSize(131072),),
            "unpinned_blocks": 28000,
        }
        | {"streams": streams, "context_tokens": 1000 * streams, "cached_keys": set(KEYS[: cached // 16])}
        | state,
    )


def prompt_of(tokens, **fields):
    return RoutingRequest(tokens, 200, 1, KEYS[: tokens // 16], **fields)


def auto(tokens, prompt, decode, ttft_ms=2000, **fields):
    return Router("auto", ttft_ms).place(prompt_of(tokens, **fields), [prompt], [decode])


def chosen(prompts, decodes, demand=LONG, split="always", **options):
    placement = Router(split, **options).place(demand, prompts, decodes)
    return placement and tuple(view and view.epoch for view in (placement.prompt, placement.decode))


def test_a_cached_prefix_outweighs_a_short_queue_but_not_a_long_one():
    for queued, winner in ((1000, 2), (3000, 1)):
        assert chosen([node(1), node(2, [queued], cached_keys=set(KEYS))], [node(3)]) == (winner, 3)


def test_a_cached_prefix_is_worth_a_longer_queue_when_every_node_has_one():
    cached = node(2, [6000], cached_keys=set(KEYS))
    assert chosen([node(1), cached], [node(3)]) == (1, 3)
    assert chosen([node(1, [10]), cached], [node(3)]) == (2, 3)


def test_a_decode_node_whose_steps_are_full_draws_the_first_token_itself():
    placement = auto(4000, gpu(1), gpu(3, streams=100, queued=[300]))
    assert 3000 < placement.head_tokens < 4000


def test_a_router_that_is_blind_to_caches_takes_the_least_loaded():
    assert chosen([node(1), node(2, [100], cached_keys=set(KEYS))], [node(3)], cache_aware=False) == (1, 3)


def test_only_a_leading_run_of_keys_counts():
    assert chosen([node(1, cached_keys=set(KEYS[1:])), node(2, cached_keys={0})], [node(3)]) == (2, 3)


def test_free_blocks_outweigh_a_cached_prefix_and_fewer_streams():
    full = node(3, cached_keys=set(KEYS[:50]), blocks_in_use=990)
    assert chosen([node(1)], [full, node(4, streams=20)]) == (1, 4)


def test_passing_over_hopeless_nodes_never_changes_the_choice():
    draw = random.Random(0)
    for _ in range(300):
        states = [(draw.randrange(0, 101, 10), draw.randrange(0, 1600, 80)) for _ in range(12)]
        nodes = [
            node(epoch, [queued], cached_keys=set(KEYS[:cached]), last_chosen=draw.randrange(99))
            for epoch, (cached, queued) in enumerate(states)
        ]
        saved = 16 * (1 + price_of_work(nodes))
        best = min(nodes, key=lambda n: (n.prefill_tokens - saved * len(n.cached_keys), n.last_chosen))
        assert chosen([], nodes) == (None, best.epoch)


def test_equal_nodes_take_turns_whatever_noise_their_fits_have():
    noisy = TokenBudget(
        dataclasses.replace(H100_COSTS, curve_seconds=tuple(1.2 * s for s in H100_COSTS.curve_seconds))
    )
    router, prompts, decodes = (
        Router("always"),
        [gpu(1), gpu(2, token_budget=noisy)],
        [gpu(3, token_budget=noisy), gpu(4)],
    )
    placements = [router.place(LONG, prompts, decodes) for _ in range(4)]
    assert [(each.prompt.epoch, each.decode.epoch) for each in placements] == [(1, 3), (2, 4)] * 2


def test_faster_hardware_is_worth_a_queue():
    slow = TokenBudget(
        dataclasses.replace(H100_COSTS, curve_seconds=tuple(3 * s for s in H100_COSTS.curve_seconds))
    )
    for queued, winner in ((2000, 2), (6000, 1)):
        prompts = [gpu(1, token_budget=slow, hardware="old"), gpu(2, queued=[queued], hardware="new")]
        assert chosen(prompts, [gpu(3)]) == (winner, 3)


def test_nodes_that_cannot_take_the_request_are_passed_over():
    small, unlinked = node(1, unpinned_blocks=100), node(5)
    assert chosen([small, unlinked, node(2, [9999])], [node(3)]) == (2, 3)
    assert chosen([small, unlinked], [node(3)]) == (None, 3)
    assert chosen([node(1)], [node(3, unpinned_blocks=100)]) is None


def test_each_split_mode_among_nodes_that_report_no_costs():
    short, prompts = RoutingRequest(256, 10, 1, KEYS[:16]), [node(1)]
    assert [chosen(prompts, [node(3)], short, split) for split in ("always", "auto")] == [(1, 3), (None, 3)]
    assert [chosen(prompts, [node(3)], LONG, split) for split in ("auto", "never")] == [(1, 3), (None, 3)]
    assert chosen(prompts, [node(3, cached_keys=set(KEYS[:90]))], LONG, "auto") == (None, 3)
    assert chosen(prompts, [node(3)], RoutingRequest(1600, 1, 1, KEYS[:100])) == (1, None)
    placement = auto(8000, node(1, [9000] * 9, cached_keys=set(KEYS[:400])), node(3))
    assert (placement.head_tokens, placement.first_token_seconds) == (8000, None)


def test_a_short_prompt_rides_along_and_a_long_one_goes_to_an_idle_prompt_node():
    short, long = (auto(tokens, gpu(1), gpu(3, streams=8)) for tokens in (100, 8000))
    assert short.prompt is None and short.decode_work.prefill_tokens == 100
    assert (long.head_tokens, long.prompt_work.prefill_tokens, long.decode_work.prefill_tokens) == (
        8000,
        8000,
        0,
    )
    assert long.first_token_seconds == pytest.approx(H100_COSTS.prefill_seconds(0, 8000, 2048))
    assert long.reason.startswith("remote: it is soonest. Predicted: local ")


def test_a_queue_on_the_prompt_node_spills_only_onto_spare_arithmetic():
    assert auto(2000, gpu(1, queued=[2000] * 6), gpu(3, streams=32)).prompt is None
    assert auto(2000, gpu(1, queued=[2000] * 6), gpu(3, streams=224, itl=0.018)).head_tokens > 1700


def test_streams_whose_kv_has_not_come_leave_some_arithmetic_spare():
    decode, work = gpu(3, itl=0.02), Work(streams=1, context_tokens=20000, awaited_tokens=20000)
    for _ in range(16):
        decode.add(work)
    assert auto(2000, gpu(1, queued=[2000] * 16), decode).prompt is None
    for _ in range(16):
        decode.finish_hand_off(work)
    assert auto(2000, gpu(1, queued=[2000] * 16), decode).head_tokens > 1700


def test_a_decode_node_whose_steps_in_flight_outlast_the_target_draws_the_first_token_itself():
    assert auto(8000, gpu(1), gpu(3, streams=100, itl=0.1)).head_tokens == 8000
    assert 7000 < auto(8000, gpu(1), gpu(3, streams=100, itl=0.015)).head_tokens < 8000


def test_a_slow_link_keeps_a_prompt_on_the_decode_node():
    assert auto(8000, gpu(1), gpu(3, streams=32, link=SLOW)).prompt is None


def test_a_prefix_on_the_decode_node_keeps_a_prompt_there():
    placement = auto(8000, gpu(1), gpu(3, streams=32, cached=7000))
    assert placement.prompt is None and placement.decode_work.prefill_tokens == 8000 - 6992


def test_a_busy_prompt_node_lends_its_cached_head_and_the_decode_node_computes_the_tail():
    nodes = gpu(1, cached=16000, queued=[2000] * 8), gpu(3, streams=32)
    placement = auto(18000, *nodes)
    assert (placement.head_tokens, placement.prompt_work.prefill_tokens) == (16000, 0)
    assert placement.decode_work.prefill_tokens == 2000
    assert placement.reason.startswith(
        "partial (16000 of 18000 tokens from the prompt node, which are cached"
    )
    assert auto(18000, *nodes, has_prompt_logprobs=True).head_tokens in (0, 18000)


def test_a_tail_on_the_decode_node_keeps_a_slow_transfer_from_stalling_the_stream():
    placement = auto(8000, gpu(1), gpu(3, streams=16, itl=0.008, link=LinkCost(3e9, 0.001)))
    assert placement.head_tokens == 7999 and placement.reason.startswith("partial")
    assert placement.prompt_work.prefill_tokens == placement.head_tokens


def test_a_decode_node_at_its_target_takes_only_the_last_token_despite_a_queue():
    decode = gpu(3, streams=160, itl=0.015)
    assert auto(600, gpu(1, queued=[600] * 12), decode).head_tokens == 599


def test_a_few_long_streams_keep_a_cached_prompt_off_a_decode_node_with_a_tight_target():
    def is_split(itl):
        decode = gpu(3, streams=2, itl=itl, cached=15000, context_tokens=40000)
        return auto(16000, gpu(1, cached=15000, queued=[4000]), decode).prompt is not None

    assert is_split(itl=0.009) and not is_split(itl=0.05)


@pytest.mark.parametrize("split", ["always", "never"])
def test_a_burst_with_one_new_prefix_goes_to_the_node_that_is_computing_it(split):
    nodes = [gpu(epoch, queued=[100], local_transport="shm") for epoch in (1, 2)]
    pools = (nodes, [gpu(3)]) if split == "always" else ([], nodes)

    def computed(keys):
        placement = Router(split).place(RoutingRequest(9000, 200, 1, keys), *pools)
        view = placement.prompt or placement.decode
        view.add(work := placement.prompt_work if placement.prompt else placement.decode_work)
        return view.epoch, work.prefill_tokens

    others = [-key for key in KEYS[1:563]]
    assert computed(KEYS[:562]) == (1, 9000)
    assert computed(KEYS[:520] + others[520:]) == (1, 9000 - 8192)
    assert computed(others) == (2, 9000)


def test_nodes_on_one_device_move_only_what_is_cached():
    decode = gpu(3, streams=32, device_id="a")
    placement = auto(8000, gpu(1, device_id="a"), decode)
    assert placement.prompt is None and "share a device" in placement.reason
    assert auto(8000, gpu(1, device_id="a", cached=6400), decode).head_tokens == 6400
    prompts = [gpu(1, device_id="a"), gpu(2, device_id="b", queued=[500])]
    assert chosen(prompts, [decode], prompt_of(8000), "auto") == (2, 3)


def test_cores_are_shared_only_once_the_busy_nodes_want_more_than_there_are():
    half = {"device_id": "host", "device_share": 0.5}
    prompts, decode = [gpu(1, **half)], gpu(3, streams=8, **half)
    assert chosen(prompts, [decode, gpu(4, unpinned_blocks=1, **half)], prompt_of(8000), "auto") == (1, 3)
    assert chosen(prompts, [decode, gpu(4, streams=64, **half)], prompt_of(8000), "auto") == (None, 3)


def test_any_placement_covers_the_prompt_once_and_its_work_can_be_taken_back():
    draw, router = random.Random(0), Router("auto", 500)
    prompts = [gpu(epoch, cached=draw.randrange(20000)) for epoch in (1, 2)]
    decodes = [gpu(3, cached=2000), gpu(4, link=LinkCost(10e9, 0.001), itl=0.02), gpu(5, itl=0.001)]
    live, kinds = [], set()
    for _ in range(1500):
        tokens = draw.choice([1, 16, 33, 500, 4096, draw.randrange(1, 32000)])
        keys = KEYS[: draw.randrange(tokens // 16 + 1)]
        placement = router.place(
            RoutingRequest(tokens, draw.choice([1, 99]), draw.choice([1, 3]), keys), prompts, decodes
        )
        head = placement.head_tokens
        kinds.add((head > 0) + (head == tokens))
        assert bool(placement.prompt) == (head > 0) and (head >= tokens - 1 or head % 16 == 0)
        assert placement.prompt_work.prefill_tokens <= head <= tokens - placement.decode_work.prefill_tokens
        assert placement.first_token_seconds > 0
        for view, work in (
            (placement.prompt, placement.prompt_work),
            (placement.decode, placement.decode_work),
        ):
            if view:
                view.add(work)
                for finish in draw.sample([view.finish_hand_off, view.finish_prefill], draw.randrange(3)):
                    work = finish(work)
                live.append((view, work))
        while len(live) > 40:
            view, work = live.pop(draw.randrange(len(live)))
            view.remove(work)
    for view, work in live:
        view.remove(work)
    assert kinds == {0, 1, 2}
    assert not any(view.prefills or view.queue_load or view.stream_load for view in prompts + decodes)
    assert not any(view.computing for view in prompts + decodes)
    assert not any(view.awaited_tokens for view in decodes)


# Models with windows or recurrent states

HASHES = [number.to_bytes(32, "little") for number in range(0, 8000, 4)]
HASHED_KEYS = list(map(short_key, HASHES))


def hashed_prompt(tokens, **fields):
    demand = prompt_of(tokens, **fields)
    demand.keys[:] = HASHED_KEYS[: len(demand.keys)]
    return demand


def keys_of(pages, *states):
    return {
        *HASHED_KEYS[: pages // 16],
        *(short_key(state_key(HASHES[tokens // 16 - 1])) for tokens in states),
    }


def test_a_prompt_goes_where_a_state_is_saved_and_is_pulled_where_its_pages_are():
    prompts = [node(1, groups=STATE_GROUPS, cached_keys=keys_of(1600))]
    prompts.append(node(2, groups=STATE_GROUPS, cached_keys=keys_of(1024, 512, 800, 1200)))
    decodes = [node(3, groups=STATE_GROUPS), node(4, groups=STATE_GROUPS, cached_keys=keys_of(1504))]
    placement = Router("always").place(hashed_prompt(1600), prompts, decodes)
    assert (placement.prompt.epoch, placement.prompt_work.prefill_tokens) == (2, 800)
    assert (placement.decode.epoch, placement.decode_work.blocks) == (4, 6 + 144)


def test_a_decode_node_with_the_pages_fetches_only_the_state_of_a_cached_head():
    source = gpu(1, groups=STATE_GROUPS, cached_keys=keys_of(8000, 7808), queued=[8000] * 10)
    reader = gpu(3, groups=STATE_GROUPS, cached_keys=keys_of(8000))
    placement = Router("auto").place(hashed_prompt(8000), [source], [reader])
    assert (placement.head_tokens, placement.decode_work.prefill_tokens) == (7808, 192)


def test_a_state_that_is_slow_to_move_keeps_a_short_prompt_on_the_decode_node():
    def head_tokens(groups):
        return auto(
            400, gpu(1, groups=groups), gpu(3, 200, 0.1, groups=groups, link=SLOW, unpinned_blocks=60000)
        )

    assert head_tokens(STATE_GROUPS[:1]).head_tokens > head_tokens(STATE_GROUPS).head_tokens == 0


def test_a_pool_holds_a_longer_sequence_when_windows_are_freed():
    long, full = hashed_prompt(9600), (GroupSize(),) * 4
    assert chosen([], [node(3, groups=full)], long) is None
    placement = Router("never").place(long, [], [node(3, groups=WINDOW_GROUPS)])
    assert placement.decode_work.blocks == (9600 + 3 * WINDOW) // 16


@pytest.mark.parametrize(("spare", "moves"), [(150, False), (160, True)])
def test_a_stream_moves_only_where_its_state_fits(spare, moves):
    target = node(3, groups=STATE_GROUPS, blocks_in_use=1000 - spare)
    assert bool(Router("auto").place_move(hashed_prompt(100), [target])) == moves


@pytest.mark.parametrize("length", [320, 4096])
def test_the_context_of_a_step_follows_from_the_blocks_in_use(length):
    windowed = gpu(3, groups=WINDOW_GROUPS, token_budget=TokenBudget(WINDOW_COSTS))
    recurrent = gpu(4, groups=STATE_GROUPS)
    for view in windowed, recurrent:
        view.add(Work(streams=10, context_tokens=100))
        view.take_heartbeat(28000, 10 * view.cache.blocks_held(length), 256)
    assert recurrent.read_tokens == 10 * length
    assert windowed.read_tokens == 10 * (length + 3 * min(length, WINDOW)) // 4


def test_with_windows_alone_the_last_window_is_a_hit():
    groups = (GroupSize(1, WINDOW),)
    nodes = [node(3, groups=groups), node(4, [100], groups=groups, cached_keys=set(HASHED_KEYS[40:90]))]
    placement = Router("never").place(hashed_prompt(1600), [], nodes)
    assert (placement.decode.epoch, placement.decode_work.prefill_tokens) == (4, 160)


def test_pages_whose_windows_have_been_evicted_are_no_hit():
    windows = {short_key(window_key(each)) for each in HASHES[80 - WINDOW // 16 : 80]}
    view = node(3, groups=WINDOW_GROUPS, cached_keys=keys_of(1600))
    assert view.resumable_blocks(HASHED_KEYS[:100], 1601) == 0
    view.host_cache.update(windows, ())
    assert view.resumable_blocks(HASHED_KEYS[:100], 1601) == 80


def test_a_faster_tier_is_preferred_and_its_load_is_predicted():
    nodes = [gpu(3), gpu(4), gpu(5, cached=8000), gpu(6, cached=16000)]
    nodes[1].disk_cache.update(KEYS[:1000], ())
    nodes[1].disk_cache.bytes_per_second = 10e9
    nodes[2].host_cache.update(KEYS[500:1000], ())
    placements = [Router("never").place(prompt_of(16010), [], nodes[:count]) for count in (4, 3, 2, 1)]
    assert [each.decode.epoch for each in placements] == [6, 5, 4, 3]
    in_pool, half_on_host, on_disk, _ = (each.first_token_seconds for each in placements)
    assert (half_on_host - in_pool, on_disk - in_pool) == pytest.approx((0.042, 0.21), rel=0.01)
    assert [each.decode_work.blocks for each in placements] == [1, 501, 1001, 1001]


@pytest.mark.parametrize(
    ("queued", "machine", "expected"),
    [([], "a", (3, None)), ([8000] * 4, "a", (4, 3)), ([8000] * 4, "b", (4, None))],
    ids=["to the cache", "the cache comes to it", "recomputed, since the network is slow"],
)
def test_a_request_and_a_cache_meet_in_the_cheapest_way(queued, machine, expected):
    holder = gpu(3, cached=16000, queued=queued, machine="a", local_transport="cuda-ipc")
    other = gpu(4, machine=machine, local_transport="cuda-ipc")
    placement = Router("never").place(prompt_of(16100), [], [other, holder])
    assert (placement.decode.epoch, placement.peer and placement.peer.epoch) == expected
    if placement.peer:
        assert (placement.peer_tokens, placement.decode_work.prefill_tokens) == (16000, 100)
        other.unreachable.add(3)
        assert not Router("never").place(prompt_of(16100), [], [other, holder]).peer


def test_a_large_tier_is_known_by_a_bounded_sample_that_never_overstates_a_hit(monkeypatch):
    monkeypatch.setattr(cache_index, "MOST_KEYS", 1000)
    rng, view = random.Random(0), gpu(3)
    prompts = [[rng.getrandbits(64) for _ in range(1000)] for _ in range(10)]
    for keys in prompts:
        view.disk_cache.update(keys, keys[:0])
        view.disk_cache.update((), keys[700:])
    assert len(view.disk_cache.keys) <= 1000
    assert all(640 < view.resumable_blocks(keys, 16001) <= 700 for keys in prompts)


def large_pools(seed):
    rng = random.Random(seed)
    links = {epoch: LinkMeter(FAST) for epoch in range(100)}
    prompts = [gpu(epoch, queued=[rng.randrange(1, 8000)]) for epoch in range(100)]
    streams = rng.sample(range(1, 101), 100)
    return prompts, [gpu(100 + place, streams=count, sources=links) for place, count in enumerate(streams)]


@pytest.mark.parametrize("seed", range(3))
def test_a_large_pool_is_shortlisted_with_its_lightest_nodes_and_its_best_holders(seed, monkeypatch):
    prompts, decodes = large_pools(seed)
    rng = random.Random(seed)
    for view in (*prompts, *decodes):
        view.cached_keys.update(KEYS[:8])
    for view in rng.sample(prompts, 10):
        view.cached_keys.update(KEYS[:900])
    rng.choice(prompts).host_cache.update(KEYS[:1900], ())
    demands = [prompt_of(tokens) for tokens in (300, 14000, 30000)] + [
        RoutingRequest(4000, 200, 1, [-1] * 250)
    ]
    listed = [chosen(prompts, decodes, demand) for demand in demands]
    monkeypatch.setattr(shortlist, "_EXACT_POOL_SIZE", 100)
    assert listed == [chosen(prompts, decodes, demand) for demand in demands]


def test_a_burst_spreads_over_a_large_pool_and_a_long_request_finds_the_one_node_that_holds_it():
    decodes, router = [gpu(epoch, unpinned_blocks=1000) for epoch in range(100)], Router("never")
    for _ in range(300):
        placement = router.place(RoutingRequest(100, 100, 1, []), [], decodes)
        placement.decode.add(placement.decode_work)
    assert {view.streams for view in decodes} == {3}
    decodes = [*decodes, gpu(100, streams=50)]
    assert router.place(RoutingRequest(20000, 100, 1, []), [], decodes).decode.epoch == 100
