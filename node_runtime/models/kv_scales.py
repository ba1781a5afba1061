"""The scales of an FP8 KV pool. They follow from the checkpoint alone, so every node and rank agrees."""

from __future__ import annotations

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.quantization.fp8 import FP8_MAX, MIN_AMAX, saved_scales

# Where quantisers have put the scale of keys ("k") or values ("v"), under a layer's attention.
_SAVED_NAMES = ("{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


def read_kv_scales(model: CausalLM, checkpoint: Checkpoint, device: torch.device) -> Tensor:
    """Returns float32 on the host: [layer, key or value, KV head], with the heads of all ranks."""
    kv_heads = model.config.kv_heads
    # A subclass may compute its keys and values in a way that the bounds do not cover.
    layers = [(each.attention_norm, each.attention) for each in model.layers]
    plain = [(norm, attention) for norm, attention in layers if type(attention) is SelfAttention]
    if len(plain) != len(model.cache_layers):
        raise StartupError(
            f"--kv-cache-dtype fp8 is not supported for {model.config.model_type}, whose layers cache more "
            "than plain keys and values. Leave it out."
        )

    def scales(norm: RMSNorm, attention: SelfAttention, kind: str) -> Tensor:
        if isinstance(checkpoint, SafetensorsCheckpoint):
            for name in (f"{attention.name}.{pattern.format(kind)}" for pattern in _SAVED_NAMES):
                if name in checkpoint and (saved := saved_scales(checkpoint, name, kv_heads)).all():
                    return saved
        bounds = _bounds(norm, attention, kind, kv_heads, checkpoint, device).cpu().nan_to_num(FP8_MAX)
        # Devices round the bound differently, but still arrive at the same power of two.
        return (bounds.clamp(min=MIN_AMAX) / FP8_MAX).log2().ceil().exp2().float()

    return torch.stack([torch.stack([scales(*layer, kind) for kind in "kv"]) for layer in plain])


def set_kv_scales(model: Model, scales: Tensor) -> None:
    """Gives each layer the scales of this rank's heads, after which it stores its KV in FP8."""
    heads = model.shard.kv_heads
    own = scales[..., heads.start : heads.stop].to(model.embeddings.device)
    for layer in model.attention_layers:
        layer.kv_scales = own[layer.index].clone()


def _bounds(
    norm: RMSNorm,
    attention: SelfAttention,
    kind: str,
    kv_heads: int,
    checkpoint: Checkpoint,
    device: torch.device,
) -> Tensor:
    """For each head, the largest number that any token can give, before rope.

    A normed vector of n features is at most sqrt(n) long. Real numbers are far below the bound, which
    costs nothing: FP8 keeps its relative precision down to 1/28,672 of its largest number.
    """

    def read(name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32, device=device)
        checkpoint.read_into(tensor, name, shape, (slice(None),))
        return tensor

    if kind == "k" and attention.qk_norm_parts:
        name, head_dim, _ = attention.qk_norm_parts[1]
        return (read(name, head_dim).add_(norm.offset).abs().max().double() * head_dim**0.5).expand(kv_heads)
    projection = next(part for part in attention.qkv_proj.parts if part.name.endswith(f".{kind}_proj.weight"))
    outputs, hidden = projection.shape
    rows = read(projection.name, outputs, hidden).mul_(read(norm.part.name, hidden).add_(norm.offset))
    bounds = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) * hidden**0.5
    if attention.qkv_proj.has_bias:
        bounds += read(projection.bias.name, outputs).abs()
    return bounds.view(kv_heads, -1).amax(1)
