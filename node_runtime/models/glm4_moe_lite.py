"""GLM-4.7-Flash: DeepSeek V3's layers in a smaller shape."""

from __future__ import annotations

from node_runtime.models.config import ConfigValues, require_values
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM
from node_runtime.models.latent_config import LatentConfig


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    config_defaults = DeepseekV3ForCausalLM.config_defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> LatentConfig:
        if not values.get("mlp_layer_types"):
            require_values(values, first_k_dense_replace=1)
        return super().read_config(values)
