"""The sizes of fused models for which a kind of device has no kernels. It needs neither weights nor torch."""

from __future__ import annotations

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig
from node_runtime.models.hybrid_config import recurrent_config
from node_runtime.models.latent_config import LatentConfig


def check_device(config: ModelConfig, device: str) -> None:
    """`device` is such as "cuda:1". The CPU and the NPU run everything, in plain torch if need be."""
    if device.partition(":")[0] == "cuda" and (feature := _beyond_cuda(config)):
        raise StartupError(
            f"--device cuda has no kernels for what {config.model_type} has: {feature}. Use --device cpu."
        )


def _beyond_cuda(config: ModelConfig) -> str | None:
    """Larger tiles would not fit a multiprocessor."""
    if (sizes := recurrent_config(config)) and (sizes.key_dim > 256 or sizes.conv_width > 16):
        return "recurrent keys of over 256 features, or a convolution of over 16 tokens"
    if isinstance(config, LatentConfig):
        widest = max(config.nope_dim + config.head_dim, config.value_dim)
        if config.kv_rank > 512 or widest > 256:
            return "a latent of over 512 features, or heads of over 256"
    return None
