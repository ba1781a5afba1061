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
    """`places` has, for each window, indices into a layer's vectors: [key or value, head, position]."""

    def __init__(self, model: Model, pool: Tensor, position: int, places: dict[int, np.ndarray]) -> None:
        layers, _, _, self._kv_heads, _, self._head_dim = pool.shape
        self._vectors = pool.view(layers, -1, self._head_dim).numpy()
        self._query_heads = len(model.shard.query_heads)
        self._epsilon = model.config.norm_epsilon
        self._places = places
        self._written = next(iter(places.values()))[:, :, -1].ravel()
        if model.rope_table is not None:
            cosine, sine = model.rope_table[position].float().numpy()
            self._cosine, self._signed_sine = np.concatenate((cosine, cosine)), np.concatenate((-sine, sine))
            self._crossed = np.roll(np.arange(self._head_dim), self._head_dim // 2)

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = qkv.numpy().reshape(-1, self._head_dim)
        rotated, queries = heads[: -self._kv_heads], heads[: self._query_heads]
        if layer.qk_norm is not None:
            for part, weight in zip((queries, rotated[self._query_heads :]), layer.qk_norm, strict=True):
                part /= np.sqrt(np.square(part).mean(-1, keepdims=True) + self._epsilon)
                part *= weight.numpy()
        if layer.rotates:
            crossed = rotated.take(self._crossed, 1)
            crossed *= self._signed_sine
            rotated *= self._cosine
            rotated += crossed

        vectors = self._vectors[layer.index]
        vectors[self._written] = heads[self._query_heads :]
        keys, values = vectors.take(self._places[layer.window], 0)
        scores = queries.reshape(self._kv_heads, -1, self._head_dim) @ keys.swapaxes(1, 2)
        scores *= self._head_dim**-0.5 if layer.scale is None else layer.scale
        if layer.softcap:
            scores = np.tanh(scores / layer.softcap) * layer.softcap
        scores -= np.maximum.reduce(scores, -1, keepdims=True)
        np.exp(scores, out=scores)
        output = scores @ values
        output /= np.add.reduce(scores, -1, keepdims=True)
        return torch.from_numpy(output.reshape(1, -1))
