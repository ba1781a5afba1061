"""Latent attention at DeepSeek's sizes: absorbed for decoding rows, and expanded for a prompt.

Like the peers' timings, it has the rope and the cache write, and none of the products with kv_b_proj.
"""

from __future__ import annotations

import functools

import numpy as np
import torch

from kvrelay.tools.bench.kernels.cases import PREFILL_TOKENS, Case, Instance, Workload
from node_runtime.kv_cache.groups import plan_pool
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM as DeepseekV3
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.latent_config import LatentLayer
from node_runtime.platforms.cuda.latent import PagedLatentAttention
from node_runtime.platforms.cuda.latent_launchers import LatentCache
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape, count_tiles, describe

_BLOCK_SIZE = 16


def prepare(case: Case, device: torch.device) -> Instance:
    heads, length = case.shape["heads"], case.shape["context"]
    config = DeepseekV3.read_config(DeepseekV3.config_defaults | {"model_type": "deepseek_v3"})
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    layer, width = LatentLayer(config), config.kv_rank + config.head_dim
    layer.kv_norm = torch.ones(config.kv_rank, device=device)
    layer.rope_table = config.rope.table(config.head_dim, length).to(device)
    plan = plan_pool([(0, spec) for spec in layer.cache_specs("bfloat16")], _BLOCK_SIZE)

    def upload(array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.to(device) if into is None else into.copy_(tensor)

    def workload(tokens: int) -> Workload:
        rows = 1 if tokens == PREFILL_TOKENS else tokens
        pool = KVPool(normal(rows * length * width).view(torch.uint8), plan)
        blocks = np.random.default_rng(0).permutation(pool.blocks).reshape(1, rows, -1).astype(np.int32)
        tables = SlotTables(torch.empty(rows, length + 1), upload(blocks), blocks)
        attention = PagedLatentAttention(config, heads, torch.bfloat16, pool, tables, tokens, upload)
        batch = ForwardBatch(list(range(rows)), [length - tokens // rows] * rows, [tokens // rows] * rows)
        shape = StepShape(tokens, batch.decode_rows, count_tiles(batch, tokens))
        inputs = StepInputs.view(upload(describe(batch, shape, tables, _BLOCK_SIZE, tokens)), shape)
        step = attention.plan(batch, shape, graphed=False)
        queries, latents = normal(tokens, heads, config.nope_dim + config.head_dim), normal(tokens, width)
        if step.pieces:
            ((_, tiles),) = step.pieces
            expanded = normal(tokens, heads, config.nope_dim + config.value_dim)
            result, log_totals = normal(tokens, heads, config.value_dim), normal(tokens, heads).float()
            tensors = (queries, latents, expanded, tiles, result, log_totals)
            attend = functools.partial(attention.expanded.attend, *tensors)
            moved = sum(each.nbytes for each in tensors)
            flops = heads * tokens * length * (queries.shape[2] + config.value_dim)
        else:
            folded, cache = (
                normal(tokens, heads, config.kv_rank),
                LatentCache(pool.pages(0), None, tables.blocks[0]),
            )
            attend = functools.partial(attention.decode, queries, folded, cache, None, tokens)
            moved = pool.bytes.nbytes + 2 * folded.nbytes
            flops = 2 * heads * tokens * length * (width + config.kv_rank)

        def launch() -> None:
            attention.store(inputs, layer, queries, latents)
            attend()

        return Workload(launch, moved, flops)

    return workload
