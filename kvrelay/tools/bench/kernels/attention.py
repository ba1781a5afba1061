"""Causal attention over scattered pages of 16 tokens. Rope and the writing of the step's KV are not timed."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch

from kvrelay.tools.bench.kernels.cases import PREFILL_TOKENS, Case, Instance, Workload
from node_runtime.kv_cache.groups import plan_pool
from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.cuda.attention import PagedAttention
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape, count_tiles, describe

_BLOCK_SIZE = 16


def prepare(case: Case, device: torch.device) -> Instance:
    heads, kv_heads, head_dim = (case.shape[name] for name in ("heads", "kv_heads", "head_dim"))
    layer = AttentionLayer(index=0, kv_heads=kv_heads, head_dim=head_dim, window=case.shape.get("window", 0))
    plan = plan_pool([(0, spec) for spec in layer.cache_specs("bfloat16")], _BLOCK_SIZE)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    shard = SimpleNamespace(query_heads=range(heads))
    model = cast(Model, SimpleNamespace(shard=shard, embeddings=normal(1), attention_layers=[layer]))

    def workload(tokens: int) -> Workload:
        rows, context = (1, tokens) if tokens == PREFILL_TOKENS else (tokens, case.shape["context"])
        batch = ForwardBatch(list(range(rows)), [context - tokens // rows] * rows, [tokens // rows] * rows)
        first = plan.groups[0].first_live_block(int(batch.starts[0]) + 1, _BLOCK_SIZE)
        blocks = np.zeros((1, rows, context // _BLOCK_SIZE), np.int32)
        live = blocks[0, :, first:]
        live[:] = np.random.default_rng(0).permutation(live.size).reshape(live.shape)
        pool = KVPool(normal(live.size * plan.block_bytes // 2).view(torch.uint8), plan)
        tables = SlotTables(torch.empty(rows, context), torch.from_numpy(blocks).to(device), blocks)
        attention = PagedAttention(model, pool, tables)
        tiles = count_tiles(batch, attention.tile_tokens)
        shape = StepShape(tokens, batch.decode_rows, tiles, part_factor=attention.part_factor)
        words = torch.from_numpy(describe(batch, shape, tables, _BLOCK_SIZE, attention.tile_tokens))
        qkv, result = normal(tokens, (heads + 2 * kv_heads) * head_dim), normal(tokens, heads * head_dim)
        inputs = StepInputs.view(words.to(device), shape)
        pairs = int(np.minimum(batch.positions + 1, layer.window or context).sum())
        launch = functools.partial(attention.attend, inputs, layer, qkv, result)
        return Workload(launch, pool.bytes.nbytes + 2 * result.nbytes, 4 * pairs * heads * head_dim)

    return workload
