"""The embeddings and the head, whose vocabulary the ranks divide.

Each rank gives zeros for the other ranks' tokens, so the all-reduce is exact.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.shard import MatrixPart, Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class VocabParallelEmbedding(Layer):
    def __init__(self, config: ModelConfig, shard: Shard, name: str) -> None:
        self._part = _own_tokens(config, shard, name)
        self._scale = config.embedding_scale

    def weight_bytes(self, loader: WeightLoader) -> int:
        return loader.unquantized.weight_bytes([self._part])

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.unquantized.read_embeddings(self._part)
        self._dtype, self._all_reduce = loader.dtype, loader.all_reduce
        if self._scale != 1:  # transformers rounds it to the dtype
            self._scale = self.weight.new_empty((), dtype=loader.dtype).fill_(self._scale).item()

    def __call__(self, token_ids: Tensor) -> Tensor:
        states = self._look_up(token_ids)
        return states if self._scale == 1 else states.mul_(self._scale)

    def _look_up(self, token_ids: Tensor) -> Tensor:
        if not self._all_reduce:
            return self.weight.index_select(0, token_ids).to(self._dtype)
        own = self._part.rows
        rows = token_ids - own.start
        nearest = rows.clamp(0, len(own) - 1)
        states = self.weight.index_select(0, nearest).to(self._dtype)
        self._all_reduce(states.masked_fill_((nearest != rows)[:, None], 0))
        return states


class ParallelLMHead(Layer):
    def __init__(
        self, config: ModelConfig, shard: Shard, name: str, embedding: VocabParallelEmbedding | None
    ) -> None:
        self._part = _own_tokens(config, shard, name)
        self._tied_to = embedding if config.tied_embeddings else None
        self._scale, self._softcap = config.logit_scale, config.logit_softcap

    def weight_bytes(self, loader: WeightLoader) -> int:
        return 0 if self._tied_to else loader.method_for([self._part]).weight_bytes([self._part])

    def load(self, loader: WeightLoader) -> None:
        if self._tied_to:
            self._gemm = loader.unquantized.tied_head(self._tied_to.weight)
        else:
            method = loader.method_for([self._part])
            self._gemm = method.linear(method.read([self._part]), None)
        self._all_reduce, self._soft_cap = loader.all_reduce, loader.kernels.soft_cap

    def __call__(self, hidden: Tensor) -> Tensor:
        own_logits = self._gemm(hidden)
        if self._softcap:
            self._soft_cap(own_logits, self._scale, self._softcap)
        elif self._scale != 1:
            own_logits.mul_(self._scale)
        if not self._all_reduce:
            return own_logits
        logits = own_logits.new_zeros(len(own_logits), self._part.shape[0])
        logits[:, self._part.slices[0]] = own_logits
        self._all_reduce(logits)
        return logits


def _own_tokens(config: ModelConfig, shard: Shard, name: str) -> MatrixPart:
    vocab_size, hidden = config.vocab_size, config.hidden_size
    return MatrixPart(f"{name}.weight", (vocab_size, hidden), shard.vocabulary(vocab_size), range(hidden))
