"""The text models of Qwen3-VL, which are Qwen3 and Qwen3-MoE.

Their rope has three axes, for an image's time, height and width. For text, all three are the position.
"""

from __future__ import annotations

from node_runtime.models.config import ConfigValues, ModelConfig
from node_runtime.models.qwen3 import Qwen3ForCausalLM
from node_runtime.models.qwen3_moe import Qwen3MoeForCausalLM

_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}


class Qwen3VLForCausalLM(Qwen3ForCausalLM):
    config_defaults = Qwen3ForCausalLM.config_defaults | _DEFAULTS

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        return super().read_config(values | {"use_sliding_window": False})


class Qwen3VLMoeForCausalLM(Qwen3MoeForCausalLM):
    config_defaults = (
        Qwen3MoeForCausalLM.config_defaults
        | _DEFAULTS
        | {
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        }
    )

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        return super().read_config(values | {"use_sliding_window": False, "norm_topk_prob": True})
