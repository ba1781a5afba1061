"""Tiny configurations of the families whose layers have windows, spelt as the published files spell them."""

from tests.support.saved_models import TINY

WINDOW = 24
_SLIDING, _FULL = "sliding_attention", "full_attention"

_GPT_OSS = TINY | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_hidden_layers": 4,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 0.8,  # low enough to clamp many features
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}

_GEMMA = TINY | {"head_dim": 16, "sliding_window": WINDOW, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 12,
    "rope_local_base_freq": 100.0,
    "rope_theta": 1e5,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}

VARIANTS = {
    "gpt_oss": _GPT_OSS,
    "gemma3": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": _GEMMA3,
        "vision_config": _VISION | {"image_size": 32, "patch_size": 16},
        "mm_tokens_per_image": 4,
    },
    "gemma4": _GEMMA4 | {"architectures": ["Gemma4ForCausalLM"]},
    # Its pages are of two sizes.
    "gemma4_moe": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
        | {"num_key_value_heads": 4},
        "vision_config": _GEMMA4_VISION,
    },
    # The small models: an embedding a layer, and layers that share keys and values.
    "gemma4_shared_kv": _GEMMA4
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": TINY["vocab_size"],
    },
}
