"""Latent attention and its indexer in plain torch. They run on any device, outside graphs.

A platform replaces either class through ForwardContext.backends.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.kernels import rms_norm
from node_runtime.models.kv_pool import StepCache
from node_runtime.models.latent_config import INNER_EPSILON, IndexerLayer, LatentConfig, LatentLayer
from node_runtime.models.quantization.fp8 import FP8_MAX

# Work is cut into pieces whose temporary tensors have about this many numbers, whatever the context's length.
_PIECE_NUMBERS = 1 << 23
# A prompt's expanded heads attend in tiles of queries, each up to its own last token.
_TILE_QUERIES = 256
# Decoding rows attend together, padded to the longest, if they have at most so many positions in all.
_GROUP_POSITIONS = 1 << 13


class _Rows(NamedTuple):
    """Rows that attend in one call: several that decode, or one that prefills."""

    tokens: Tensor  # [row, query]: indices into the step's tokens
    positions: Tensor  # [row, query]
    # Where each position's vector lies: [row, position]. Padding repeats a row's last position, because
    # what lies beyond it may be NaN.
    blocks: Tensor
    offsets: Tensor

    @property
    def length(self) -> int:
        return self.blocks.shape[1]

    def tiles(self, size: int) -> Iterator[tuple[slice, int]]:
        """Runs of at most `size` queries, or one, and how many positions the last of each sees."""
        count, size = self.tokens.shape[1], max(1, size)
        for first in range(0, count, size):
            last = min(first + size, count)
            yield slice(first, last), self.length - (count - last)

    def causal(self, tile: slice, seen: int) -> Tensor:
        """[row, query, position]."""
        return torch.arange(seen, device=self.positions.device) <= self.positions[:, tile, None]


class _VectorBackend:
    """One step's access to layers that cache one vector a token."""

    def __init__(self, cache: StepCache) -> None:
        self._cache = cache
        self._positions = cache.upload(cache.batch.positions)
        self._rows_by_group: dict[int, list[_Rows]] = {}

    def _rotate(self, features: Tensor, table: Tensor, interleaved: bool) -> None:
        """Turns [token, head, feature] in place. Either way, it leaves each pair in a head's two halves."""
        cosine, sine = table[self._positions, None].to(features.dtype).unbind(-2)
        first, second = (features[..., 0::2], features[..., 1::2]) if interleaved else features.chunk(2, -1)
        features.copy_(torch.cat((first * cosine - second * sine, second * cosine + first * sine), -1))

    def _rows(self, layer: CacheLayer) -> list[_Rows]:
        if (group := self._cache.pool.group(layer.index)) not in self._rows_by_group:
            self._rows_by_group[group] = [self._locate(layer, rows) for rows in self._similar_rows()]
        return self._rows_by_group[group]

    def _similar_rows(self) -> Iterator[np.ndarray]:
        batch = self._cache.batch
        remaining = np.argsort(-batch.ends[: batch.decode_rows], kind="stable")
        while len(remaining):
            longest = batch.ends[remaining[0]]
            count = max(1, min((2 * batch.ends[remaining] >= longest).sum(), _GROUP_POSITIONS // longest))
            yield remaining[:count]
            remaining = remaining[count:]
        yield from np.arange(batch.decode_rows, len(batch.slots))[:, None]

    def _locate(self, layer: CacheLayer, rows: np.ndarray) -> _Rows:
        cache, batch = self._cache, self._cache.batch
        tokens = batch.first_tokens[rows, None] + np.arange(batch.counts[rows[0]])
        padded = np.minimum(np.arange(batch.ends[rows].max()), batch.ends[rows, None] - 1)
        indices, offsets = np.divmod(padded, cache.block_size)
        blocks = cache.host_table(layer)[batch.slots[rows, None], indices].astype(np.int64)
        return _Rows(*map(cache.upload, (tokens, batch.positions[tokens], blocks, offsets)))


class TorchLatentAttention(_VectorBackend):
    def __call__(self, layer: LatentLayer, queries: Tensor, latents: Tensor, chosen: Tensor | None) -> Tensor:
        """Norms and rotates, writes each token's vector to the pool, and attends.

        `queries` is [token, head, feature] and `latents` [token, feature], each with its rotated features
        last. It may overwrite both. `chosen` is the indexer's. The result is [token, the heads' values].
        """
        config, rank = layer.config, layer.config.kv_rank
        latents[:, :rank] = rms_norm(latents[:, :rank], layer.kv_norm, INNER_EPSILON)
        for rotated in (queries[..., config.nope_dim :], latents[:, None, rank:]):
            self._rotate(rotated, layer.rope_table, config.interleaved_rope)
        if layer.kv_scales is not None:
            latents = (latents / _feature_scales(layer)).clamp_(-FP8_MAX, FP8_MAX)
        self._cache.write(layer, latents)

        output = queries.new_empty(*queries.shape[:2], config.value_dim)
        for rows in self._rows(layer):
            sparse = chosen is not None and rows.length > chosen.shape[1]
            own_choice = chosen[rows.tokens] if chosen is not None and sparse else None
            attend = _expanded if expands_heads(config, rows.tokens.shape[1], rows.length) else _absorbed
            output[rows.tokens] = attend(
                layer, self._cache.pages(layer), rows, queries[rows.tokens], own_choice
            )
        return output.flatten(1)


def _feature_scales(layer: LatentLayer) -> Tensor:
    assert layer.kv_scales is not None
    key_scale, latent_scale = layer.kv_scales
    return torch.cat((latent_scale.expand(layer.config.kv_rank), key_scale.expand(layer.config.head_dim)))


def _vectors(layer: LatentLayer, pages: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Some cached vectors, in the model's dtype."""
    if layer.kv_scales is None:
        return pages[blocks, offsets]
    stored = pages.view(torch.uint8)[blocks, offsets].view(pages.dtype)  # torch cannot index FP8 numbers
    return stored.to(layer.kv_up.dtype).mul_(_feature_scales(layer))


def expands_heads(config: LatentConfig, queries: int, length: int) -> bool:
    """Whether a row takes fewer multiplications with kv_b_proj applied to its context than to its queries."""
    projection = config.kv_rank * (config.nope_dim + config.value_dim)
    attended = min(length, config.indexer.top_k) if config.indexer else length
    absorbed = queries * (projection + attended * (2 * config.kv_rank + config.head_dim))
    expanded = length * (projection + queries * (config.nope_dim + config.head_dim + config.value_dim))
    return queries > 1 and expanded < absorbed


def _absorbed(
    layer: LatentLayer, pages: Tensor, rows: _Rows, queries: Tensor, chosen: Tensor | None
) -> Tensor:
    """Folds kv_b_proj into the queries and the output, so that all heads attend to the cached vectors.

    `queries` and the result are [row, query, head, feature].
    """
    config, (count, _, heads, _) = layer.config, queries.shape
    key_up, value_up = layer.kv_up.split((config.nope_dim, config.value_dim), 1)
    width = pages.shape[-1]
    if chosen is None:
        context, numbers = _vectors(layer, pages, rows.blocks, rows.offsets), heads * max(rows.length, width)
    else:
        numbers = max(chosen.shape[-1], heads) * max(heads, width)
    outputs = []
    for tile, seen in rows.tiles(_PIECE_NUMBERS // (count * numbers)):
        plain, rotated = queries[:, tile].split((config.nope_dim, config.head_dim), -1)
        folded = torch.cat((torch.einsum("rqhf,hfl->rqhl", plain, key_up), rotated), -1)
        if chosen is None:  # the heads are treated as further queries, so that each vector is read once
            vectors, visible = context[:, :seen], rows.causal(tile, seen)
            if visible.shape[1] > 1:
                visible = visible.repeat_interleave(heads, 1)
        else:  # each query has vectors of its own
            places = chosen[:, tile].clamp(min=0).flatten(1)
            vectors = _vectors(layer, pages, rows.blocks.gather(1, places), rows.offsets.gather(1, places))
            vectors, visible = (
                vectors.view(-1, chosen.shape[-1], width),
                chosen[:, tile].flatten(0, 1)[:, None] >= 0,
            )
        # The fused kernel needs values as wide as the keys, so the rotated features are dropped afterwards.
        vectors = vectors[:, None]
        attended = scaled_dot_product_attention(
            folded.view(len(vectors), 1, -1, width),
            vectors,
            vectors,
            visible[:, None],
            scale=config.attention_scale,
        )
        latents = attended.reshape(folded.shape)[..., : config.kv_rank]
        outputs.append(torch.einsum("rqhl,hfl->rqhf", latents, value_up))
    return torch.cat(outputs, 1)


def _expanded(
    layer: LatentLayer, pages: Tensor, rows: _Rows, queries: Tensor, chosen: Tensor | None
) -> Tensor:
    """Derives the keys and values of one row's whole context, for a few heads at a time."""
    config, heads = layer.config, queries.shape[2]
    context = _vectors(layer, pages, rows.blocks[0], rows.offsets[0])
    latents, rotated = context.split((config.kv_rank, config.head_dim), -1)
    output = queries.new_empty(*queries.shape[:3], config.value_dim)
    step = max(1, _PIECE_NUMBERS // (rows.length * max(layer.kv_up.shape[1], _TILE_QUERIES)))
    for some in (slice(first, first + step) for first in range(0, heads, step)):
        plain, values = (latents @ layer.kv_up[some].mT).split((config.nope_dim, config.value_dim), -1)
        keys = torch.cat((plain, rotated.expand(len(plain), -1, -1)), -1)
        for tile, seen in rows.tiles(_TILE_QUERIES):
            visible = rows.causal(tile, seen) if chosen is None else _marked(chosen[:, tile], seen)
            output[:, tile, some] = scaled_dot_product_attention(
                queries[:, tile, some].transpose(1, 2),
                keys[None, :, :seen],
                values[None, :, :seen],
                visible[:, None],
                scale=config.attention_scale,
            ).transpose(1, 2)
    return output


def _marked(chosen: Tensor, seen: int) -> Tensor:
    """The chosen positions as a mask. The entries of -1 fall into a column that is then cut off."""
    mask = chosen.new_zeros(*chosen.shape[:-1], seen + 1, dtype=torch.bool)
    return mask.scatter_(-1, chosen + 1, True)[..., 1:]


class TorchIndexer(_VectorBackend):
    # The latest choice in this step: [token, top_k] positions, padded with -1. A row that has no more than
    # top_k positions attends to them all, and its entries are not read. It is None if all rows are such.
    chosen: Tensor | None = None

    def choose(self, layer: IndexerLayer, queries: Tensor, keys: Tensor, weights: Tensor) -> None:
        """Norms and rotates, writes each token's key to the pool, and sets `chosen`.

        `queries` is [token, head, feature], `keys` [token, feature] and `weights` [token, head]. A position
        scores the heads' weighted sum of relu(query . key). Constant factors would not change the choice.
        """
        config, pages = layer.config, self._cache.pages(layer)
        keys = layer_norm(keys, keys.shape[1:], layer.key_norm[0], layer.key_norm[1], INNER_EPSILON)
        for each in (queries, keys[:, None]):
            self._rotate(
                each[..., : 2 * layer.rope_table.shape[-1]], layer.rope_table, config.interleaved_rope
            )
        self._cache.write(layer, keys)

        if not (long_rows := [rows for rows in self._rows(layer) if rows.length > config.top_k]):
            return
        self.chosen = self._positions.new_full((len(keys), config.top_k), -1)
        for rows in long_rows:
            context = pages[rows.blocks, rows.offsets].float()
            for tile, seen in rows.tiles(_PIECE_NUMBERS // (config.heads * rows.blocks.numel())):
                tokens, seen = rows.tokens[:, tile], max(seen, config.top_k)
                by_head = torch.einsum("rqhf,rpf->rqhp", queries[tokens].float(), context[:, :seen]).relu_()
                scores = (weights[tokens].float()[:, :, None] @ by_head).squeeze(2)
                best = scores.masked_fill_(~rows.causal(tile, seen), -torch.inf).topk(config.top_k).indices
                self.chosen[tokens] = best.masked_fill_(best > rows.positions[:, tile, None], -1)
