"""Builds a model without weights, as a node would, and reads off the memory of its weights and cache."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from kvrelay.tools.model_operations import declare_fp8_cache, mtp_head_sizes
from kvrelay_common.cache_sizes import CacheSizes
from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.base import Model
from node_runtime.models.checkpoint import DummyCheckpoint
from node_runtime.models.kernels import Kernels
from node_runtime.models.kv_scales import scaled_layers
from node_runtime.models.loader import WeightLoader
from node_runtime.models.registry import FusedArchitecture
from node_runtime.models.shard import Shard
from node_runtime.models.transformers.architecture import TransformersArchitecture
from node_runtime.models.transformers.loading import trial_without_weights
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_loader import LoadedModel
from node_runtime.worker.speculation.loading import expects_mtp_head

Architecture = FusedArchitecture | TransformersArchitecture

_META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class Cache:
    """One rank's pool. Its figures include the padding of the pool's blocks."""

    sizes: CacheSizes
    block_bytes: int

    @property
    def token_bytes(self) -> int:
        return self.sizes.full_groups * self.block_bytes // self.sizes.block_size

    @property
    def sequence_bytes(self) -> int:
        """What does not grow with a sequence once it has filled its windows: those, and its states."""
        windows = sum(map(self.sizes.table_length, self.sizes.windows))
        return (windows + self.sizes.state_blocks) * self.block_bytes


@dataclass(frozen=True, slots=True)
class RankSizes:
    weight_bytes: int
    cache: Cache | None  # None for a generic model that cannot be tried without its weights
    mtp_bytes: int = 0  # of the weights, those of an MTP head


def rank_sizes(architecture: Architecture, engine: EngineSettings, dtype: str) -> RankSizes:
    """Raises StartupError for whatever a node would find while it built the model."""
    model: Model | None
    whole, mtp_bytes = None, 0
    mtp_caches: list[CacheLayer] = []
    if isinstance(architecture, FusedArchitecture):
        shard = Shard.in_layout(architecture.config, engine.layout, engine.rank)
        fused = architecture.family(architecture.config, shard)
        model = stage = fused.for_stage(max_tokens=0)
        whole = None if stage is fused else fused
        if engine.kv_cache_dtype == "fp8":
            scaled_layers(fused)
        quantization = architecture.quantization(engine.quantization)
        loader = WeightLoader(_no_checkpoint(), Kernels(), getattr(torch, dtype), _META, quantization)
        if expects_mtp_head(architecture, engine):
            mtp_bytes, mtp_caches = mtp_head_sizes(fused, loader)
        weight_bytes = stage.weight_bytes(loader) + mtp_bytes
    else:
        model = trial_without_weights(architecture, getattr(torch, dtype))
        weight_bytes = architecture.parameters * getattr(torch, dtype).itemsize
    if model is None:
        return RankSizes(weight_bytes, None)
    if engine.kv_cache_dtype == "fp8":
        declare_fp8_cache((*(whole or model).cache_layers, *mtp_caches))
    loaded = LoadedModel(model, "", weight_bytes, dtype, whole=whole, drafter_caches=mtp_caches)
    plan, _ = loaded.describe_cache(engine.block_size, "")
    return RankSizes(
        weight_bytes, Cache(CacheSizes(plan.groups, engine.block_size), plan.block_bytes), mtp_bytes
    )


@functools.cache
def _no_checkpoint() -> DummyCheckpoint:
    return DummyCheckpoint(_META)
