"""EAGLE-3: one decoder layer, whose attention reads a token's embedding beside a state of the target's.

That state is a projection of three of the target's layers, and in later passes the layer's own output.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ConfigValues
from node_runtime.models.drafters.separate import SeparateDrafter
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.vocabulary import VocabParallelEmbedding


class Eagle3(SeparateDrafter):
    default_drafts = 4

    def __init__(self, values: ConfigValues, target: CausalLM, name: str = "model.layers.0") -> None:
        """`name` begins the names of its layer's tensors."""
        count = target.config.layers
        features = values.get("eagle_aux_hidden_state_layer_ids") or (2, count // 2, count - 3)
        super().__init__(values, target, features, own_head=True)
        config, hidden = self.config, self.config.hidden_size
        if config.layers > 1:
            raise StartupError(f"it has {config.layers} layers. Only EAGLE-3 heads of one are supported.")
        layer = self.body.decoder_layer(0, name)
        wide = type(self.body)(dataclasses.replace(config, hidden_size=2 * hidden), self.shard)
        attention, wide_attention = layer.attention, wide.decoder_layer(0, name).attention
        assert isinstance(attention, SelfAttention) and isinstance(wide_attention, SelfAttention)
        attention.qkv_proj = wide_attention.qkv_proj
        assert layer.mlp and layer.mlp_norm
        self.embedding_norm, self.attention = layer.attention_norm, attention
        self.mlp_norm, self.mlp = layer.mlp_norm, layer.mlp
        self.hidden_norm = RMSNorm(config, f"{name}.hidden_norm")
        self.feature_norms = []
        if values.get("norm_before_fc"):
            self.feature_norms = [RMSNorm(config, "input_norm", hidden * len(features))]
        elif values.get("fc_norm"):
            self.feature_norms = [RMSNorm(config, f"fc_norm.{index}") for index in range(len(features))]
        is_trained = values.get("embed_requires_grad")
        self.embed_tokens = (
            VocabParallelEmbedding(config, self.shard, "model.embed_tokens") if is_trained else None
        )
        self._norms_residual = bool(values.get("norm_before_residual"))
        self._norms_output = bool(values.get("norm_output"))

    def fuse(self, features: Tensor) -> Tensor:
        if norms := self.feature_norms:
            parts = zip(norms, features.chunk(len(norms), 1), strict=True)
            features = torch.cat([norm.of(part) for norm, part in parts], 1)
        return self.fc.gemm(features)

    def write_cache(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> None:
        self._store(self.attention, self._join(token_ids, self.hidden_norm.of(states)), context)

    def forward(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> Tensor:
        attention, normed = self.attention, self.hidden_norm.of(states)
        attended = context.attention(attention.layer, attention.qkv_proj.gemm(self._join(token_ids, normed)))
        residual = normed if self._norms_residual else states.clone()
        update = self.mlp(self.mlp_norm, attention.o_proj(attended, residual), residual, context)
        if self._norms_output:
            return self.final_norm(update, residual)
        return residual if update is None else residual.add_(update)

    def logits(self, states: Tensor) -> Tensor:
        return self._in_target_vocabulary(
            self._own_logits(states if self._norms_output else self.final_norm.of(states))
        )

    def _join(self, token_ids: Tensor, normed: Tensor) -> Tensor:
        embeddings = self.embed_tokens(token_ids) if self.embed_tokens else self._embed(token_ids)
        return torch.cat((self.embedding_norm.of(embeddings), normed), 1)
