"""Brings a rank's model to its device, by the fused path or the generic one, and describes its KV."""

from __future__ import annotations

import dataclasses
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import LAYOUT_VERSION
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.distributed.group import RankGroup
from node_runtime.models.checkpoint import HEAD, model_fingerprint, open_checkpoint, report_unused
from node_runtime.models.config import ModelConfig
from node_runtime.models.decoder import Model
from node_runtime.models.loading import DecoderLoader, weight_bytes
from node_runtime.models.shard import Shard
from node_runtime.models.transformers.architecture import Architecture
from node_runtime.models.transformers.loading import generic_fingerprint, load_generic
from node_runtime.platforms.base import Device
from node_runtime.settings import EngineSettings
from node_runtime.worker.limits import check_weights_fit
from node_runtime.worker.precision import Precision

logger = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    decoder: Model
    layout: KvLayout
    weight_bytes: int


class ModelLoader:
    def __init__(
        self, settings: EngineSettings, device: Device, config: ModelConfig, progress: Callable[[str], None]
    ) -> None:
        self._settings, self._device, self._config, self._progress = settings, device, config, progress
        name = device.default_dtype(config.saved_dtype) if settings.dtype == "auto" else settings.dtype
        self._dtype: torch.dtype = getattr(torch, name)

    def fused(self, folder: Path, positions: int, ranks: RankGroup | None) -> LoadedModel:
        settings, device, config, dtype = self._settings, self._device, self._config, self._dtype
        shard = Shard.of(config, settings.rank, settings.tensor_parallel_size)
        precision = Precision(folder, settings, config, device)
        checkpoint, fp8 = precision.checkpoint, precision.fp8_loader
        with checkpoint.hashing():
            if config.tied_embeddings and not checkpoint.tie_head():
                logger.info("%s differs from the embeddings, so they are not tied, as in transformers", HEAD)
                config = dataclasses.replace(config, tied_embeddings=False)
            check_weights_fit(device, weight_bytes(config, shard, dtype, fp8 is not None))
            loader = DecoderLoader(config, shard, checkpoint, device.kernels, dtype, device.torch_device, fp8)
            decoder = loader.load(positions, self._progress)
            fingerprint = model_fingerprint(config, checkpoint)
        if shard.rank == 0:  # the others skip some biases
            report_unused(folder, checkpoint.unread())
        if ranks:
            _check_ranks_agree(ranks, fingerprint, folder)
            decoder.join_ranks(ranks.all_reduce)
        layout = self._layout(decoder, fingerprint)
        precision.apply(decoder, layout)
        return LoadedModel(decoder, layout, weight_bytes(config, shard, dtype) - precision.bytes_saved(dtype))

    def generic(self, architecture: Architecture) -> LoadedModel:
        device = self._device.torch_device
        checkpoint = open_checkpoint(architecture.folder, self._settings.load_format, device)
        size = architecture.parameters * self._dtype.itemsize
        check_weights_fit(self._device, size)
        self._progress("loading weights")
        with checkpoint.hashing():
            decoder = load_generic(architecture, checkpoint, self._dtype, device)
            layout = self._layout(decoder, generic_fingerprint(architecture, checkpoint))
        return LoadedModel(decoder, layout, size)

    def _layout(self, decoder: Model, fingerprint: str) -> KvLayout:
        config, shard = decoder.config, decoder.shard
        return KvLayout(
            version=LAYOUT_VERSION,
            model_fingerprint=fingerprint,
            layers=config.layers,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            dtype=str(self._dtype).removeprefix("torch."),
            block_size=self._settings.block_size,
            rank=shard.rank,
            width=shard.width,
            first_head=shard.kv_heads.start,
            head_count=len(shard.kv_heads),
            page_order=self._device.page_order,
        )


def _check_ranks_agree(ranks: RankGroup, fingerprint: str, folder: Path) -> None:
    """Each rank reads the files for itself, and they may have been replaced in between."""
    number = zlib.crc32(fingerprint.encode()) >> 1  # ranks exchange int32
    if ranks.all_reduce_min(number) != -ranks.all_reduce_min(-number):
        raise StartupError(
            f"the node's ranks loaded different weights from {folder}. Give them the same files, and start "
            "the node again."
        )
