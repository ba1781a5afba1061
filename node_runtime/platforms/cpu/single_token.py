"""The small operations of a step of one float32 token, in NumPy.

Each GEMM evicts all else from the CPU's caches, after which a call into torch takes tens of microseconds.
Such calls would be half of the step. NumPy's run through far less code.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.kv_pool import HeadLayout, StepCache

# Beyond this many numbers of a layer's keys, torch's threads gain more than its calls cost.
MOST_KEY_NUMBERS = 1 << 17


def add_norm(update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    states = residual.numpy()
    if update is not None:
        states += update.numpy()
    normed = states * (1 / math.sqrt(float(np.vdot(states, states)) / states.size + epsilon))
    normed *= weight.numpy()
    return torch.from_numpy(normed)


class SingleTokenAttention:
    """`vectors` is the result of `KVPool.head_vectors`, in NumPy."""

    def __init__(
        self, model: Model, cache: StepCache, vectors: dict[int, tuple[np.ndarray, HeadLayout]]
    ) -> None:
        self._vectors = vectors
        self._tables = cache.tables.host_blocks
        self._slot, self._end = cache.batch.slots[0], int(cache.batch.ends[0])
        self._query_heads = len(model.shard.query_heads)
        self._epsilon = model.config.norm_epsilon
        self._rope_table = model.rope_table
        # By layout and window: indices of [key or value, head, position], and those of the last position.
        self._places: dict[tuple[HeadLayout, int], tuple[np.ndarray, np.ndarray]] = {}
        self._rotations: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}  # by the id of a table

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = qkv.numpy().reshape(-1, layer.head_dim)
        rotated, queries = heads[: self._query_heads + layer.kv_heads], heads[: self._query_heads]
        if layer.qk_norm is not None:
            for part, weight in zip((queries, rotated[self._query_heads :]), layer.qk_norm, strict=False):
                self._norm(part)
                part *= weight.numpy()
        if layer.value_norm:
            self._norm(heads[len(rotated) :])
        if layer.rotates:
            self._rotate(rotated, self._rope_table if layer.rope_table is None else layer.rope_table)

        vectors, layout = self._vectors[layer.index]
        seen, written = self._places.get((layout, layer.window)) or self._find_places(layout, layer.window)
        if not layer.shares_kv:
            vectors[written] = heads[self._query_heads :]
        keys, values = vectors.take(seen, 0)
        scores = queries.reshape(layer.kv_heads, -1, layer.head_dim) @ keys.swapaxes(1, 2)
        scores *= layer.head_dim**-0.5 if layer.scale is None else layer.scale
        if layer.softcap:
            scores = np.tanh(scores / layer.softcap) * layer.softcap
        peaks = np.maximum.reduce(scores, -1, keepdims=True)
        scores -= peaks
        np.exp(scores, out=scores)
        totals = np.add.reduce(scores, -1, keepdims=True)
        if layer.sinks is not None:
            totals += np.exp(layer.sinks.numpy().reshape(peaks.shape) - peaks)
        output = scores @ values
        output /= totals
        return torch.from_numpy(output.reshape(1, -1))

    def _norm(self, heads: np.ndarray) -> None:
        heads /= np.sqrt(np.square(heads).mean(-1, keepdims=True) + self._epsilon)

    def _rotate(self, heads: np.ndarray, table: Tensor | None) -> None:
        assert table is not None
        if id(table) not in self._rotations:
            cosine, sine = table[self._end - 1].float().numpy()
            partners = np.roll(np.arange(2 * len(sine)), len(sine))
            factors = np.concatenate((cosine, cosine)), np.concatenate((-sine, sine))
            self._rotations[id(table)] = *factors, partners
        cosine, signed_sine, partners = self._rotations[id(table)]
        crossed = heads.take(partners, 1)
        crossed *= signed_sine
        turned = heads[:, : len(partners)]
        turned *= cosine
        turned += crossed

    def _find_places(self, layout: HeadLayout, window: int) -> tuple[np.ndarray, np.ndarray]:
        positions = np.arange(max(0, self._end - window) if window else 0, self._end)
        seen = layout.indices(self._tables, self._slot, positions[None])[:, 0]
        self._places[layout, window] = places = seen, seen[:, :, -1].ravel()
        return places
