"""Attention over keys and values: rope, the scatter, and one fused operator for prefill and decode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from node_runtime.models.base import AttentionLayer, Model
from node_runtime.platforms.npu.kernels import rms_norm
from node_runtime.platforms.npu.limits import fits_ragged_layout
from node_runtime.platforms.npu.paging import BAND, CAUSAL, PagedStep, joined
from node_runtime.platforms.npu.pool import PagedArrays

_WIDEST_HEAD_WITH_SINK = 128


class NpuAttention:
    """The AttentionBackend for one step."""

    def __init__(self, model: Model, step: PagedStep) -> None:
        self._model, self._step = model, step
        self._query_heads = len(model.shard.query_heads)

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        cache, heads = self._step.pool.paged[layer.index], qkv.view(len(qkv), -1, layer.head_dim)
        queries = self._normed_and_rotated(layer, heads[:, : self._query_heads], 0)
        if not layer.shares_kv:
            keys, values = heads[:, self._query_heads :].chunk(2, 1)
            if layer.value_norm:
                values = rms_norm(values, values.new_ones(layer.head_dim), self._model.config.norm_epsilon)
            self._step.store(cache, self._normed_and_rotated(layer, keys, 1), values.contiguous())
        is_ragged = fits_ragged_layout(self._query_heads // layer.kv_heads, layer.head_dim)
        attend = self._all_rows_together if is_ragged else self._equal_rows_together
        return joined(list(attend(layer, cache, queries))).flatten(1)

    def _normed_and_rotated(self, layer: AttentionLayer, heads: Tensor, norm: int) -> Tensor:
        if layer.qk_norm is not None:
            heads = rms_norm(heads, layer.qk_norm[norm], self._model.config.norm_epsilon)
        if not layer.rotates:
            return heads.contiguous()
        table = self._model.rope_table if layer.rope_table is None else layer.rope_table
        assert table is not None
        return self._step.rotate(heads, table)

    def _all_rows_together(
        self, layer: AttentionLayer, cache: PagedArrays, queries: Tensor
    ) -> Iterator[Tensor]:
        step, sinks = self._step, layer.sinks
        options: dict[str, Any] = {"atten_mask": step.mask, "sparse_mode": CAUSAL}
        if layer.window:  # a band counts the tokens before a query's own
            options |= {"sparse_mode": BAND, "pre_tokens": layer.window - 1, "next_tokens": 0}
        if sinks is not None and queries.dtype == torch.bfloat16 and layer.head_dim <= _WIDEST_HEAD_WITH_SINK:
            options["learnable_sink"], sinks = sinks.bfloat16(), None
        options |= {"softmax_scale": _scale(layer), "return_softmax_lse": sinks is not None}
        for rows, tokens in step.calls(cache, len(step.batch.counts)):
            output, log_sums = step.attend(cache, rows, queries[tokens], cache.arrays[1], **options)
            # Where the operator takes no sink, the sink's share of the softmax is taken away afterwards.
            yield output if sinks is None else output.mul_((log_sums - sinks[:, None]).sigmoid_())

    def _equal_rows_together(
        self, layer: AttentionLayer, cache: PagedArrays, queries: Tensor
    ) -> Iterator[Tensor]:
        """Other head sizes need the layout BSND, so each row that prefills has a call of its own."""
        step, batch = self._step, self._step.batch
        calls = [rows for rows, _ in step.calls(cache, batch.decode_rows)]
        calls += [slice(row, row + 1) for row in range(batch.decode_rows, len(batch.counts))]
        for rows in calls:
            own = queries[step.tokens_of(rows)].unflatten(0, (rows.stop - rows.start, -1))
            options = {"softmax_scale": _scale(layer), **step.row_mask(own.shape[1])}
            yield step.attend(cache, rows, own, cache.arrays[1], **options)[0].flatten(0, 1)


def _scale(layer: AttentionLayer) -> float:
    return layer.head_dim**-0.5 if layer.scale is None else layer.scale
