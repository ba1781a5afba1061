"""The modules of a model that an adapter may change. It needs neither weights nor torch."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.lora_pb2 import LinearShape, LoraSupport
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.registry import FusedArchitecture, resolve_architecture
from node_runtime.models.shard import MatrixPart, Shard
from node_runtime.settings import EngineSettings


def linear_parts(model: CausalLM) -> list[MatrixPart]:
    """Of all its plain linears. Routed experts, routers, the embeddings and the head are not among those."""
    outer = (each for each in vars(model).values() if isinstance(each, Layer))
    return [
        part
        for layer in (*model.layers, *outer)
        for each in layer.walk()
        if isinstance(each, ColumnParallelLinear | RowParallelLinear)
        for part in each.parts
    ]


def lora_support(parts: Iterable[MatrixPart], settings: EngineSettings) -> LoraSupport:
    shapes = {part.name.removesuffix(".weight"): part.shape for part in parts}
    for name in settings.lora_target_modules:
        if not any(module.endswith(f".{name}") for module in shapes):
            kinds = ", ".join(sorted({module.rpartition(".")[2] for module in shapes}))
            raise StartupError(
                f"--lora-target-modules has {name!r}, which is no target. Choose from {kinds}."
            )
    return LoraSupport(
        max_loras=settings.max_loras,
        max_rank=settings.max_lora_rank,
        targets={
            module: LinearShape(outputs=outputs, inputs=inputs)
            for module, (outputs, inputs) in shapes.items()
            if settings.is_lora_target(module)
        },
    )


def fused_support(folder: Path, settings: EngineSettings) -> LoraSupport:
    """What a node of a fused model will report, from its configuration alone."""
    architecture = resolve_architecture(folder)
    assert isinstance(architecture, FusedArchitecture)
    return lora_support(
        linear_parts(architecture.family(architecture.config, Shard.of(architecture.config))), settings
    )
