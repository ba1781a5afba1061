"""Latent attention and its indexer, in place of TorchLatentAttention and TorchIndexer."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from node_runtime.models.latent_config import INNER_EPSILON, IndexerLayer, LatentLayer
from node_runtime.platforms.npu.kernels import rms_norm
from node_runtime.platforms.npu.paging import CAUSAL, PagedStep, joined
from node_runtime.platforms.npu.pool import PagedArrays

# A prompt's heads are expanded a few at a time, so that their keys have at most about so many numbers.
_EXPANDED_NUMBERS = 1 << 26
# The sparse operator's only mode, in which keys and values are one array of latents.
_ABSORBED = 2


class NpuLatentAttention:
    def __init__(self, step: PagedStep) -> None:
        self._step = step

    def __call__(self, layer: LatentLayer, queries: Tensor, latents: Tensor, chosen: Tensor | None) -> Tensor:
        step, config, cache = self._step, layer.config, self._step.pool.paged[layer.index]
        latents, rotated_keys = latents[:, None].split((config.kv_rank, config.head_dim), -1)
        plain, rotated = queries.split((config.nope_dim, config.head_dim), -1)
        rotated, rotated_keys = (
            step.rotate(each, layer.rope_table, config.interleaved_rope) for each in (rotated, rotated_keys)
        )
        step.store(cache, rms_norm(latents, layer.kv_norm, INNER_EPSILON), rotated_keys)
        if chosen is not None:
            return self._sparse(layer, cache, plain, rotated, chosen).flatten(1)
        outputs = list(self._decoding(layer, cache, plain, rotated))
        for row in range(step.batch.decode_rows, len(step.batch.counts)):
            tokens = step.tokens_of(slice(row, row + 1))
            outputs.append(self._expanded(layer, cache, row, torch.cat((plain[tokens], rotated[tokens]), -1)))
        return joined(outputs).flatten(1)

    def _decoding(
        self, layer: LatentLayer, cache: PagedArrays, plain: Tensor, rotated: Tensor
    ) -> Iterator[Tensor]:
        latents, rotated_keys = cache.arrays
        for rows, tokens in self._step.calls(cache, self._step.batch.decode_rows):
            attended, _ = self._step.attend(
                cache,
                rows,
                _padded_heads(_folded(layer, plain[tokens])),
                latents,
                query_rope=_padded_heads(rotated[tokens]),
                key_rope=rotated_keys.flatten(2),
                softmax_scale=layer.config.attention_scale,
            )
            yield _unfolded(layer, attended)

    def _sparse(
        self, layer: LatentLayer, cache: PagedArrays, plain: Tensor, rotated: Tensor, chosen: Tensor
    ) -> Tensor:
        (latents, rotated_keys), inputs = cache.arrays, self._step.inputs
        attended, _, _ = torch_npu.npu_sparse_flash_attention(
            _padded_heads(_folded(layer, plain)),
            latents,
            latents,
            chosen,
            layer.config.attention_scale,
            block_table=self._step.group(cache).block_table,
            actual_seq_lengths_query=inputs.query_ends,
            actual_seq_lengths_kv=inputs.kv_lengths,
            query_rope=_padded_heads(rotated),
            key_rope=rotated_keys,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL,
            attention_mode=_ABSORBED,
        )
        return _unfolded(layer, attended)

    def _expanded(self, layer: LatentLayer, cache: PagedArrays, row: int, queries: Tensor) -> Tensor:
        """Derives the keys and values of one row's whole context, which is cheaper for many queries."""
        step, config, group = self._step, layer.config, self._step.group(cache)
        length = int(group.kv_lengths[row])
        blocks = group.block_table[row, : -(-length // step.pool.block_size)]
        latents, rotated = (each.index_select(0, blocks).flatten(0, 1)[:length] for each in cache.arrays)
        # The operator takes keys and values of one size, which is a multiple of 16.
        width = -(-max(queries.shape[-1], config.value_dim) // 16) * 16
        count, outputs = max(1, _EXPANDED_NUMBERS // (length * width)), []
        for some_queries, kv_up in zip(queries.split(count, 1), layer.kv_up.split(count), strict=True):
            expanded = functional.linear(latents[:, 0], kv_up.flatten(0, 1)).view(length, len(kv_up), -1)
            plain, values = expanded.split((config.nope_dim, config.value_dim), -1)
            keys = torch.cat((plain, rotated.expand(-1, len(kv_up), -1)), -1)
            attended, _ = torch_npu.npu_fused_infer_attention_score_v2(
                *(_padded(each, 2, width)[None] for each in (some_queries, keys, values)),
                num_query_heads=len(kv_up),
                softmax_scale=config.attention_scale,
                input_layout="BSND",
                **step.row_mask(len(queries)),
            )
            outputs.append(attended[0, :, :, : config.value_dim])
        return torch.cat(outputs, 1)


def _folded(layer: LatentLayer, plain: Tensor) -> Tensor:
    """Queries of [token, head, feature] that attend to the latents themselves."""
    return torch.bmm(plain.transpose(0, 1), layer.kv_up[:, : layer.config.nope_dim]).transpose(0, 1)


def _unfolded(layer: LatentLayer, attended: Tensor) -> Tensor:
    value_up = layer.kv_up[:, layer.config.nope_dim :]
    return torch.bmm(attended[:, : len(value_up)].transpose(0, 1), value_up.mT).transpose(0, 1)


def _padded_heads(queries: Tensor) -> Tensor:
    """The operators take a number of heads that is a power of two, and GLM-4.7-Flash has 20."""
    return _padded(queries, 1, 1 << (queries.shape[1] - 1).bit_length())


def _padded(heads: Tensor, axis: int, size: int) -> Tensor:
    if missing := size - heads.shape[axis]:
        heads = functional.pad(heads, (0, missing) if axis == 2 else (0, 0, 0, missing))
    return heads.contiguous()


class NpuIndexer:
    # The latest choice in this step: [token, 1, top_k] positions, padded with -1.
    chosen: Tensor | None = None

    def __init__(self, step: PagedStep) -> None:
        self._step = step

    def choose(self, layer: IndexerLayer, queries: Tensor, keys: Tensor, weights: Tensor) -> None:
        step, config, cache = self._step, layer.config, self._step.pool.paged[layer.index]
        keys = functional.layer_norm(
            keys, keys.shape[1:], layer.key_norm[0], layer.key_norm[1], INNER_EPSILON
        )
        queries, keys = (
            step.rotate(each, layer.rope_table, config.interleaved_rope) for each in (queries, keys[:, None])
        )
        (pages,), group = cache.arrays, step.group(cache)
        torch_npu.npu_scatter_nd_update_(pages.view(-1, config.head_dim), group.places[:, None], keys[:, 0])
        self.chosen, _ = torch_npu.npu_lightning_indexer(
            queries,
            pages,
            weights,
            actual_seq_lengths_query=step.inputs.query_ends,
            actual_seq_lengths_key=step.inputs.kv_lengths,
            block_table=group.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=config.top_k,
            sparse_mode=CAUSAL,
        )
