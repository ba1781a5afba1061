"""Settles what a node keeps in FP8, from its settings, its checkpoint and its device."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import FP8_DTYPE, FP8_LAYOUT_VERSION
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.models.checkpoint import Checkpoint, open_checkpoint
from node_runtime.models.config import ModelConfig
from node_runtime.models.decoder import Decoder
from node_runtime.models.fp8_checkpoint import Fp8Checkpoint
from node_runtime.models.fp8_loading import Fp8Loader
from node_runtime.models.fp8_schemes import declares_fp8
from node_runtime.models.kv_scales import kv_scales
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.platforms.base import Device
from node_runtime.settings import EngineSettings


class Precision:
    def __init__(self, folder: Path, settings: EngineSettings, config: ModelConfig, device: Device) -> None:
        saved_in_fp8 = declares_fp8(folder)
        fp8_weights = saved_in_fp8 or settings.quantization == "fp8"
        fp8_pool = settings.kv_cache_dtype == "fp8"
        if fp8_weights:
            asked = "an FP8 checkpoint" if saved_in_fp8 else "--quantization fp8"
            _require_fp8(device, asked)

        self.checkpoint: Checkpoint
        if saved_in_fp8 and settings.load_format in ("auto", "safetensors"):
            self.checkpoint = Fp8Checkpoint(folder)
        else:
            self.checkpoint = open_checkpoint(folder, settings.load_format, device.torch_device)
        self.fp8_loader = None
        if fp8_weights:
            self.fp8_loader = Fp8Loader(self.checkpoint, device.torch_device, device.pack_fp8)
        self._kv_scales = kv_scales(config, self.checkpoint, device.torch_device) if fp8_pool else None

    def bytes_saved(self, dtype: torch.dtype) -> int:
        """By the weights that have been loaded in FP8 in place of `dtype`."""
        return self.fp8_loader.numbers_loaded * (dtype.itemsize - 1) if self.fp8_loader else 0

    def apply(self, decoder: Decoder, layout: KvLayout) -> None:
        """Amends a loaded decoder, and a layout that was written for the dtype of computation."""
        if self.fp8_loader:
            layout.version, layout.quantization = FP8_LAYOUT_VERSION, "fp8"
        if self._kv_scales is not None:
            use_fp8_pool(decoder, layout, self._kv_scales)


def use_fp8_pool(decoder: Decoder | TransformersModel, layout: KvLayout, scales: torch.Tensor) -> None:
    """The layout gets the scales of all the model's heads, and each layer those of this rank's."""
    layout.version, layout.compute_dtype, layout.dtype = FP8_LAYOUT_VERSION, layout.dtype, FP8_DTYPE
    layout.kv_scales = scales.numpy().astype("<f4").tobytes()
    heads = decoder.shard.kv_heads
    own = scales[..., heads.start : heads.stop].to(decoder.embeddings.device)
    layers: list[Any] = [
        dataclasses.replace(each, kv_scales=own[each.index].clone()) for each in decoder.layers
    ]
    decoder.layers = layers


def check_fp8_pool(settings: EngineSettings, device: Device) -> None:
    if settings.kv_cache_dtype == "fp8":
        _require_fp8(device, "--kv-cache-dtype fp8")


def _require_fp8(device: Device, asked: str) -> None:
    if obstacle := device.fp8_obstacle():
        raise StartupError(f"{asked} cannot run on {device.torch_device}: {obstacle}. Use 16 bits there.")
