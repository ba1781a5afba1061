"""The host and disk tiers beside a CUDA device."""

import random

import pytest
import torch

from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_transfer.block_reader import LocalPool
from node_runtime.kv_transfer.tiers import host_blocks
from node_runtime.kv_transfer.tiers.host_blocks import allocate_host, block_copier
from node_runtime.memory.region import Region, allocate_region
from node_runtime.profiling.marks import Marks
from tests.integration.families.test_split import checkpoint
from tests.integration.tiers.test_tiers import ask, assert_both_tiers_serve, single_node
from tests.support.family_checks import LONG
from tests.support.in_process import random_prompt, until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CUDA = {"device": "cuda:0", "enforce_eager": True}


@pytest.mark.parametrize(("heads", "is_old_driver"), [(8, False), (1, False), (8, True)])
def test_scattered_blocks_go_to_the_host_and_back(heads, is_old_driver, monkeypatch):
    if is_old_driver:
        monkeypatch.setattr(host_blocks, "engine_copier", lambda stream: None)
    device, count, rng = torch.device("cuda:0"), 200, random.Random(0)
    layout = KvLayout(layers=32, head_count=heads, head_dim=64, dtype="bfloat16", block_size=16)
    region = allocate_region(count * block_bytes(layout), device)
    pool = region.bytes.random_().view(32, count, -1)
    before, local = pool.clone(), LocalPool(layout, count, region, "auto", 1.0, None, Marks())
    host = Region([allocate_host(count // 2 * block_bytes(layout), device) for _ in range(2)])
    sources, places, targets = (rng.sample(range(count), 150) for _ in range(3))
    torch.cuda.synchronize()
    block_copier(local, to_pool=False).copy(sources, host, places)
    block_copier(local, to_pool=True).copy(targets, host, places)
    before[:, targets] = before[:, sources]
    assert torch.equal(pool, before)


@pytest.mark.parametrize("name", ["mistral", "qwen3.5"])
async def test_both_tiers_give_transformers_answers(lab, tmp_path, name):
    lab.folder = checkpoint(name)
    await assert_both_tiers_serve(lab, tmp_path, **CUDA)


async def test_the_host_tier_is_on_by_default_and_pinned_only_as_the_pool_fills(lab):
    node = await single_node(lab, **CUDA, kv_blocks=32)
    host, prompts = node.engine.kv_cache.tiers.host, [random_prompt(LONG, seed) for seed in range(5)]
    assert node.load.host_cache.total_bytes and not host.total
    await ask(lab, prompts[0])
    await until(lambda: host.total, "memory is pinned")
    for prompt in prompts[1:]:
        await ask(lab, prompt)
    results = [await ask(lab, prompt) for prompt in prompts]
    assert all(each.usage.cached_tokens >= LONG - 16 for each in results) and node.load.host_cache.hit_tokens
