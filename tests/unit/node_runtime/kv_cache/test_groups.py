import random

import pytest

from decode_node.policy import DecodePolicy
from kvrelay_proto.layout import block_bytes, page_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.groups import layout_plan, plan_pool, plan_stages
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.spec import (
    FullAttentionSpec,
    IndexerSpec,
    LatentSpec,
    SlidingWindowSpec,
    StateSpec,
)
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose
from tests.support.symbolic_cache import request, unsampled

BF16 = "bfloat16"


def gemma_3_27b():
    full, window = FullAttentionSpec(16, 128, BF16), SlidingWindowSpec(16, 128, BF16, 1024)
    return [(layer, full if layer % 6 == 5 else window) for layer in range(62)]


def gemma_4_26b(ranks=1):
    full = FullAttentionSpec(max(1, 2 // ranks), 512, BF16, total_heads=2)
    window = SlidingWindowSpec(8 // ranks, 256, BF16, 1024, total_heads=8)
    return [(layer, full if layer % 6 == 5 else window) for layer in range(30)]


def test_one_group_has_the_blocks_of_the_layout_on_the_wire():
    layout = KvLayout(layers=3, kv_heads=8, head_count=4, head_dim=32, dtype="float16", block_size=16)
    plan = layout_plan(layout)
    assert (plan.planes, plan.page_bytes, plan.block_bytes) == (3, page_bytes(layout), block_bytes(layout))
    assert [(each.group, each.page, each.offset) for each in plan.entries] == [(0, n, 0) for n in range(3)]


def test_latent_vectors_and_indexer_keys_share_a_table_and_waste_nothing():
    caches = [(layer, LatentSpec(576, BF16)) for layer in range(8)] + [(0, IndexerSpec(128, BF16))]
    plan = plan_pool(caches, 16)
    assert len(plan.groups) == 1 and plan.block_bytes == (8 * 576 + 128) * 16 * 2


def test_a_state_spans_blocks_of_the_attention_layers_size():
    state = [StateSpec("conv", (10240, 3), BF16), StateSpec("recurrent", (48, 128, 128), "float32")]
    caches = [
        (n, each) for n in range(64) for each in (state if n % 4 < 3 else [FullAttentionSpec(4, 256, BF16)])
    ]
    plan = plan_pool(caches, 16)
    assert plan.block_bytes == 1 << 20 and [group.state_blocks for group in plan.groups] == [0, 147]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_groups_are_the_same_at_any_tensor_parallel_size(ranks):
    def members(caches):
        return [(each.layer, each.group) for each in plan_pool(caches, 16).entries]

    assert members(gemma_4_26b(ranks)) == members(gemma_4_26b())


def test_six_streams_of_32000_tokens_run_in_the_pool_that_held_37056_tokens_of_gemma_3_27b():
    plan = plan_pool(gemma_3_27b(), 16)
    blocks = 37_056 * sum(spec.page_bytes(1) for _, spec in gemma_3_27b()) // plan.block_bytes
    scheduler = Scheduler(KVCacheManager(plan.groups, blocks, 16), DecodePolicy(), 8, 8192, float)
    for number in range(6):
        scheduler.add(staging := unsampled(Purpose.STAGE, [number] * 32_000))
        scheduler.admit_staging()
        scheduler.confirm(staging)
        scheduler.start(staging, [request(staging.tokens, 200, begun=[0])])
    for _ in range(100):
        batch = scheduler.schedule()
        scheduler.update_from_output(batch, ModelRunnerOutput([0] * len(batch.sampled_sequences)))
    assert len(scheduler.running) == 6 and not scheduler.counters.preemptions


@pytest.mark.parametrize("seed", range(40))
def test_no_two_caches_of_a_group_overlap(seed):
    rng = random.Random(seed)
    kinds = [
        FullAttentionSpec(rng.choice([1, 2]), 16, BF16),
        SlidingWindowSpec(rng.choice([1, 2]), 16, BF16, 32),
        SlidingWindowSpec(2, 16, BF16, 100),
        LatentSpec(rng.choice([40, 64]), BF16),
        StateSpec("recurrent", (rng.randint(1, 9), 100), "float32"),
    ]
    kinds = rng.sample(kinds, rng.randint(1, 5))
    caches = [(layer, rng.choice(kinds)) for layer in range(rng.randint(1, 30))]
    plan = plan_pool(caches, 16)
    assert len(plan.entries) == len(caches) and all(plan.entry(*each) for each in caches)
    for group in plan.groups:
        end = 0
        for entry in group.entries:
            start = entry.page * plan.page_bytes + entry.offset
            assert start >= end
            end = start + (entry.spec.nbytes if group.state_blocks else entry.spec.page_bytes(16))
            assert getattr(entry.spec, "window", 0) == group.window
        assert end <= (group.state_blocks or 1) * plan.block_bytes


def test_each_pipeline_stage_has_every_group_and_a_share_of_a_block():
    whole = plan_pool(gemma_3_27b(), 16)
    stages = plan_stages(whole, [range(31), range(31, 62)])
    assert [plan.planes for plan in (whole, *stages)] == [5, 3, 3]
    for group, *parts in zip(whole.groups, *(plan.groups for plan in stages), strict=True):
        assert [each.layer for part in parts for each in part.entries] == [
            each.layer for each in group.entries
        ]


def test_a_state_takes_as_many_blocks_on_every_stage_even_on_one_that_has_none():
    state, pages = StateSpec("recurrent", (8, 64, 64), "float32"), FullAttentionSpec(4, 64, BF16)
    stages = plan_stages(plan_pool(enumerate([state, state, state, pages, pages]), 16), [[0, 1], [2, 3], [4]])
    assert [[group.state_blocks for group in plan.groups] for plan in stages] == [[0, 16]] * 3
    assert [[len(group.entries) for group in plan.groups] for plan in stages] == [[0, 2], [1, 1], [1, 0]]
