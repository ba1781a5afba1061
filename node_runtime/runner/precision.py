"""Settles what a node keeps in FP8, from its settings, its checkpoint and its device."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import FP8_DTYPE, FP8_LAYOUT_VERSION
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.devices.seam import Device
from node_runtime.models.checkpoint import Checkpoint, open_checkpoint
from node_runtime.models.config import ModelConfig
from node_runtime.models.decoder import Decoder
from node_runtime.models.fp8_checkpoint import Fp8Checkpoint
from node_runtime.models.fp8_loading import Fp8Loader
from node_runtime.models.fp8_schemes import declares_fp8
from node_runtime.models.kv_scales import kv_scales
from node_runtime.settings import EngineSettings


class Precision:
    def __init__(self, folder: Path, settings: EngineSettings, config: ModelConfig, device: Device) -> None:
        self._config, self._device = config, device
        saved_in_fp8 = declares_fp8(folder)
        fp8_weights = saved_in_fp8 or settings.quantization == "fp8"
        self._fp8_pool = settings.kv_cache_dtype == "fp8"
        if fp8_weights:
            asked = "an FP8 checkpoint" if saved_in_fp8 else "--quantization fp8"
            _require_fp8(device, asked)
        if self._fp8_pool:
            _require_fp8(device, "--kv-cache-dtype fp8")

        self.checkpoint: Checkpoint
        if saved_in_fp8 and settings.load_format in ("auto", "safetensors"):
            self.checkpoint = Fp8Checkpoint(folder)
        else:
            self.checkpoint = open_checkpoint(folder, settings.load_format, device.torch_device)
        self.fp8_loader = None
        if fp8_weights:
            self.fp8_loader = Fp8Loader(self.checkpoint, device.torch_device, device.pack_fp8)
        self._kv_scales = kv_scales(config, self.checkpoint, device.torch_device) if self._fp8_pool else None

    def bytes_saved(self, dtype: torch.dtype) -> int:
        """By the weights that have been loaded in FP8 in place of `dtype`."""
        return self.fp8_loader.numbers_loaded * (dtype.itemsize - 1) if self.fp8_loader else 0

    def scale_pool(self, decoder: Decoder) -> None:
        """Gives each layer the scales of this rank's heads."""
        if self._kv_scales is not None:
            heads = decoder.shard.kv_heads
            own = self._kv_scales[..., heads.start : heads.stop].to(self._device.torch_device)
            decoder.layers = [
                dataclasses.replace(layer, kv_scales=own[layer.index].clone()) for layer in decoder.layers
            ]

    def describe(self, layout: KvLayout) -> None:
        """Amends a layout that was written for the dtype of computation."""
        if self.fp8_loader:
            layout.version, layout.quantization = FP8_LAYOUT_VERSION, "fp8"
        if self._kv_scales is not None:
            layout.version, layout.compute_dtype, layout.dtype = FP8_LAYOUT_VERSION, layout.dtype, FP8_DTYPE
            layout.kv_scales = self._kv_scales.numpy().astype("<f4").tobytes()


def _require_fp8(device: Device, asked: str) -> None:
    if obstacle := device.fp8_obstacle():
        raise StartupError(f"{asked} cannot run on {device.torch_device}: {obstacle}. Use 16 bits there.")
