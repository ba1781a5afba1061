"""Describes a pool's cache groups in the layout that other nodes and the coordinator are given."""

from __future__ import annotations

import itertools

from kvrelay_proto.layout import INDEXER_TENSOR, KV_TENSOR, LATENT_TENSOR
from kvrelay_proto.v1.node_pb2 import KvLayout, TensorLayout
from node_runtime.kv_cache.groups import CacheEntry, PoolPlan
from node_runtime.kv_cache.spec import AttentionSpec, FullAttentionSpec, LatentSpec, StateSpec


def add_groups(layout: KvLayout, plan: PoolPlan) -> None:
    """Adds nothing if all layers have one kind of full attention, which the other fields describe."""
    specs = {entry.spec for entry in plan.entries}
    if (
        not layout.is_stage
        and len(plan.groups) == len(specs) == 1
        and isinstance(specs.pop(), FullAttentionSpec)
    ):
        return
    layout.planes, layout.page_bytes = plan.planes, plan.page_bytes
    for group in plan.groups:
        tensors = [_describe(entry, plan) for entry in group.entries]
        layout.groups.add(tensors=tensors, window=group.window, state_blocks=group.state_blocks)


def _describe(entry: CacheEntry, plan: PoolPlan) -> TensorLayout:
    spec, offset = entry.spec, entry.page * plan.page_bytes + entry.offset
    tensor = TensorLayout(layer=entry.layer, dtype=spec.dtype, offset=offset, parts=1)
    if isinstance(spec, StateSpec):
        tensor.name, tensor.row_bytes = spec.name, spec.nbytes // spec.shape[0]
        tensor.rows.extend(itertools.chain(*spec.rows))
    elif isinstance(spec, AttentionSpec):
        tensor.name, tensor.parts = KV_TENSOR, 2
        tensor.row_bytes = spec.page_bytes(plan.block_size) // (2 * spec.kv_heads)
        tensor.rows.extend(range(spec.first_head, spec.first_head + spec.kv_heads))
    else:
        tensor.name, tensor.row_bytes = INDEXER_TENSOR, spec.page_bytes(plan.block_size)
        tensor.rows.append(0)
        if isinstance(spec, LatentSpec):
            tensor.name, tensor.top_k = LATENT_TENSOR, spec.top_k
    return tensor
