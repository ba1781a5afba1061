"""DFlash and DSpark, which draft a block in one pass of a few Qwen3 layers.

Every layer's keys and values for the context come straight from one projection of the target's states. DSpark
adds a Markov head, which corrects each draft's logits by the draft before it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ConfigValues, read_size
from node_runtime.models.drafters.separate import SeparateDrafter
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.loader import WeightLoader


class DFlash(SeparateDrafter):
    def __init__(self, values: ConfigValues, target: CausalLM) -> None:
        # The layers are Qwen3's, whichever family's keys describe them.
        layers = values["transformer_layer_config"]
        head_dim = layers.get("head_dim") or layers["hidden_size"] // layers["num_attention_heads"]
        values = values | {"transformer_layer_config": layers | {"model_type": "qwen3", "head_dim": head_dim}}
        super().__init__(values, target, values["aux_hidden_state_layer_ids"], own_head=False)
        config = self.config
        self.layers = [
            self.body.decoder_layer(index, f"model.layers.{index}") for index in range(config.layers)
        ]
        self.hidden_norm = RMSNorm(config, "hidden_norm")
        self.drafts_from_anchor = bool(values.get("sample_from_anchor", isinstance(self, DSpark)))
        self.default_drafts = self.block_drafts = read_size(values, "block_size") - (
            not self.drafts_from_anchor
        )
        self.mask_token_id = values["mask_token_id"]
        if self.mask_token_id not in range(config.vocab_size) or not self.block_drafts:
            raise StartupError("its mask_token_id or its block_size is not valid. Restore its config.json.")
        # One step has one mask, so a model that mixes windows with full layers looks both ways in all.
        self.is_causal = all(config.windows) and not values.get("sliding_window_non_causal")

    def fuse(self, features: Tensor) -> Tensor:
        return self.hidden_norm.of(self.fc.gemm(features))

    def write_cache(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> None:
        for layer in self.layers:
            assert isinstance(layer.attention, SelfAttention)
            self._store(layer.attention, states, context)

    def forward(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> Tensor:
        update, residual = None, self._embed(token_ids)
        for layer in self.layers:
            update = layer(update, residual, context)
        return self.final_norm(update, residual)

    def logits(self, states: Tensor) -> Tensor:
        return self._in_target_vocabulary(self._own_logits(states))


class DSpark(DFlash):
    """Its confidence head is not run, since a step's draft lengths are chosen before it drafts."""

    def __init__(self, values: ConfigValues, target: CausalLM) -> None:
        super().__init__(values, target)
        self._rank, kind = values.get("markov_rank", 256), values.get("markov_head_type", "vanilla")
        if self._rank and kind not in ("vanilla", "gated"):
            raise StartupError(f"its markov_head_type is {kind}. Only vanilla and gated are supported.")
        self.markov_up = self.markov_gate = None
        if self._rank:
            self.markov_up = ReplicatedLinear(self._rank, {"markov_head.markov_w2": self.vocab_size})
        if self._rank and kind == "gated":
            inputs = self.config.hidden_size + self._rank
            self.markov_gate = ReplicatedLinear(inputs, {"markov_head.gate_proj": self._rank}, bias=True)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        if self._rank:
            shape = self.config.vocab_size, self._rank
            self._markov_down = loader.read_tensor("markov_head.markov_w1.weight", shape)

    def logits_after(self, states: Tensor, previous_token_ids: Tensor) -> Tensor:
        if not self.markov_up:
            return self.logits(states)
        previous = self._markov_down.index_select(0, previous_token_ids.clamp(min=0))
        if self.markov_gate:
            previous *= self.markov_gate.gemm(torch.cat((states, previous), 1)).sigmoid_()
        return self._in_target_vocabulary(self._own_logits(states).add_(self.markov_up.gemm(previous)))
