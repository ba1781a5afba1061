"""Runs the Triton attention on its own, and the same attention in float64."""

from types import SimpleNamespace

import numpy as np
import torch

from node_runtime.kv_cache.groups import plan_pool
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.cuda.attention import PagedAttention
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape, count_tiles, describe

FP8 = torch.float8_e4m3fn
BLOCK_SIZE = 16


class AttentionRig:
    """Random heads for every position of every slot, and a pool of NaN in scattered blocks."""

    def __init__(self, layer, slots, positions, query_heads, kv_heads, head_dim, dtype):
        self.layer, self.query_heads, self.kv_heads = layer, query_heads, kv_heads
        self.device = device = "cuda" if torch.cuda.is_available() else "cpu"
        generator = torch.Generator(device).manual_seed(0)
        shape = slots, positions, query_heads + 2 * kv_heads, head_dim
        self.heads = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        if layer.kv_scales is not None:  # exact in FP8, so that no rounding rule decides the result
            self.heads = self.heads.to(FP8).to(dtype)
        blocks = np.random.default_rng(0).permutation(slots * -(-positions // BLOCK_SIZE)).reshape(slots, -1)
        blocks = blocks.astype(np.int32)
        self.tables = SlotTables(
            self.heads[:, :, 0, 0], torch.from_numpy(blocks).to(device)[None], blocks[None]
        )
        plan = plan_pool([(0, *layer.cache_specs(str(dtype).removeprefix("torch.")))], BLOCK_SIZE)
        pool = KVPool(
            torch.full((blocks.size * plan.block_bytes,), 0xFF, dtype=torch.uint8, device=device), plan
        )
        model = SimpleNamespace(
            config=SimpleNamespace(norm_epsilon=1e-6),
            shard=SimpleNamespace(query_heads=range(query_heads)),
            rope_table=None,
            embeddings=self.heads,
            attention_layers=[layer],
        )
        self.pool = pool
        self.attention = PagedAttention(model, pool, self.tables)

    def inputs(self, slots, starts, counts):
        batch, tile_tokens = ForwardBatch(slots, starts, counts), self.attention.tile_tokens
        sizes = batch.size, batch.decode_rows, count_tiles(batch, tile_tokens)
        shape = StepShape(*sizes, part_factor=self.attention.part_factor)
        words = torch.from_numpy(describe(batch, shape, self.tables, BLOCK_SIZE, tile_tokens))
        return StepInputs.view(words.to(self.device), shape), self.heads[batch.token_slots, batch.positions]

    def fill(self, slot, tokens):
        """Stores the slot's first keys and values, which is quicker than attending from them."""
        positions = torch.arange(tokens, device=self.device)
        blocks = self.tables.blocks[0, slot, positions // BLOCK_SIZE]
        kv = self.heads[slot, :tokens, self.query_heads :].unflatten(1, (2, -1))
        self.pool.pages(0)[blocks, :, :, positions % BLOCK_SIZE] = kv

    def run(self, slots, starts, counts):
        inputs, heads = self.inputs(slots, starts, counts)
        for slot, start in zip(slots, starts, strict=True):
            freed = self.pool.plan.groups[0].first_live_block(start + 1, BLOCK_SIZE)
            self.pool.bytes[:, self.tables.blocks[0, slot, :freed]] = 0xFF
        return self.attention(inputs, self.layer, heads.flatten(1)).double()

    def expected(self, slots, starts, counts):
        return torch.cat([self._exact(*row) for row in zip(slots, starts, counts, strict=True)])

    def _exact(self, slot, start, count):
        layer, end = self.layer, start + count
        queries, kv = self.heads[slot, :end].double().tensor_split([self.query_heads], 1)
        if layer.kv_scales is not None:
            scales = layer.kv_scales.view(-1, 1)
            kv = (kv / scales).clamp(-448, 448) * scales
        keys, values = kv.repeat_interleave(self.query_heads // self.kv_heads, 1).chunk(2, 1)
        scores = torch.einsum("qhd,khd->hqk", queries[start:], keys)
        scores *= layer.scale or keys.shape[-1] ** -0.5
        if layer.softcap:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        positions = torch.arange(end, device=self.device)
        distances = positions[start:, None] - positions
        scores.masked_fill_((distances < 0) | (distances >= (layer.window or end)), -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat((scores, layer.sinks.double()[:, None, None].expand(-1, count, 1)), 2)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :end], values).flatten(1)
