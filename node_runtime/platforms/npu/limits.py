"""The models that an NPU refuses. It imports no torch_npu, so that any machine can ask."""

from __future__ import annotations

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig

_LARGEST_GROUP = 64


def check_npu_model(config: ModelConfig) -> None:
    if config.moe:
        raise StartupError(
            "mixtures of experts (Mixtral, Qwen3-MoE) do not run on an NPU. Use --device cuda or cpu."
        )
    group, size = config.query_heads // config.kv_heads, config.head_dim
    if group > _LARGEST_GROUP or not (size in (64, 128) or (group > 1 and size % 16 == 0 and size <= 256)):
        raise StartupError(
            f"an NPU cannot attend with heads of {size} in groups of {group}. It takes heads of 64 or 128, "
            f"or multiples of 16 up to 256 in groups of 2 to {_LARGEST_GROUP}. Use another model or device."
        )
