"""Paged attention in plain torch. It runs on any device whose pool has the default page order."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.kernels import rms_norm
from node_runtime.models.kv_pool import HeadLayout, StepCache
from node_runtime.models.quantization.fp8 import FP8, FP8_MAX

# Decoding rows attend together, padded to the longest. A call's gathered KV should stay in a CPU's cache.
_CALL_BYTES = 8 << 20
# Padding of this many positions costs about as much as another call.
_CALL_PADDING = 512
# A prompt attends in tiles of queries, each up to its own last token. This size divides well among threads.
_TILE_QUERIES = 256


class _Call(NamedTuple):
    """Rows that attend in one call: several that decode, or one that prefills."""

    tokens: Tensor | slice
    rows: int
    decoding: bool
    vectors: Tensor  # indices into a layer's vectors: [key or value, row, head, position], flattened
    # For decoding rows it hides the padding. For a prompt, each tile uses a lower right corner of it.
    mask: Tensor | None
    # If set, `vectors` has only the keys, and these are the indices of the values for each query head.
    values: Tensor | None = None


class TorchAttention:
    """The AttentionBackend for one step. `vectors` is the result of `KVPool.head_vectors`."""

    def __init__(self, model: Model, cache: StepCache, vectors: dict[int, tuple[Tensor, HeadLayout]]) -> None:
        self._model = model
        self._cache = cache
        self._vectors = vectors
        self._query_heads = len(model.shard.query_heads)
        self._epsilon = model.config.norm_epsilon
        self._plans: dict[tuple[HeadLayout, int], _Plan] = {}  # by layout and window
        self._rotations: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a rope table

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        vectors, layout = self._vectors[layer.index]
        if (plan := self._plans.get((layout, layer.window))) is None:
            plan = _Plan(self._cache, layout, layer.window, self._query_heads, vectors.dtype)
            self._plans[layout, layer.window] = plan
        heads = qkv.view(len(qkv), -1, layer.head_dim)
        rotated, queries = heads[:, : self._query_heads + layer.kv_heads], heads[:, : self._query_heads]
        if layer.qk_norm is not None:
            for part, weight in zip((queries, rotated[:, self._query_heads :]), layer.qk_norm, strict=False):
                part.copy_(rms_norm(part, weight, self._epsilon))
        if layer.rotates:
            self._rotate(rotated, self._model.rope_table if layer.rope_table is None else layer.rope_table)
        if layer.kv_scales is not None:
            vectors = vectors.view(torch.uint8)  # torch cannot index FP8 numbers, only their bytes
        if not layer.shares_kv:
            written = heads[:, self._query_heads :]
            if layer.value_norm:
                values = written[:, layer.kv_heads :]
                values.copy_(functional.rms_norm(values.float(), (layer.head_dim,), eps=self._epsilon))
            if layer.kv_scales is not None:
                written = (written / layer.kv_scales.view(-1, 1)).clamp_(-FP8_MAX, FP8_MAX)
                written = written.to(FP8).view(torch.uint8)
            vectors.index_copy_(0, plan.written, written.reshape(-1, layer.head_dim))
        return queries.flatten(1) if self._cache.batch.only_stores else plan.attend(layer, queries, vectors)

    def _rotate(self, heads: Tensor, table: Tensor | None) -> None:
        assert table is not None
        if id(table) not in self._rotations:
            angles = table[self._cache.upload(self._cache.batch.positions), None]
            cosine, sine = angles.to(heads.dtype).unbind(-2)
            self._rotations[id(table)] = torch.cat((cosine, cosine), -1), torch.cat((-sine, sine), -1)
        cosine, signed_sine = self._rotations[id(table)]
        if (width := cosine.shape[-1]) < heads.shape[-1]:
            heads = heads[..., :width]
        crossed = heads.roll(width // 2, -1)
        heads.mul_(cosine).addcmul_(crossed, signed_sine)


class _Plan:
    """A step's indices and masks for the layers that have one block table, head shape and window.

    It names no position before a window, because that block may have been freed.
    """

    def __init__(
        self, cache: StepCache, layout: HeadLayout, window: int, query_heads: int, dtype: torch.dtype
    ) -> None:
        self._kv_heads, self._head_dim, self._dtype = layout.kv_heads, layout.head_dim, dtype
        self._group_size = query_heads // layout.kv_heads
        self._tile_tokens = max(1, _TILE_QUERIES // self._group_size)
        self._kv_indices = partial(layout.indices, cache.tables.host_blocks)
        self._batch = batch = cache.batch
        self._on_device = cache.upload
        written = self._kv_indices(batch.token_slots[:, None], batch.positions[:, None])
        self.written = self._on_device(written.swapaxes(0, 1).ravel())
        self._calls = [] if batch.only_stores else list(self._plan(window))

    def attend(self, layer: AttentionLayer, queries: Tensor, vectors: Tensor) -> Tensor:
        if len(self._calls) == 1:
            return self._attend(layer, queries, vectors, self._calls[0])
        output = queries.new_empty(len(queries), queries.shape[1] * self._head_dim)
        for call in self._calls:
            output[call.tokens] = self._attend(layer, queries[call.tokens], vectors, call)
        return output

    def _attend(self, layer: AttentionLayer, queries: Tensor, vectors: Tensor, call: _Call) -> Tensor:
        shape = (call.rows, self._kv_heads, -1, self._head_dim)
        gathered = vectors.index_select(0, call.vectors)
        if call.values is not None:
            weights = _weights(layer, queries.reshape(shape), gathered.view(shape), call.mask).flatten(0, 2)
            summed = functional.embedding_bag(call.values, vectors, mode="sum", per_sample_weights=weights)
            return summed.view(call.rows, -1)
        gathered = gathered.view(2, *shape)
        if layer.kv_scales is not None:
            scales = layer.kv_scales[:, None, :, None, None]
            gathered = gathered.view(FP8).float().mul_(scales).to(queries.dtype)
        keys, values = gathered.unbind()
        mask = None if call.mask is None else call.mask.to(queries.dtype)
        # A KV head's query heads are treated as further tokens, so that its KV is read once.
        if call.decoding:
            return _attention(layer, queries.reshape(shape), keys, values, mask).reshape(call.rows, -1)
        assert mask is not None
        by_kv_head = queries.unflatten(1, (self._kv_heads, -1)).transpose(0, 1)
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        outputs = output.unflatten(1, (self._kv_heads, -1)).transpose(0, 1)
        earlier = keys.shape[2] - len(queries)
        for first in range(0, len(queries), self._tile_tokens):
            tokens = slice(first, min(first + self._tile_tokens, len(queries)))
            start = max(0, earlier + first + 1 - layer.window) if layer.window else 0
            seen = slice(start, earlier + tokens.stop)
            tile = by_kv_head[:, tokens].reshape(shape)
            corner = mask[-tile.shape[2] :, start - seen.stop :]
            attended = _attention(layer, tile, keys[:, :, seen], values[:, :, seen], corner)
            outputs[:, tokens] = attended[0].unflatten(1, (-1, self._group_size))
        return output.flatten(1)

    def _plan(self, window: int) -> Iterator[_Call]:
        batch = self._batch
        firsts = np.maximum(batch.starts + 1 - window, 0) if window else np.zeros_like(batch.starts)
        lengths = batch.ends - firsts
        for rows in self._similar_rows(lengths[: batch.decode_rows]):
            positions = firsts[rows, None] + np.arange(lengths[rows].max())
            last = batch.ends[rows, None] - 1
            # Padding repeats the last position, because what lies beyond it may be NaN.
            places = self._kv_indices(batch.slots[rows, None], np.minimum(positions, last))
            mask = self._mask((positions <= last)[:, None, None]) if np.ptp(lengths[rows]) else None
            values = None
            # Few queries use each value, so copying it would cost more than summing it in place.
            if self._dtype == torch.float32:
                places, of_values = places.astype(np.int32).reshape(2, -1, places.shape[-1])
                values = self._on_device(of_values.repeat(self._group_size, 0))
            gathered = self._on_device(places.ravel())
            yield _Call(self._on_device(rows), len(rows), True, gathered, mask, values)

        for row in range(batch.decode_rows, len(batch.slots)):
            tokens = slice(batch.first_tokens[row], batch.first_tokens[row] + batch.counts[row])
            positions = np.arange(firsts[row], batch.ends[row])
            own = batch.positions[tokens][-self._tile_tokens :, None]
            visible = (positions <= own) & (positions > (own - window if window else -1))
            mask = self._mask(visible.repeat(self._group_size, 0))
            places = self._kv_indices(batch.slots[row], positions[None])
            yield _Call(tokens, 1, False, self._on_device(places.ravel()), mask)

    def _similar_rows(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Groups the decoding rows by length. Within a group they keep their order."""
        most_positions = _CALL_BYTES // (2 * self._kv_heads * self._head_dim * self._dtype.itemsize)
        remaining = np.argsort(-lengths)
        while len(remaining):
            longest = lengths[remaining[0]]
            similar = int(((longest - lengths[remaining]).cumsum() <= _CALL_PADDING).sum())
            count = max(1, min(similar, most_positions // longest))
            yield np.sort(remaining[:count])
            remaining = remaining[count:]

    def _mask(self, visible: np.ndarray) -> Tensor:
        return torch.where(self._on_device(visible), 0.0, -torch.inf)


def _attention(
    layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """Tensors are [row, KV head, query or position, feature]."""
    if not layer.softcap and layer.sinks is None:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
    # The fused kernel cannot cap its scores, and has no sinks.
    return (_weights(layer, queries, keys, mask) @ values.float()).to(queries.dtype)


def _weights(layer: AttentionLayer, queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """The attention weights, in float32."""
    scale = queries.shape[-1] ** -0.5 if layer.scale is None else layer.scale
    scores = queries.float() @ keys.float().mT
    if layer.softcap:
        scores.mul_(scale / layer.softcap).tanh_().mul_(layer.softcap)
    else:
        scores.mul_(scale)
    if mask is not None:
        scores += mask
    if layer.sinks is None:
        return scores.softmax(-1)
    # A KV head's queries are those of its query heads, for one token after another.
    sinks = layer.sinks.float().view(layer.kv_heads, -1, 1)
    sinks = sinks.repeat(1, scores.shape[2] // sinks.shape[1], 1)
    return scores.sub_(torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp_()
