"""Which of a fused model's features each kind of device runs. It needs neither weights nor torch."""

from __future__ import annotations

from enum import Enum

from node_runtime.kv_cache.spec import IndexerSpec, LatentSpec, StateSpec
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.hybrid_config import recurrent_config
from node_runtime.models.layers.attention import SelfAttention


class Feature(Enum):
    """What a model may have beyond Llama's layers. Each value continues the words "the model has"."""

    LATENT = "latent attention"
    SPARSE = "sparse attention"
    RECURRENT = "recurrent layers"
    WIDE_RECURRENT = "recurrent keys of over 256 features, or a convolution of over 16 tokens"
    SINKS = "attention sinks"
    VALUE_NORM = "normed values"
    SHARED_KV = "layers that share keys and values"
    PARTIAL_ROPE = "partial rope"
    OWN_ROPE = "rope that differs by layer"
    NO_ROPE = "attention without rope"
    OWN_SCALE = "an attention scale of its own"
    UNEQUAL_HEADS = "heads that differ by layer"
    NORM_OFFSET = "norms that add one to their weights"


# By the kind of device. The CPU and the NPU run everything.
_SUPPORTED = {
    "cuda": {
        Feature.NO_ROPE,
        Feature.OWN_SCALE,
        Feature.NORM_OFFSET,
        Feature.PARTIAL_ROPE,
        Feature.SINKS,
        Feature.VALUE_NORM,
        Feature.SHARED_KV,
        Feature.OWN_ROPE,
        Feature.UNEQUAL_HEADS,
        Feature.RECURRENT,
    },
}
_CACHE_FEATURES = {LatentSpec: Feature.LATENT, IndexerSpec: Feature.SPARSE, StateSpec: Feature.RECURRENT}


def features(model: CausalLM) -> set[Feature]:
    specs = {type(spec) for layer in model.cache_layers for spec in layer.cache_specs("float32")}
    found = {feature for spec, feature in _CACHE_FEATURES.items() if spec in specs}
    attentions = [each for layer in model.layers for each in layer.walk() if isinstance(each, SelfAttention)]
    config, layers = model.config, model.attention_layers
    sizes = recurrent_config(config)
    present = {
        Feature.WIDE_RECURRENT: bool(sizes and (sizes.key_dim > 256 or sizes.conv_width > 16)),
        Feature.SINKS: any(each.sinks_part for each in attentions),
        Feature.VALUE_NORM: any(each.value_norm for each in layers),
        Feature.SHARED_KV: any(each.shares_kv for each in layers),
        Feature.PARTIAL_ROPE: config.rope.share != 1,
        Feature.OWN_ROPE: any(each.own_rope not in (None, config.rope) for each in attentions),
        Feature.NO_ROPE: not all(each.rotates for each in layers),
        Feature.OWN_SCALE: any(each.scale is not None for each in layers),
        Feature.UNEQUAL_HEADS: len({(each.kv_heads, each.head_dim) for each in layers}) > 1,
        Feature.NORM_OFFSET: bool(config.norm_offset),
    }
    return found | {feature for feature, is_present in present.items() if is_present}


def device_obstacle(model: CausalLM, device: str) -> str | None:
    """Why the model cannot run on a device such as "cuda:1", if it cannot."""
    kind = device.partition(":")[0]
    if kind not in _SUPPORTED or not (missing := features(model) - _SUPPORTED[kind]):
        return None
    names = "; ".join(feature.value for feature in Feature if feature in missing)
    return f"--device {kind} has no kernels for what {model.config.model_type} has: {names}"
