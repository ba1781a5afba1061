"""Reads a layer's experts, whether a checkpoint has a tensor for each or one for all."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from node_runtime.models.checkpoint import Checkpoint
from node_runtime.models.experts import ExpertWeights, MoEConfig
from node_runtime.models.fp8 import Fp8Tensor
from node_runtime.models.fp8_loading import Fp8Loader, MatrixPart

_ALL = slice(None)


def read_experts(
    checkpoint: Checkpoint,
    layer: str,
    moe: MoEConfig,
    hidden: int,
    features: range,
    empty: Callable[..., Tensor],
    fp8: Fp8Loader | None,
) -> ExpertWeights:
    """Each tensor goes straight to its place in what `empty` allocates."""
    count, block = moe.num_experts, f"{layer}.block_sparse_moe"
    if f"{block}.gate.weight" not in checkpoint:
        block = f"{layer}.mlp"
    router = empty(count, hidden)
    checkpoint.read_into(router, f"{block}.gate.weight", (count, hidden), (_ALL,))

    experts = [_parts(checkpoint, f"{block}.experts", moe, hidden, features, each) for each in range(count)]
    if fp8 and all(map(fp8.covers, experts)):
        first = fp8.read([part for gate, up, _ in experts for part in (gate, up)])
        second = fp8.read([down for _, _, down in experts])
        by_expert = (
            Fp8Tensor(*(each.unflatten(0, (count, -1)) for each in rows)) for rows in (first, second)
        )
        return ExpertWeights(router, *by_expert)

    gate_and_up, down = empty(count, 2 * len(features), hidden), empty(count, hidden, len(features))
    for target, parts in zip((*gate_and_up.chunk(2, dim=1), down), zip(*experts, strict=True), strict=True):
        own = tuple(slice(each.start, each.stop) for each in (parts[0].rows, parts[0].columns))
        if parts[0].stacked:
            checkpoint.read_into(target, parts[0].name, (count, *parts[0].shape), (_ALL, *own))
        else:
            for matrix, part in zip(target, parts, strict=True):
                checkpoint.read_into(matrix, part.name, part.shape, own)
    return ExpertWeights(router, gate_and_up, down)


def _parts(
    checkpoint: Checkpoint, prefix: str, moe: MoEConfig, hidden: int, own: range, expert: int
) -> tuple[MatrixPart, MatrixPart, MatrixPart]:
    """Where an expert's gate, up and down are."""
    total, whole = moe.intermediate_size, range(hidden)
    if (both := f"{prefix}.gate_up_proj") in checkpoint:
        place = (expert, moe.num_experts)
        return (
            MatrixPart(both, (2 * total, hidden), own, whole, place),
            MatrixPart(both, (2 * total, hidden), range(total + own.start, total + own.stop), whole, place),
            MatrixPart(f"{prefix}.down_proj", (hidden, total), whole, own, place),
        )
    numbered = f"{prefix}.0.w1.weight" in checkpoint
    kinds = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (f"{prefix}.{expert}.{kind}.weight" for kind in kinds)
    return (
        MatrixPart(gate, (total, hidden), own, whole),
        MatrixPart(up, (total, hidden), own, whole),
        MatrixPart(down, (hidden, total), whole, own),
    )
