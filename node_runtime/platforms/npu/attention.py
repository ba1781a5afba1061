"""One layer's attention: rope, the KV scatter, and one fused operator for prefill, chunks and decode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor

from node_runtime.models.base import AttentionLayer
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.base import Device

# The operator counts a layer's keys in 32 bits.
MOST_CACHE_ELEMENTS = 2**31 - 1

# Both modes line a row's last query up with its last key, and take one fixed triangle for any length.
_CAUSAL, _BAND = 3, 4
_MASK_SIDE = 2048


def in_ascend_order(pool: KVPool) -> Tensor:
    """[plane, key or value, block, token, head, dim]. All layers have the same heads."""
    _, _, kv_heads, block_size, head_dim = pool.pages(0).shape
    return pool.numbers.view(pool.plan.planes, 2, pool.blocks, block_size, kv_heads, head_dim)


class GroupInputs(NamedTuple):
    """One cache group's part of a step. A window's table and lengths begin at its first live block."""

    places: Tensor  # one a token
    block_table: Tensor
    kv_lengths: np.ndarray


class _Call(NamedTuple):
    """Rows that attend together. The operator reads their lengths on the host."""

    tokens: slice
    block_table: Tensor
    query_ends: list[int]  # cumulative
    kv_lengths: list[int]  # each row's own


class PagedAttention:
    def __init__(self, device: Device, model: CausalLM, pool: KVPool) -> None:
        planes = in_ascend_order(pool)
        _, _, self.blocks, self.block_size, self.kv_heads, self.head_dim = planes.shape
        self.model = model
        self.query_heads = len(model.shard.query_heads)
        self._caches = {entry.layer: planes[entry.page].unbind() for entry in pool.plan.entries}
        self.groups = [pool.group(layer.index) for layer in model.attention_layers]  # one a layer
        self._mask = device.upload(np.triu(np.ones((_MASK_SIDE, _MASK_SIDE), np.int8), 1))

    def calls_for(self, kv_lengths: np.ndarray) -> Iterator[slice]:
        """Divides rows so that no call names more blocks than the pool has, which the operator refuses.

        Only rows that share a prefix can add up to that many.
        """
        ends = (-(-kv_lengths // self.block_size)).cumsum()
        first = 0
        while first < len(ends):
            last = int(ends.searchsorted((ends[first - 1] if first else 0) + self.blocks, side="right"))
            yield slice(first, last)
            first = last

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor, places: Tensor) -> None:
        key_cache, value_cache = self._caches[layer.index]
        # The default mode is for the fractal layout.
        torch_npu.npu_scatter_pa_kv_cache(keys, values, key_cache, value_cache, places, cache_mode="Norm")

    def attend(self, layer: AttentionLayer, queries: Tensor, call: _Call) -> Tensor:
        # A band counts the tokens before a query's own.
        band = {"pre_tokens": layer.window - 1, "next_tokens": 0} if layer.window else {}
        return torch_npu.npu_fused_infer_attention_score(
            queries[call.tokens],
            *(cache.flatten(2) for cache in self._caches[layer.index]),
            atten_mask=self._mask,
            actual_seq_lengths=call.query_ends,
            actual_seq_lengths_kv=call.kv_lengths,
            block_table=call.block_table,
            num_heads=self.query_heads,
            num_key_value_heads=self.kv_heads,
            scale=self.head_dim**-0.5,
            input_layout="TND",
            sparse_mode=_BAND if layer.window else _CAUSAL,
            block_size=self.block_size,
            **band,
        )[0]


class StepAttention:
    """`positions` has an entry a token, and `counts` one a row."""

    def __init__(
        self,
        paged: PagedAttention,
        positions: Tensor,
        counts: np.ndarray,
        groups: Sequence[GroupInputs],
    ) -> None:
        self._paged = paged
        self._groups = groups
        model = paged.model
        # npu_rotary_mul is specified for factors within [-1, 1], so YaRN's amplitude is applied after it.
        self._amplitude = model.config.rope.amplitude
        halves = model.rope_table.index_select(0, positions)
        if self._amplitude != 1:
            halves = (halves / self._amplitude).clamp(-1, 1)
        self._cosine, self._sine = (
            torch.cat((half, half), -1).to(model.embeddings.dtype).view(1, -1, 1, paged.head_dim)
            for half in halves.unbind(1)
        )
        self._calls = [list(self._plan(counts, group)) for group in groups]

    def _plan(self, counts: np.ndarray, group: GroupInputs) -> Iterator[_Call]:
        for rows in self._paged.calls_for(group.kv_lengths):
            first, ends = int(counts[: rows.start].sum()), counts[rows].cumsum().tolist()
            tokens = slice(first, first + ends[-1])
            yield _Call(tokens, group.block_table[rows], ends, group.kv_lengths[rows].tolist())

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        paged, group = self._paged, self._paged.groups[layer.index]
        heads = qkv.view(len(qkv), -1, paged.head_dim)
        queries, keys, values = (
            part.contiguous() for part in heads.split((paged.query_heads, paged.kv_heads, paged.kv_heads), 1)
        )
        if layer.qk_norm is not None:
            epsilon = paged.model.config.norm_epsilon
            queries = torch_npu.npu_rms_norm(queries, layer.qk_norm[0], epsilon)[0]
            keys = torch_npu.npu_rms_norm(keys, layer.qk_norm[1], epsilon)[0]
        queries = self._rotate(queries)
        paged.store(layer, self._rotate(keys), values, self._groups[group].places)
        outputs = [paged.attend(layer, queries, call) for call in self._calls[group]]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1)

    def _rotate(self, heads: Tensor) -> Tensor:
        rotated = torch_npu.npu_rotary_mul(heads[None], self._cosine, self._sine)[0]
        return rotated if self._amplitude == 1 else rotated * self._amplitude
