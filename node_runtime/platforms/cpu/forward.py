"""The forward pass on the CPU."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from node_runtime.models.base import AttentionBackend, ForwardContext, Model
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool, StepCache
from node_runtime.models.torch_attention import TorchAttention
from node_runtime.platforms.cpu.single_token import MOST_KEY_NUMBERS, SingleTokenAttention


class CpuForwardPass:
    def __init__(self, model: Model, pool: KVPool, tables: SlotTables) -> None:
        self._model = model
        self._pool = pool
        self._tables = tables
        self._offsets = None if tables.offsets is None else tables.offsets.numpy()
        self._vectors = pool.head_vectors()
        self._arrays = {
            layer: (vectors.numpy(), layout)
            for layer, (vectors, layout) in self._vectors.items()
            if vectors.dtype == torch.float32
        }
        # The longest context with which a step of one token attends in NumPy.
        widest = max((layout.kv_heads * layout.head_dim for _, layout in self._arrays.values()), default=0)
        self._most_in_numpy = MOST_KEY_NUMBERS // widest if widest else 0

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Nothing is compiled or captured on the CPU."""

    def run(self, batch: ForwardBatch) -> Tensor:
        if self._offsets is not None and self._offsets.any():
            batch = batch.moved(self._offsets)
        token_ids = self._tables.tokens.numpy()[batch.token_slots, batch.positions]
        self._cache = cache = StepCache(self._pool, self._tables, batch, torch.from_numpy)
        context = ForwardContext(self._attention(cache), torch.from_numpy(batch.positions), cache=cache)
        # With subclasses enabled, each GEMM on a packed weight begins with a slow search for an override.
        # NumPy need not warn of an overflow, which sampling reports.
        with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass(), np.errstate(all="ignore"):
            return self._model.forward(torch.from_numpy(token_ids), context)

    def logits(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        return self._model.head(hidden[torch.from_numpy(tokens)])

    def advance_states(self, batch: ForwardBatch, accepted: Tensor) -> None:
        with torch.inference_mode():
            self._cache.advance_states(accepted)

    def _attention(self, cache: StepCache) -> AttentionBackend:
        if cache.batch.size == 1 and cache.batch.ends[0] <= self._most_in_numpy:
            return SingleTokenAttention(self._model, cache, self._arrays)
        return TorchAttention(self._model, cache, self._vectors)
