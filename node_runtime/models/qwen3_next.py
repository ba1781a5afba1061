"""Qwen3-Next: Qwen3.5's layers, with the delta net's projections interleaved, and optional dense MLPs."""

from __future__ import annotations

from node_runtime.models.config import ConfigValues, MoEConfig, moe_config, read_size
from node_runtime.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    config_defaults = Qwen3_5MoeForCausalLM.config_defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }
    interleaved_projections = True

    @classmethod
    def read_moe(cls, values: ConfigValues) -> MoEConfig | None:
        if values["num_experts"] == 0:
            return None
        step, dense = read_size(values, "decoder_sparse_step"), values.get("mlp_only_layers") or ()
        sparse = range(step - 1, values["num_hidden_layers"], step)
        return moe_config(
            values,
            intermediate_key="moe_intermediate_size",
            renormalize=bool(values["norm_topk_prob"]),
            layers=tuple(layer for layer in sparse if layer not in dense),
            shared_size=read_size(values, "shared_expert_intermediate_size"),
        )
