"""Builds and loads a fused model without a runner."""

import torch

from node_runtime.models.kernels import Kernels
from node_runtime.models.loader import WeightLoader
from node_runtime.models.registry import resolve_architecture
from node_runtime.models.shard import Shard
from node_runtime.worker.model_loader import open_weights


def build_model(folder, rank=0, tp_size=1):
    architecture = resolve_architecture(folder)
    return architecture.family(architecture.config, Shard.of(architecture.config, rank, tp_size))


def weight_loader(
    folder, load_format="auto", dtype=torch.float32, device="cpu", kernels=None, quantization=None, **options
):
    device = torch.device(device)
    architecture = resolve_architecture(folder)
    checkpoint = open_weights(architecture, load_format, device)
    return WeightLoader(
        checkpoint, kernels or Kernels(), dtype, device, architecture.quantization(quantization), **options
    )


def load_model(folder, rank=0, tp_size=1, **options):
    model = build_model(folder, rank, tp_size)
    model.load(weight_loader(folder, **options), positions=1, progress=lambda phrase: None)
    return model
