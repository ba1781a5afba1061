"""GLM-5: DeepSeek V3.2's layers. From 5.2 on, most layers reuse the choice of an earlier layer's indexer."""

from __future__ import annotations

import dataclasses

from node_runtime.models.config import ConfigValues, layers_of_type, read_size, require_values
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM
from node_runtime.models.latent_config import LatentConfig, indexer_config


class GlmMoeDsaForCausalLM(DeepseekV3ForCausalLM):
    config_defaults = DeepseekV3ForCausalLM.config_defaults | {
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> LatentConfig:
        require_values(values, rope_interleave=True, indexer_rope_interleave=True)
        indexer = indexer_config(values, _layers_with_indexer(values), interleaved_rope=True)
        return dataclasses.replace(super().read_config(values), indexer=indexer)


def _layers_with_indexer(values: ConfigValues) -> tuple[int, ...]:
    """A list or a pattern names them. Otherwise they are the first few, and then every so many."""
    for key in ("indexer_types", "index_topk_pattern"):
        if kinds := values.get(key):
            return layers_of_type(
                values, key, kinds, *(("F", "S") if isinstance(kinds, str) else ("full", "shared"))
            )
    every, first = max(values["index_topk_freq"], 1), values["index_skip_topk_offset"]
    layers = range(read_size(values, "num_hidden_layers"))
    return tuple(layer for layer in layers if max(layer - first + 1, 0) % every == 0)
