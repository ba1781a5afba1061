"""Reads a layer's experts, whether a checkpoint has a tensor for each or one for all."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from node_runtime.models.checkpoint import Checkpoint
from node_runtime.models.experts import ExpertWeights, Mixture

_ALL = slice(None)


def read_experts(
    checkpoint: Checkpoint,
    layer: str,
    mixture: Mixture,
    hidden: int,
    features: range,
    empty: Callable[..., Tensor],
) -> ExpertWeights:
    """Each tensor goes straight to its place in what `empty` allocates."""
    count, total, size = mixture.experts, mixture.features, len(features)
    own = slice(features.start, features.stop)
    block = f"{layer}.block_sparse_moe"
    if f"{block}.gate.weight" not in checkpoint:
        block = f"{layer}.mlp"
    weights = ExpertWeights(empty(count, hidden), empty(count, 2 * size, hidden), empty(count, hidden, size))
    gate, up = weights.gate_and_up.chunk(2, dim=1)
    checkpoint.read_into(weights.router, f"{block}.gate.weight", (count, hidden), (_ALL,))

    if (fused := f"{block}.experts.gate_up_proj") in checkpoint:
        for target, first in ((gate, 0), (up, total)):
            rows = slice(first + own.start, first + own.stop)
            checkpoint.read_into(target, fused, (count, 2 * total, hidden), (_ALL, rows, _ALL))
        down = f"{block}.experts.down_proj"
        checkpoint.read_into(weights.down, down, (count, hidden, total), (_ALL, _ALL, own))
        return weights

    numbered = f"{block}.experts.0.w1.weight" in checkpoint
    kinds = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    for expert in range(count):
        gate_name, up_name, down_name = (f"{block}.experts.{expert}.{kind}.weight" for kind in kinds)
        checkpoint.read_into(gate[expert], gate_name, (total, hidden), (own,))
        checkpoint.read_into(up[expert], up_name, (total, hidden), (own,))
        checkpoint.read_into(weights.down[expert], down_name, (hidden, total), (_ALL, own))
    return weights
