"""DeepSeek V3, R1 and Kimi K2: V2's layers, with sigmoid routing that a learnt bias keeps balanced."""

from __future__ import annotations

from node_runtime.models.config import ConfigValues, grouped_sigmoid_routing
from node_runtime.models.deepseek_v2 import DeepseekV2ForCausalLM, deepseek_moe
from node_runtime.models.latent_config import LatentConfig, latent_config


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    config_defaults = DeepseekV2ForCausalLM.config_defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "topk_method": "noaux_tc",
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> LatentConfig:
        moe = deepseek_moe(values, **grouped_sigmoid_routing(values))
        return latent_config(values, moe, interleaved_rope=bool(values["rope_interleave"]))
