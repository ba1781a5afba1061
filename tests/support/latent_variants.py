"""Tiny models with latent or sparse attention or sigmoid routing, and multimodal ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tests.support.saved_models import TINY, saved_model

INDEX_TOP_K = 24

_EXPERTS = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
# No two sizes are equal, so that none can stand in for another.
_LATENT = {
    **TINY,
    **_EXPERTS,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
# With few heads, many positions would tie at a score of zero, and any choice among them would be right.
_SPARSE = {**_LATENT, "index_n_heads": 24, "index_head_dim": 16, "index_topk": INDEX_TOP_K}


def _yarn(**more: float) -> dict[str, Any]:
    return {"rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, **more}}


def _named(model_type: str, architecture: str, config: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {**config, "model_type": model_type, "architectures": [architecture], **changes}


_DEEPSEEK_V3 = _named(
    "deepseek_v3", "DeepseekV3ForCausalLM", _LATENT, **_GROUPS, **_yarn(mscale=1.0, mscale_all_dim=1.0)
)
_KIMI_TEXT = {
    **_DEEPSEEK_V3,
    **_EXPERTS,
    **_yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0),
    "model_type": "kimi_k2",
    "rope_theta": 50000.0,
    "routed_scaling_factor": 2.827,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2} | {
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_QWEN_TEXT = {
    **TINY,
    "head_dim": 16,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

VARIANTS: dict[str, dict[str, Any]] = {
    "deepseek v2 lite": _named(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        _LATENT,
        q_lora_rank=None,
        n_shared_experts=2,
        **_yarn(mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek v2": _named(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        _LATENT,
        topk_method="group_limited_greedy",
        routed_scaling_factor=4.0,
        attention_bias=True,
        mlp_bias=True,
        **_GROUPS,
    ),
    "deepseek v3": _DEEPSEEK_V3,
    "deepseek v3.2": _named(
        "deepseek_v32", "DeepseekV32ForCausalLM", _SPARSE, **_GROUPS, **_yarn(mscale=1.0, mscale_all_dim=0.5)
    ),
    "glm-4.5": _named(
        "glm4_moe", "Glm4MoeForCausalLM", TINY | _EXPERTS, head_dim=24, attention_bias=True, use_qk_norm=True
    ),
    "glm-4.7-flash": _named(
        "glm4_moe_lite", "Glm4MoeLiteForCausalLM", _LATENT, rope_interleave=False, rms_norm_eps=1e-2
    ),
    "glm-5.2": _named(
        "glm_moe_dsa",
        "GlmMoeDsaForCausalLM",
        _SPARSE,
        num_hidden_layers=4,
        indexer_types=["full", "shared", "full", "shared"],
        mlp_layer_types=["dense", "sparse", "dense", "sparse"],
    ),
    "minimax m2": _named(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        TINY,
        head_dim=16,
        rotary_dim=8,
        intermediate_size=32,
        num_local_experts=8,
        num_experts_per_tok=3,
    ),
    "kimi k2.5": _named(
        "kimi_k25",
        "Kimi_K25ForConditionalGeneration",
        {"text_config": _KIMI_TEXT, "vision_config": _VISION},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    ),
    "qwen3-vl": _named(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        {"text_config": _QWEN_TEXT | {"tie_word_embeddings": True}, "vision_config": _QWEN_VISION},
        tie_word_embeddings=True,
    ),
    "qwen3-vl-moe": _named(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": _QWEN_TEXT
            | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        },
        vision_config=_QWEN_VISION,
    ),
    "mistral small 3": _named(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        {"text_config": TINY | {"model_type": "mistral", "head_dim": 16, "sliding_window": None}},
        vision_config=_VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
        tie_word_embeddings=False,
    ),
}


def latent_variant(name: str) -> Path:
    # transformers gives Kimi's text layers the name that the published checkpoint has only for its vision's.
    renames = {r"^language_model\.model\.blocks": "language_model.model.layers"} if "kimi" in name else None
    return saved_model(VARIANTS[name], renames)
