"""DeepSeek V3.2: V3's layers, where each query attends only to the tokens that an indexer chooses."""

from __future__ import annotations

import dataclasses

from node_runtime.models.config import ConfigValues, require_values
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM
from node_runtime.models.latent_config import LatentConfig, indexer_config


class DeepseekV32ForCausalLM(DeepseekV3ForCausalLM):
    config_defaults = DeepseekV3ForCausalLM.config_defaults | {
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> LatentConfig:
        require_values(values, rope_interleave=True, indexer_rope_interleave=False, index_topk_freq=1)
        config = super().read_config(values)
        indexer = indexer_config(values, tuple(range(config.layers)), interleaved_rope=False)
        return dataclasses.replace(config, indexer=indexer)
