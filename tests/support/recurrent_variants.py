"""Tiny models of the families with recurrent layers. Each is a config.json for `saved_model`."""

from tests.support.saved_models import TINY

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_MROPE = {**_ROPE, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
_DELTA_NET = {
    **TINY,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 12,
    "linear_value_head_dim": 8,
}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "patch_size": 2,
}
_NEMOTRON = {
    **TINY,
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "head_dim": 32,
    "rope_theta": 10000,
    "mamba_num_heads": 12,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 32,
}
_NEMOTRON_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
_GRANITE = {
    **TINY,
    "model_type": "granitemoehybrid",
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 24,
    "shared_intermediate_size": 80,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 16,
    "mamba_d_head": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.25,
}

VARIANTS = {
    "qwen3.5": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": {**_DELTA_NET, "model_type": "qwen3_5_text", "rope_parameters": _MROPE},
        "vision_config": _VISION,
    },
    "qwen3.5 text with biases and tied embeddings": {
        **_DELTA_NET,
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_conv_kernel_dim": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {
            **_MROPE,
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            **_DELTA_NET,
            **_QWEN_EXPERTS,
            "model_type": "qwen3_5_moe_text",
            "rope_parameters": _MROPE,
        },
        "vision_config": _VISION,
    },
    "qwen3-next": {
        **_DELTA_NET,
        **_QWEN_EXPERTS,
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "full_attention_interval": 3,
        "rope_theta": 1e5,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "nemotron-h": {**_NEMOTRON, "num_hidden_layers": 5, "hybrid_override_pattern": "M-M*-"},
    "nemotron 3": {
        **_NEMOTRON,
        **_NEMOTRON_EXPERTS,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "MEM*E",
    },
    "nemotron 3 with latent experts and biases": {
        **_NEMOTRON,
        **_NEMOTRON_EXPERTS,
        "num_hidden_layers": 5,
        "layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"],
        "moe_latent_size": 32,
        "n_group": 2,
        "n_groups": 4,
        "mlp_bias": True,
        "use_bias": True,
        "use_conv_bias": False,
    },
    "granite 4": {**_GRANITE, "tie_word_embeddings": True},
    "granite 4 with experts": {**_GRANITE, "num_local_experts": 8, "num_experts_per_tok": 3},
    "granite 4 with only attention": {
        **_GRANITE,
        "num_hidden_layers": 2,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "rope_theta": 1e5,
    },
    "granite 4 without attention": {
        **_GRANITE,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "mamba"],
        "mamba_proj_bias": True,
        "time_step_limit": [0.1, 0.6],
        "use_cache": False,  # transformers' own cache needs an attention layer
    },
}
