"""Loads a rank's model onto its device, and describes the KV cache that its layers declare."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import FP8_DTYPE, FP8_LAYOUT_VERSION, LAYOUT_VERSION
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.distributed.group import RankGroup
from node_runtime.kv_cache.groups import PoolPlan, plan_pool, plan_stages
from node_runtime.kv_cache.spec import (
    AttentionSpec,
    CacheLayer,
    CacheSpec,
    FullAttentionSpec,
    SlidingWindowSpec,
)
from node_runtime.kv_cache.wire_layout import add_groups
from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import HEAD, Checkpoint, model_fingerprint, open_checkpoint, report_unused
from node_runtime.models.config import ModelConfig
from node_runtime.models.kv_scales import read_kv_scales, set_kv_scales
from node_runtime.models.loader import WeightLoader
from node_runtime.models.lora_slots import LoraSlots
from node_runtime.models.quantization.saved import QuantizedCheckpoint
from node_runtime.models.registry import FusedArchitecture
from node_runtime.models.shard import Shard
from node_runtime.models.transformers.architecture import TransformersArchitecture
from node_runtime.models.transformers.loading import generic_fingerprint, load_generic
from node_runtime.platforms.base import Device
from node_runtime.settings import EngineSettings
from node_runtime.worker.limits import check_weights_fit

logger = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class LoadedModel:
    model: Model
    fingerprint: str
    weight_bytes: int
    compute_dtype: str
    quantization: str | None = None
    kv_scales: torch.Tensor | None = None  # of the heads of all ranks
    whole: CausalLM | None = None  # with the layers of all pipeline stages, if there are several
    drafter_caches: Sequence[CacheLayer] = ()

    def use_fp8_kv(self, scales: torch.Tensor) -> None:
        self.kv_scales = scales
        set_kv_scales(self.whole or self.model, scales.to(self.model.embeddings.device))

    def describe_cache(self, block_size: int, page_order: str) -> tuple[PoolPlan, KvLayout]:
        """The groups that the layers declare, and the layout that tells other nodes about them."""
        config, shard = self.model.config, self.model.shard
        caches = self._caches()
        pages = (spec for _, spec in caches if isinstance(spec, AttentionSpec))
        dtype = self.compute_dtype if self.kv_scales is None else FP8_DTYPE
        spec = next(pages, FullAttentionSpec(len(shard.kv_heads), config.head_dim, dtype))
        layout = KvLayout(
            version=LAYOUT_VERSION,
            model_fingerprint=self.fingerprint,
            layers=len((self.whole or self.model).cache_layers) + len(self.drafter_caches),
            kv_heads=config.kv_heads,
            head_dim=spec.head_dim,
            dtype=spec.dtype,
            block_size=block_size,
            rank=shard.rank,
            width=shard.tp_size,
            first_head=shard.kv_heads.start,
            head_count=spec.kv_heads,
            page_order=page_order,
        )
        if self.quantization:
            layout.version, layout.quantization = FP8_LAYOUT_VERSION, self.quantization
        if self.kv_scales is not None:
            layout.version, layout.compute_dtype = FP8_LAYOUT_VERSION, self.compute_dtype
            layout.kv_scales = self.kv_scales.numpy().astype("<f4").tobytes()
        plan = plan_pool(caches, block_size)
        if whole := self.whole:
            stages = [{each.index for each in whole.cache_layers_of(layers)} for layers in shard.stages]
            plan, layout.is_stage = plan_stages(plan, stages)[shard.stage], True
        add_groups(layout, plan)
        return plan, layout

    def describe_node_cache(self, plan: PoolPlan, layout: KvLayout) -> KvLayout:
        """Takes the results of `describe_cache`. Returns a layout that has the layers of all stages."""
        if not self.whole:
            return layout
        described = copy.copy(layout)
        for name in ("is_stage", "groups", "planes", "page_bytes"):
            described.ClearField(name)
        add_groups(described, plan_pool(self._caches(), plan.block_size))
        for group, own in zip(described.groups, plan.groups, strict=False):
            group.state_blocks = own.state_blocks
        return described

    def _caches(self) -> list[tuple[int, CacheSpec]]:
        # A drafter may lag behind the model, so it keeps the tokens behind its window too.
        owners = (
            ((self.whole or self.model).cache_layers, self.model.config.max_positions),
            (self.drafter_caches, 0),
        )
        return [
            (layer.index, _as_kept(spec, positions))
            for layers, positions in owners
            for layer in layers
            for spec in layer.cache_specs(self.compute_dtype)
        ]


def _as_kept(spec: CacheSpec, positions: int) -> CacheSpec:
    """A window that no sequence outgrows needs no group of its own."""
    if not isinstance(spec, SlidingWindowSpec) or spec.window < positions:
        return spec
    return FullAttentionSpec(
        spec.kv_heads, spec.head_dim, spec.dtype, first_head=spec.first_head, total_heads=spec.total_heads
    )


def open_weights(architecture: FusedArchitecture, load_format: str, device: torch.device) -> Checkpoint:
    saved = architecture.saved_quantization
    reader = functools.partial(QuantizedCheckpoint, config=saved) if saved else None
    return open_checkpoint(architecture.folder, load_format, device, reader)


def load_fused(
    architecture: FusedArchitecture,
    settings: EngineSettings,
    device: Device,
    positions: int,
    ranks: RankGroup | None,
    progress: Callable[[str], None],
    lora: LoraSlots | None = None,
) -> LoadedModel:
    folder, config = architecture.folder, architecture.config
    dtype, quantization = (
        _compute_dtype(config, settings, device),
        architecture.quantization(settings.quantization),
    )
    shard = Shard.in_layout(config, settings.layout, settings.rank)
    checkpoint = open_weights(architecture, settings.load_format, device.torch_device)
    all_reduce = ranks.all_reduce if ranks and ranks.divides_layers else None
    loader = WeightLoader(
        checkpoint, device.kernels, getattr(torch, dtype), device.torch_device, quantization, all_reduce
    )
    loader.lora = lora
    if ranks and ranks.exchanges_tokens:
        loader.token_exchange = ranks
    with checkpoint.hashing():
        if config.tied_embeddings and not checkpoint.tie_head():
            logger.info("%s differs from the embeddings, so they are not tied, as in transformers", HEAD)
            config = dataclasses.replace(config, tied_embeddings=False)
        whole = architecture.family(config, shard)
        model = whole.for_stage(settings.max_num_batched_tokens or 0)
        kv_scales = None
        if settings.kv_cache_dtype == "fp8":  # first, so that its temporary tensors do not add to the peak
            kv_scales = read_kv_scales(whole, checkpoint, device.torch_device)
        check_weights_fit(device, size := model.weight_bytes(loader))
        model.load(loader, positions, progress)
        fingerprint = model_fingerprint(config, checkpoint)
    if not settings.rank and shard.reads_every_tensor:
        report_unused(folder, checkpoint.unread())
    if ranks:
        _check_ranks_agree(ranks, fingerprint, folder)
    loaded = LoadedModel(model, fingerprint, size, dtype, quantization.name if quantization else None)
    loaded.whole = None if model is whole else whole
    if kv_scales is not None:
        loaded.use_fp8_kv(kv_scales)
    return loaded


def load_transformers(
    architecture: TransformersArchitecture,
    settings: EngineSettings,
    device: Device,
    progress: Callable[[str], None],
) -> LoadedModel:
    """Its KV is not in FP8 yet, whatever the settings say, because the self-check must come first."""
    dtype = _compute_dtype(architecture.config, settings, device)
    checkpoint = open_checkpoint(architecture.folder, settings.load_format, device.torch_device)
    check_weights_fit(device, size := architecture.parameters * getattr(torch, dtype).itemsize)
    progress("loading weights")
    with checkpoint.hashing():
        model = load_generic(architecture, checkpoint, getattr(torch, dtype), device.torch_device)
        return LoadedModel(model, generic_fingerprint(architecture, checkpoint), size, dtype)


def _compute_dtype(config: ModelConfig, settings: EngineSettings, device: Device) -> str:
    return device.default_dtype(config.saved_dtype) if settings.dtype == "auto" else settings.dtype


def _check_ranks_agree(ranks: RankGroup, fingerprint: str, folder: Path) -> None:
    """Each rank reads the files for itself, and they may have been replaced in between."""
    number = zlib.crc32(fingerprint.encode())
    if sum(ranks.least_in_node(number, -number)):  # the least and the greatest differ
        raise StartupError(
            f"the node's ranks loaded different weights from {folder}. Give them the same files, and start "
            "the node again."
        )
