"""The forward pass on the CPU."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from node_runtime.models.base import AttentionBackend, ForwardContext, Model
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.torch_attention import TorchAttention, kv_indices
from node_runtime.platforms.cpu.single_token import MOST_KEY_NUMBERS, SingleTokenAttention


class CpuForwardPass:
    def __init__(self, model: Model, pool: Tensor, tables: SlotTables) -> None:
        self._model = model
        self._pool = pool
        self._tables = tables

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Nothing is compiled or captured on the CPU."""

    def run(self, batch: ForwardBatch) -> Tensor:
        token_ids = self._tables.tokens.numpy()[batch.token_slots, batch.positions]
        context = ForwardContext(self._attention(batch), torch.from_numpy(batch.positions))
        # With subclasses enabled, each GEMM on a packed weight begins with a slow search for an override.
        # NumPy need not warn of an overflow, which sampling reports.
        with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass(), np.errstate(all="ignore"):
            return self._model.forward(torch.from_numpy(token_ids), context)

    def logits(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        return self._model.head(hidden[torch.from_numpy(tokens)])

    def _attention(self, batch: ForwardBatch) -> AttentionBackend:
        model, pool, blocks = self._model, self._pool, self._tables.host_blocks
        end, key_numbers = int(batch.ends[0]), pool.shape[3] * pool.shape[5]
        if len(batch.positions) > 1 or pool.dtype != torch.float32 or end * key_numbers > MOST_KEY_NUMBERS:
            return TorchAttention(model, pool, blocks, batch)
        every = kv_indices(pool, blocks, batch.slots[0], np.arange(end)[None])[:, 0]
        places = {window: every[:, :, -window:] for window in set(model.config.windows)}
        return SingleTokenAttention(model, pool, end - 1, places)
