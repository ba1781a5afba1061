"""The scales of an FP8 KV pool. They follow from the checkpoint alone, so every node and rank agrees."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.kv_cache.spec import IndexerSpec, StateSpec
from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from node_runtime.models.latent_config import LatentLayer
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.latent_attention import LatentAttention
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.quantization.fp8 import FP8_MAX, MIN_AMAX, saved_scales
from node_runtime.models.shard import MatrixPart

# Where quantisers have put the scale of keys ("k") or values ("v"), under a layer's attention.
_SAVED_NAMES = ("{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


def scaled_layers(model: CausalLM) -> list[tuple[RMSNorm, SelfAttention | LatentAttention]]:
    """The layers that write KV, each with the norm before it. It refuses a model whose KV cannot be FP8."""
    # A subclass may compute its keys and values in a way that the bounds do not cover.
    layers = [(each.attention_norm, each.attention) for each in model.layers]
    plain: list[tuple[RMSNorm, SelfAttention | LatentAttention]] = [
        (norm, each)
        for norm, each in layers
        if type(each) is LatentAttention or (type(each) is SelfAttention and not each.layer.shares_kv)
    ]
    specs = [spec for layer in model.cache_layers for spec in layer.cache_specs("float32")]
    if not plain or len(plain) != sum(not isinstance(spec, StateSpec | IndexerSpec) for spec in specs):
        raise StartupError(
            f"--kv-cache-dtype fp8 is not supported for {model.config.model_type}, whose layers do not cache "
            "plain keys and values. Leave it out."
        )
    return plain


def read_kv_scales(model: CausalLM, checkpoint: Checkpoint, device: torch.device) -> Tensor:
    """Returns float32 on the host: [layer that writes KV, key or value, KV head].

    It has the heads of all ranks. A layer that has fewer than the others is padded with ones. Latent
    attention has one head, whose key is the rotated part of its vector and whose value is the latent.
    """
    plain = scaled_layers(model)

    def scales(norm: RMSNorm, attention: SelfAttention, kind: str) -> Tensor:
        kv_heads = attention.layer.total_heads
        if isinstance(checkpoint, SafetensorsCheckpoint):
            for name in (f"{attention.name}.{pattern.format(kind)}" for pattern in _SAVED_NAMES):
                if name in checkpoint and (saved := saved_scales(checkpoint, name, kv_heads)).all():
                    return saved
        return _fitting(_bounds(norm, attention, kind, kv_heads, checkpoint, device))

    by_layer = [
        _fitting(_latent_bounds(norm, attention, checkpoint, device))
        if isinstance(attention, LatentAttention)
        else torch.stack([scales(norm, attention, kind) for kind in "kv"])
        for norm, attention in plain
    ]
    result = torch.ones(len(plain), 2, max(each.shape[1] for each in by_layer))
    for padded, own in zip(result, by_layer, strict=True):
        padded[:, : own.shape[1]] = own
    return result


def set_kv_scales(model: Model, scales: Tensor) -> None:
    """Gives each layer the scales of this rank's heads, after which it stores its KV in FP8.

    `scales` must be on the model's device.
    """
    writers = [layer.index for layer in model.attention_layers if not layer.shares_kv]
    latents = [layer for layer in model.cache_layers if isinstance(layer, LatentLayer)]
    indices = sorted(writers + [layer.index for layer in latents])
    by_index = dict(zip(indices, scales, strict=True))
    for latent in latents:
        latent.kv_scales = by_index[latent.index][:, :1].clone(memory_format=torch.contiguous_format)
    for layer in model.attention_layers:
        own = by_index[layer.index][:, layer.first_head : layer.first_head + layer.kv_heads]
        layer.kv_scales = own.clone(memory_format=torch.contiguous_format)


def _fitting(bounds: Tensor) -> Tensor:
    """Devices round a bound differently, but still arrive at the same power of two."""
    return (bounds.cpu().nan_to_num(FP8_MAX).clamp(min=MIN_AMAX) / FP8_MAX).log2().ceil().exp2().float()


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
    read = functools.partial(_read, checkpoint, device)
    if kind == "k" and attention.qk_norm_parts:
        name, head_dim, _ = attention.qk_norm_parts[1]
        return (read(name, head_dim).add_(norm.offset).abs().max().double() * head_dim**0.5).expand(kv_heads)
    if kind == "v" and attention.layer.value_norm:
        return torch.full((kv_heads,), attention.layer.head_dim**0.5, dtype=torch.float64)
    projection = next(part for part in attention.qkv_proj.parts if part.name.endswith(f".{kind}_proj.weight"))
    bounds = _output_bounds(norm, projection, attention.qkv_proj.has_bias, checkpoint, device)
    return bounds.view(kv_heads, -1).amax(1)


def _latent_bounds(
    norm: RMSNorm, attention: LatentAttention, checkpoint: Checkpoint, device: torch.device
) -> Tensor:
    """The same for the rotated key and for the latent, as [2, 1]."""
    rank, down = attention.layer.config.kv_rank, attention.down_proj
    key = _output_bounds(norm, down.parts[0], down.has_bias, checkpoint, device)[rank:].max()
    latent = _read(checkpoint, device, attention.kv_norm_part.name, rank).abs().max().double() * rank**0.5
    return torch.stack((key, latent))[:, None]


def _output_bounds(
    norm: RMSNorm, projection: MatrixPart, has_bias: bool, checkpoint: Checkpoint, device: torch.device
) -> Tensor:
    """The bound of each output of a projection that follows a norm."""
    read = functools.partial(_read, checkpoint, device)
    outputs, hidden = projection.shape
    rows = read(projection.name, outputs, hidden).mul_(read(norm.part.name, hidden).add_(norm.offset))
    bounds = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) * hidden**0.5
    if has_bias:
        bounds += read(projection.bias.name, outputs).abs()
    return bounds


def _read(checkpoint: Checkpoint, device: torch.device, name: str, *shape: int) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device=device)
    checkpoint.read_into(tensor, name, shape, (slice(None),))
    return tensor
