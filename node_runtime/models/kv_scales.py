"""The scales of an FP8 pool. They follow from the checkpoint alone, so every node and rank has the same."""

from __future__ import annotations

import torch

from node_runtime.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from node_runtime.models.config import ModelConfig
from node_runtime.models.fp8 import FP8_MAX, MIN_AMAX
from node_runtime.models.fp8_checkpoint import saved_scales

# Where quantisers have put the scale of keys ("k") or values ("v"), under a layer's attention.
_SAVED_NAMES = ("{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


def kv_scales(config: ModelConfig, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
    """float32 on the host: [layer, key or value, KV head], with all of the model's heads."""

    def scales(layer: str, kind: str) -> torch.Tensor:
        if isinstance(checkpoint, SafetensorsCheckpoint):
            for name in (f"{layer}.self_attn.{pattern.format(kind)}" for pattern in _SAVED_NAMES):
                if name in checkpoint and (saved := saved_scales(checkpoint, name, config.kv_heads)).all():
                    return saved
        bounds = _bounds(config, checkpoint, device, layer, kind).cpu().nan_to_num(FP8_MAX)
        # A power of two comes out the same wherever the sums behind it were rounded.
        return (bounds.clamp(min=MIN_AMAX) / FP8_MAX).log2().ceil().exp2().float()

    layers = (f"model.layers.{index}" for index in range(config.layers))
    return torch.stack([torch.stack([scales(layer, kind) for kind in "kv"]) for layer in layers])


def _bounds(
    config: ModelConfig, checkpoint: Checkpoint, device: torch.device, layer: str, kind: str
) -> torch.Tensor:
    """For each head, the largest number that any token can give, before it is rotated.

    A normed vector of n features is at most sqrt(n) long. Real numbers are far below the bound, which
    costs nothing: FP8 keeps its relative precision down to 1/28,672 of its largest number.
    """

    def read(name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.float32, device=device)
        checkpoint.read_into(tensor, f"{layer}.{name}", shape, (slice(None),))
        return tensor

    if kind == "k" and config.qk_norm:
        gain = read("self_attn.k_norm.weight", config.head_dim).abs().max().double()
        return (gain * config.head_dim**0.5).expand(config.kv_heads)
    outputs, hidden = config.kv_heads * config.head_dim, config.hidden_size
    rows = read(f"self_attn.{kind}_proj.weight", outputs, hidden).mul_(read("input_layernorm.weight", hidden))
    bounds = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) * hidden**0.5
    if config.qkv_bias:
        bounds += read(f"self_attn.{kind}_proj.bias", outputs).abs()
    return bounds.view(config.kv_heads, -1).amax(1)
