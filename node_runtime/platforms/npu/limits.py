"""The models that an NPU refuses. It imports no torch_npu, so that any machine can ask."""

from __future__ import annotations

import itertools

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig
from node_runtime.models.gemma4 import Gemma4Config
from node_runtime.models.latent_config import LatentConfig

_LARGEST_GROUP = 64
_WIDEST_HEAD = 512


def fits_ragged_layout(group: int, head_dim: int) -> bool:
    """Whether rows of any lengths can attend in one call (TND). Windows and sinks need that."""
    return head_dim in (64, 128) or (group > 1 and head_dim % 16 == 0 and head_dim <= 256)


def npu_quantization_obstacle(name: str) -> str | None:
    """The 4-bit formats are kept as bytes, and widened by plain operators."""
    return "an NPU has no FP8 dtype" if name.startswith("fp8") else None


def check_npu_model(config: ModelConfig) -> None:
    if obstacle := _latent_obstacle(config) if isinstance(config, LatentConfig) else _heads_obstacle(config):
        raise StartupError(f"an NPU cannot attend with {obstacle}. Use another model or device.")


def _heads_obstacle(config: ModelConfig) -> str | None:
    usual = [(config.kv_heads, config.head_dim)] * config.layers
    heads = config.heads if isinstance(config, Gemma4Config) else usual
    kinds = sorted(set(zip(config.windows, heads, strict=True)))
    for window, (kv_heads, size) in kinds:
        group = config.query_heads // kv_heads
        if group > _LARGEST_GROUP or size % 16 or size > _WIDEST_HEAD:
            return (
                f"heads of {size} in groups of {group}. It takes multiples of 16 up to {_WIDEST_HEAD}, in "
                f"groups of up to {_LARGEST_GROUP}"
            )
        if (window or config.model_type == "gpt_oss") and not fits_ragged_layout(group, size):
            return (
                f"heads of {size} in groups of {group} and a window or sinks. Those need heads of 64 or "
                "128, or of up to 256 in groups of 2 or more"
            )
    widths = sorted(kv_heads * size for _, (kv_heads, size) in kinds)
    if len(dict(kinds)) < len(kinds) or any(
        wider % narrower for narrower, wider in itertools.pairwise(widths)
    ):
        return (
            f"keys of {' and '.join(map(str, widths))} features. Layers of one kind must have equal keys, "
            "and those of another kind a multiple of them"
        )
    return None


def _latent_obstacle(config: LatentConfig) -> str | None:
    if (config.kv_rank, config.head_dim) != (512, 64):
        return (
            f"a latent of {config.kv_rank} and {config.head_dim} rotated features. It takes only 512 and 64"
        )
    widest = max(config.nope_dim + config.head_dim, config.value_dim)
    if config.query_heads > 128 or widest > _WIDEST_HEAD:
        return f"{config.query_heads} latent heads of {widest}. It takes up to 128 of up to {_WIDEST_HEAD}"
    if (indexer := config.indexer) and (
        indexer.heads > 64
        or indexer.head_dim != 128
        or indexer.top_k > 8192
        or (indexer.top_k > 2048 and indexer.top_k % 1024)
    ):
        return (
            f"an indexer whose {indexer.heads} heads of {indexer.head_dim} choose {indexer.top_k} tokens. It "
            "takes up to 64 heads of 128, which choose up to 2,048 tokens or a multiple of 1,024 up to 8,192"
        )
    return None
