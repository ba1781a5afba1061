"""The gated delta rule on states in a paged pool. Like the peers' timings, it has no convolution or norm."""

from __future__ import annotations

import functools

import numpy as np
import torch

from kvrelay.tools.bench.kernels.cases import PREFILL_TOKENS, Case, Instance, Workload
from node_runtime.kv_cache.groups import plan_pool
from node_runtime.kv_cache.spec import FullAttentionSpec
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.hybrid_config import RecurrentConfig, RecurrentLayer
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.cuda.recurrent import PagedRecurrence
from node_runtime.platforms.cuda.step_inputs import StateRuns, StepShape, count_tiles, describe_runs

# An attention layer sets the size of the pool's pages. This is Qwen3.5-27B's.
_PAGES = FullAttentionSpec(4, 256, "bfloat16")


def prepare(case: Case, device: torch.device) -> Instance:
    key_heads, heads, size = (case.shape[name] for name in ("key_heads", "value_heads", "head_dim"))
    config = RecurrentConfig(
        key_heads=key_heads, key_dim=size, value_heads=heads, value_dim=size, conv_width=4
    )
    layer = RecurrentLayer(
        index=1, config=config, key_heads=range(key_heads), value_heads=range(heads), norm_epsilon=1e-6
    )
    layer.decay_rate, layer.step_bias = -torch.rand(heads, device=device), torch.zeros(heads, device=device)
    plan = plan_pool([(0, _PAGES), *((1, spec) for spec in layer.cache_specs("bfloat16"))], 16)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)

    def workload(tokens: int) -> Workload:
        rows = 1 if tokens == PREFILL_TOKENS else tokens
        blocks = rows * plan.groups[-1].state_blocks
        pool = KVPool(torch.randn(blocks * plan.block_bytes // 4, device=device).view(torch.uint8), plan)
        tables = torch.arange(blocks, dtype=torch.int32, device=device).view(1, rows, -1)
        recurrence = PagedRecurrence(config, torch.bfloat16, pool, tables)
        batch, chunk = (
            ForwardBatch(list(range(rows)), [1] * rows, [tokens // rows] * rows),
            recurrence.tiling.tokens,
        )
        shape = StepShape(tokens, batch.decode_rows, 0, batch.decode_rows, count_tiles(batch, chunk))
        words = np.zeros(shape.words, np.int32)
        describe_runs(batch, shape, words, chunk)
        runs = StateRuns.view(torch.from_numpy(words).to(device), shape)
        tensors = (
            normal(tokens, sum(layer.qkv_sizes)),
            normal(tokens, 2 * heads),
            normal(tokens, heads * size),
        )
        method, own_runs = (
            (recurrence.step, runs.steps) if batch.decode_rows else (recurrence.scan, runs.chunks)
        )
        state = heads * size * size
        moved = 2 * rows * state * 4 + sum(each.nbytes for each in tensors)
        return Workload(functools.partial(method, layer, True, *tensors, own_runs), moved, 6 * tokens * state)

    return workload
