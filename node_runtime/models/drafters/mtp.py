"""A checkpoint's own head for multi-token prediction: one more of its decoder layers, behind a projection.

The projection joins the next token's embedding with the model's final hidden state, each after a norm. A
checkpoint may have several heads. The first is used for every draft, as in other engines.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ModelConfig
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM
from node_runtime.models.drafters.base import Drafter
from node_runtime.models.glm4_moe import Glm4MoeForCausalLM
from node_runtime.models.hybrid_config import ATTENTION, HybridConfig
from node_runtime.models.latent_config import LatentConfig
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.vocabulary import ParallelLMHead
from node_runtime.models.loader import WeightLoader
from node_runtime.models.qwen3_5 import Qwen3_5ForCausalLM


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


def mtp_names(family: type[CausalLM], config: ModelConfig) -> MtpNames | None:
    """Where such a model's checkpoint stores its head, if it has kept one."""
    if issubclass(family, Qwen3_5ForCausalLM):
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm"
        return MtpNames._make(f"mtp.{name}" for name in names)
    if issubclass(family, DeepseekV3ForCausalLM | Glm4MoeForCausalLM):
        layer = f"model.layers.{config.layers}"
        return MtpNames(
            f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm"
        )
    return None


class _Fp8Head(ParallelLMHead):
    """A copy of the model's head. Its rounding can cost a draft, but cannot change the text."""

    def weight_bytes(self, loader: WeightLoader) -> int:
        return super().weight_bytes(loader.rounding_to_fp8())

    def load(self, loader: WeightLoader) -> None:
        super().load(loader.rounding_to_fp8())


class MtpHead(Drafter):
    uses_target_head = True

    def __init__(self, target: CausalLM) -> None:
        super().__init__(config := _one_layer(target.config), target)
        names, hidden = mtp_names(type(target), target.config), config.hidden_size
        assert names
        self.embedding_norm = RMSNorm(config, names.embedding_norm)
        self.hidden_norm = RMSNorm(config, names.hidden_norm)
        self.projection = ReplicatedLinear(2 * hidden, {names.projection: hidden})
        self.layer = type(target)(config, self.shard).decoder_layer(0, names.layer)
        self.final_norm = RMSNorm(config, names.final_norm)
        self.head: ParallelLMHead | None = None

    def weight_bytes(self, loader: WeightLoader) -> int:
        self._choose_head(loader)
        return super().weight_bytes(loader)

    def load(self, loader: WeightLoader) -> None:
        self._choose_head(loader)
        super().load(loader)

    def write_cache(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> None:
        layer, joined = self.layer, self._join(token_ids, states)
        if isinstance(layer.attention, SelfAttention):
            self._store(layer.attention, layer.attention_norm(None, joined), context)
        else:
            layer.attention(layer.attention_norm, None, joined, context)

    def forward(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> Tensor:
        residual = self._join(token_ids, states)
        return self.final_norm(self.layer(None, residual, context), residual)

    def logits(self, states: Tensor) -> Tensor:
        return (self.head or self.target.head)(states)

    def _choose_head(self, loader: WeightLoader) -> None:
        """An FP8 model keeps its head in 16 bits, and that would be most of what a draft reads."""
        config, shard = self.target.config, self.target.shard
        copy = _Fp8Head(config, shard, "model.embed_tokens" if config.tied_embeddings else "lm_head", None)
        numbers = len(shard.vocabulary(config.vocab_size)) * config.hidden_size
        if loader.has_fp8 and (
            config.tied_embeddings or self.target.head.weight_bytes(loader) >= 2 * numbers
        ):
            self.head, self.uses_target_head = copy, False

    def _join(self, token_ids: Tensor, states: Tensor) -> Tensor:
        embeddings = self.embedding_norm.of(self.target.embed_tokens(token_ids))
        return self.projection.gemm(torch.cat((embeddings, self.hidden_norm.of(states)), 1))


def _one_layer(config: ModelConfig) -> ModelConfig:
    """It has attention, and experts and an indexer if the model does."""
    changes: dict[str, Any] = {
        "windows": (0,),
        "moe": config.moe and dataclasses.replace(config.moe, layers=(0,)),
    }
    if isinstance(config, HybridConfig):
        changes |= {"layer_types": (ATTENTION,), "recurrent": None}
    if isinstance(config, LatentConfig) and config.indexer:
        changes["indexer"] = dataclasses.replace(config.indexer, layers=(0,))
    return dataclasses.replace(config, **changes)
