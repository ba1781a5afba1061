"""The CPU's paged attention, against attention computed one token at a time in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from node_runtime.models.base import AttentionLayer
from node_runtime.models.forward_batch import ForwardBatch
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
    "fp8": {"kv_scales": torch.tensor([[0.004, 0.3], [0.02, 0.003]])},
}


def expected(layer, heads, angles):
    """One sequence's output, from its heads of [position, head, feature]."""
    heads = heads.clone()
    if layer.rotates:
        first, second = heads[:, :-KV_HEADS].chunk(2, -1)
        cosine, sine = angles.cos()[:, None], angles.sin()[:, None]
        heads[:, :-KV_HEADS] = torch.cat((first * cosine - second * sine, second * cosine + first * sine), -1)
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
        outputs.append((scores.softmax(0)[..., None] * values[seen]).sum(0).flatten())
    return torch.stack(outputs).float()


@pytest.mark.parametrize("tile_queries", [12, 256])
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("kind", LAYERS)
def test_attention_follows_the_layer(kind, window, tile_queries, monkeypatch):
    monkeypatch.setattr("node_runtime.models.torch_attention._TILE_QUERIES", tile_queries)
    generator = torch.Generator().manual_seed(0)
    layer = AttentionLayer(index=1, kv_heads=KV_HEADS, head_dim=HEAD_DIM, window=window, **LAYERS[kind])
    angles = torch.randn(POSITIONS, HEAD_DIM // 2, generator=generator)
    heads = torch.randn(SLOTS, POSITIONS, QUERY_HEADS + 2 * KV_HEADS, HEAD_DIM, generator=generator)
    model = SimpleNamespace(
        config=SimpleNamespace(norm_epsilon=1e-6, windows=[window]),
        shard=SimpleNamespace(query_heads=range(QUERY_HEADS)),
        rope_table=torch.stack((angles.cos(), angles.sin()), 1),
        embeddings=torch.empty(0),
    )
    blocks = np.random.default_rng(0).permutation(SLOTS * POSITIONS // BLOCK_SIZE).reshape(SLOTS, -1)
    pool = torch.full((2, blocks.size, 2, KV_HEADS, BLOCK_SIZE, HEAD_DIM), torch.nan)
    pool = pool.to(FP8) if kind == "fp8" else pool
    wanted = torch.stack([expected(layer, sequence, angles) for sequence in heads])
    forward = CpuForwardPass(model, pool, SimpleNamespace(host_blocks=blocks.astype(np.int32)))

    for step in STEPS:
        batch = ForwardBatch(*step)
        tokens = batch.token_slots, batch.positions
        attention = forward._attention(batch)
        assert isinstance(attention, SingleTokenAttention) == (batch.size == 1 and kind != "fp8")
        torch.testing.assert_close(attention(layer, heads[tokens].flatten(1)), wanted[tokens])
