"""Paged attention in plain torch. It runs on any device whose pool has the default page order."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.kernels import rms_norm
from node_runtime.models.quantization.fp8 import FP8, FP8_MAX

# Decoding rows attend together, padded to the longest. A group's gathered KV should stay in a CPU's cache.
_GROUP_BYTES = 8 << 20
# Padding of this many positions costs about as much as a call for another group.
_GROUP_PADDING = 512
# A prompt attends in tiles of queries, each up to its own last token. This size divides well among threads.
_TILE_QUERIES = 256


class _Group(NamedTuple):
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
    """The AttentionBackend for one step. `blocks` is the slots' block table."""

    def __init__(self, model: Model, pool: Tensor, blocks: np.ndarray, batch: ForwardBatch) -> None:
        layers, _, _, self._kv_heads, _, self._head_dim = pool.shape
        # Torch cannot index FP8 numbers, only their bytes.
        stored = pool.view(torch.uint8) if pool.dtype == FP8 else pool
        self._vectors = stored.view(layers, -1, self._head_dim)
        self._model = model
        self._query_heads = len(model.shard.query_heads)
        self._group_size = self._query_heads // self._kv_heads
        self._tile_tokens = max(1, _TILE_QUERIES // self._group_size)
        self._epsilon = model.config.norm_epsilon
        self._kv_indices = partial(kv_indices, pool, blocks)
        self._batch = batch
        self._device = pool.device

        written = self._kv_indices(batch.token_slots[:, None], batch.positions[:, None])
        self._written = self._on_device(written.swapaxes(0, 1).ravel())
        self._groups = {window: list(self._plan(window)) for window in set(model.config.windows)}

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = qkv.view(len(qkv), -1, self._head_dim)
        rotated, queries = heads[:, : -self._kv_heads], heads[:, : self._query_heads]
        if layer.qk_norm is not None:
            for part, weight in zip((queries, rotated[:, self._query_heads :]), layer.qk_norm, strict=True):
                part.copy_(rms_norm(part, weight, self._epsilon))
        if layer.rotates:
            cosine, signed_sine = self._rotation
            crossed = rotated.roll(self._head_dim // 2, -1)
            rotated.mul_(cosine).addcmul_(crossed, signed_sine)

        written = heads[:, self._query_heads :]
        if layer.kv_scales is not None:
            written = (written / layer.kv_scales.view(-1, 1)).clamp_(-FP8_MAX, FP8_MAX)
            written = written.to(FP8).view(torch.uint8)
        vectors = self._vectors[layer.index]
        vectors.index_copy_(0, self._written, written.reshape(-1, self._head_dim))
        groups = self._groups[layer.window]
        if len(groups) == 1:
            return self._attend(layer, queries, vectors, groups[0])
        output = qkv.new_empty(len(qkv), self._query_heads * self._head_dim)
        for group in groups:
            output[group.tokens] = self._attend(layer, queries[group.tokens], vectors, group)
        return output

    @cached_property
    def _rotation(self) -> tuple[Tensor, Tensor]:
        assert self._model.rope_table is not None
        angles = self._model.rope_table[self._on_device(self._batch.positions), None]
        cosine, sine = angles.to(self._model.embeddings.dtype).unbind(-2)
        return torch.cat((cosine, cosine), -1), torch.cat((-sine, sine), -1)

    def _attend(self, layer: AttentionLayer, queries: Tensor, vectors: Tensor, group: _Group) -> Tensor:
        shape = (group.rows, self._kv_heads, -1, self._head_dim)
        gathered = vectors.index_select(0, group.vectors)
        if group.values is not None:
            weights = _weights(layer, queries.reshape(shape), gathered.view(shape), group.mask).flatten(0, 2)
            summed = embedding_bag(group.values, vectors, mode="sum", per_sample_weights=weights)
            return summed.view(group.rows, -1)
        gathered = gathered.view(2, *shape)
        if layer.kv_scales is not None:
            scales = layer.kv_scales[:, None, :, None, None]
            gathered = gathered.view(FP8).float().mul_(scales).to(queries.dtype)
        keys, values = gathered.unbind()
        mask = None if group.mask is None else group.mask.to(queries.dtype)
        # A KV head's query heads are treated as further tokens, so that its KV is read once.
        if group.decoding:
            return _attention(layer, queries.reshape(shape), keys, values, mask).reshape(group.rows, -1)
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

    def _plan(self, window: int) -> Iterator[_Group]:
        batch = self._batch
        firsts = np.maximum(batch.starts + 1 - window, 0) if window else np.zeros_like(batch.starts)
        lengths = batch.ends - firsts
        for rows in self._similar_rows(lengths[: batch.decode_rows]):
            positions = firsts[rows, None] + np.arange(lengths[rows].max())
            last = batch.starts[rows, None]
            # Padding repeats the last position, because what lies beyond it may be NaN.
            places = self._kv_indices(batch.slots[rows, None], np.minimum(positions, last))
            mask = self._mask((positions <= last)[:, None, None]) if np.ptp(lengths[rows]) else None
            values = None
            # Few queries use each value, so copying it would cost more than summing it in place.
            if self._vectors.dtype == torch.float32:
                places, of_values = places.astype(np.int32).reshape(2, -1, places.shape[-1])
                values = self._on_device(of_values.repeat(self._group_size, 0))
            gathered = self._on_device(places.ravel())
            yield _Group(self._on_device(rows), len(rows), True, gathered, mask, values)

        for row in range(batch.decode_rows, len(batch.slots)):
            tokens = slice(batch.first_tokens[row], batch.first_tokens[row] + batch.counts[row])
            positions = np.arange(firsts[row], batch.ends[row])
            own = batch.positions[tokens][-self._tile_tokens :, None]
            visible = (positions <= own) & (positions > (own - window if window else -1))
            mask = self._mask(visible.repeat(self._group_size, 0))
            places = self._kv_indices(batch.slots[row], positions[None])
            yield _Group(tokens, 1, False, self._on_device(places.ravel()), mask)

    def _similar_rows(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Groups the decoding rows by length. Within a group they keep their order."""
        most_positions = _GROUP_BYTES // (2 * self._kv_heads * self._head_dim * self._vectors.element_size())
        remaining = np.argsort(-lengths)
        while len(remaining):
            longest = lengths[remaining[0]]
            similar = int(((longest - lengths[remaining]).cumsum() <= _GROUP_PADDING).sum())
            count = max(1, min(similar, most_positions // longest))
            yield np.sort(remaining[:count])
            remaining = remaining[count:]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _mask(self, visible: np.ndarray) -> Tensor:
        return torch.where(self._on_device(visible), 0.0, -torch.inf)


def kv_indices(pool: Tensor, tables: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Takes positions of [row, n]. Returns indices into a layer's vectors: [key or value, row, head, n]."""
    kv_heads, block_size = pool.shape[3:5]
    blocks = tables[slots, positions // block_size].astype(np.int64)
    heads = np.arange(2 * kv_heads).reshape(2, 1, -1, 1)
    first = blocks * (2 * kv_heads * block_size) + positions % block_size
    return first[:, None] + heads * block_size


def _attention(
    layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """Tensors are [row, KV head, query or position, feature]."""
    if not layer.softcap:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
    # The fused kernel cannot cap its scores.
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
    return scores.softmax(-1)
