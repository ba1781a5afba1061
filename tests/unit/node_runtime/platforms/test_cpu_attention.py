"""The CPU's paged attention, against attention computed one token at a time in float64."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from node_runtime.kv_cache.groups import plan_pool
from node_runtime.models.base import AttentionLayer
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.kv_pool import KVPool, StepCache
from node_runtime.platforms.cpu.forward import CpuForwardPass
from node_runtime.platforms.cpu.single_token import SingleTokenAttention

QUERY_HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 6, 2, 8, 4
SLOTS, POSITIONS = 3, 24
FP8 = torch.float8_e4m3fn
# Each step's slots, starts and counts: whole prompts, later chunks, decoding rows, and both together.
STEPS = [
    ([0], [0], [1]),
    ([0, 1], [1, 0], [8, 3]),
    ([0, 1, 2], [9, 3, 0], [1, 11, 6]),
    ([2, 0, 1], [6, 10, 14], [1, 1, 1]),
    ([1], [15], [1]),
    ([1], [16], [4]),
]
LAYERS = {
    "plain": {},
    "unrotated": {"rotates": False},
    "scaled": {"scale": 0.9},
    "capped": {"softcap": 1.5},
    "capped and scaled": {"softcap": 1.5, "scale": 0.9},
    "sinks": {"sinks": torch.linspace(-2, 3, QUERY_HEADS)},
    "normed values": {"value_norm": True},
    "partial rope": {},
    "fp8": {"kv_scales": torch.tensor([[0.004, 0.3], [0.02, 0.003]])},
}


def expected(layer, heads, angles):
    """One sequence's output, from its heads of [position, head, feature]."""
    heads = heads.clone()
    if layer.rotates:
        turned = heads[:, :-KV_HEADS, : 2 * angles.shape[1]]
        first, second = turned.chunk(2, -1)
        cosine, sine = angles.cos()[:, None], angles.sin()[:, None]
        turned.copy_(torch.cat((first * cosine - second * sine, second * cosine + first * sine), -1))
    if layer.value_norm:
        heads[:, -KV_HEADS:] /= (heads[:, -KV_HEADS:].square().mean(-1, keepdim=True) + 1e-6).sqrt()
    queries, kv = heads.tensor_split([QUERY_HEADS], 1)
    if layer.kv_scales is not None:
        scales = layer.kv_scales.view(-1, 1)
        kv = (kv / scales).clamp(-448, 448).to(FP8).float() * scales
    keys, values = kv.double().repeat_interleave(QUERY_HEADS // KV_HEADS, 1).chunk(2, 1)
    outputs = []
    for position, query in enumerate(queries):
        seen = slice(max(0, position + 1 - layer.window) if layer.window else 0, position + 1)
        scores = (keys[seen] * query).sum(-1) * (layer.scale or HEAD_DIM**-0.5)
        if layer.softcap:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        if layer.sinks is not None:
            scores = torch.cat((scores, layer.sinks[None]))
        outputs.append((scores.softmax(0)[: len(keys[seen]), :, None] * values[seen]).sum(0).flatten())
    return torch.stack(outputs).float()


@pytest.mark.parametrize("tile_queries", [12, 256])
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("kind", LAYERS)
def test_attention_follows_the_layer(kind, window, tile_queries, monkeypatch):
    monkeypatch.setattr("node_runtime.models.torch_attention._TILE_QUERIES", tile_queries)
    generator = torch.Generator().manual_seed(0)
    layer = AttentionLayer(index=1, kv_heads=KV_HEADS, head_dim=HEAD_DIM, window=window, **LAYERS[kind])
    angles = torch.randn(POSITIONS, HEAD_DIM // 2, generator=generator)
    rope_table = torch.stack((angles.cos(), angles.sin()), 1)
    if kind == "partial rope":
        angles, layer.rope_table = angles[:, 2:], rope_table[..., 2:]
    heads = torch.randn(SLOTS, POSITIONS, QUERY_HEADS + 2 * KV_HEADS, HEAD_DIM, generator=generator)
    model = SimpleNamespace(
        config=SimpleNamespace(norm_epsilon=1e-6),
        shard=SimpleNamespace(query_heads=range(QUERY_HEADS)),
        rope_table=rope_table,
    )
    blocks = np.random.default_rng(0).permutation(SLOTS * POSITIONS // BLOCK_SIZE).reshape(SLOTS, -1)
    # A layer with other heads lies between this one's blocks.
    other = dataclasses.replace(layer, index=0, kv_heads=1, head_dim=HEAD_DIM // 2)
    plan = plan_pool([(each.index, *each.cache_specs("float32")) for each in (other, layer)], BLOCK_SIZE)
    pool = KVPool(torch.full((blocks.size * plan.block_bytes,), 0xFF, dtype=torch.uint8), plan)
    tables = SimpleNamespace(host_blocks=blocks[None].astype(np.int32), offsets=None)
    wanted = torch.stack([expected(layer, sequence, angles) for sequence in heads])
    forward = CpuForwardPass(model, pool, tables)

    for step in STEPS:
        batch = ForwardBatch(*step)
        tokens = batch.token_slots, batch.positions
        for slot, start in zip(batch.slots, batch.starts, strict=True):
            pool.bytes[:, blocks[slot, : plan.groups[0].first_live_block(start + 1, BLOCK_SIZE)]] = 0xFF
        attention = forward._attention(StepCache(pool, tables, batch, torch.from_numpy))
        assert isinstance(attention, SingleTokenAttention) == (batch.size == 1 and kind != "fp8")
        torch.testing.assert_close(attention(layer, heads[tokens].flatten(1)), wanted[tokens])
