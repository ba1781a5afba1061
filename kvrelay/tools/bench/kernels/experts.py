"""A layer's routed experts on the peers' balanced routing, with the quantising and the weighted sum.

The router's GEMM and the choice of experts are left out. A peer that starts from logits also chooses.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from kvrelay.tools.bench.kernels.cases import Case, Instance, Workload
from kvrelay.tools.bench.kernels.linear import QUANTIZE
from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertVectors, ExpertWeights
from node_runtime.models.quantization.fp8 import Fp8Tensor
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cuda.experts import TritonExperts

# The peers' MXFP4 rows are gpt-oss's layers.
_GPT_OSS: dict[str, Any] = {"activation": Activation("clamped_silu", 7.0, 1.702), "bias": True}


def _stack(case: Case, outputs: int, inputs: int, device: torch.device) -> tuple[Any, int]:
    """Copies of one random matrix, and the bytes of each."""

    def copies(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand(case.shape["experts"], *tensor.shape).contiguous()

    matrix = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device) / inputs**0.5
    if case.format == "bf16":
        return copies(matrix), matrix.nbytes
    group = case.shape.get("group")
    weight = Int4Weight.quantize(matrix, group) if group else QUANTIZE[case.format](matrix)
    if isinstance(weight, Fp8Tensor):
        return Fp8Tensor(*map(copies, weight)), sum(each.nbytes for each in weight)
    return weight.map(copies), sum(each.nbytes for each in weight.tensors().values())


def prepare(case: Case, device: torch.device) -> Instance:
    count, top_k, inner, hidden = (case.shape[key] for key in ("experts", "top_k", "intermediate", "hidden"))
    moe = MoEConfig(count, top_k, inner, True, (0,), **(_GPT_OSS if case.format == "mxfp4" else {}))
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    vectors = ExpertVectors()
    if moe.bias:
        vectors = ExpertVectors(gate_and_up_bias=normal(count, 2 * inner), down_bias=normal(count, hidden))
    gate_and_up, first_bytes = _stack(case, 2 * inner, hidden, device)
    down, second_bytes = _stack(case, hidden, inner, device)
    weights = ExpertWeights(normal(count, hidden), gate_and_up, down, vectors)
    experts = TritonExperts(moe, weights, torch.zeros(2, dtype=torch.int64, device=device))

    def workload(tokens: int) -> Workload:
        firsts = torch.arange(0, count, count // top_k, device=device)[:top_k]
        chosen = ((torch.arange(tokens, device=device)[:, None] + firsts) % count).int()
        shares = torch.full((tokens, top_k), 1 / top_k, device=device)
        moved = min(count, tokens * top_k) * (first_bytes + second_bytes) + 4 * tokens * hidden
        launch = functools.partial(experts.run, normal(tokens, hidden), shares, chosen)
        return Workload(launch, moved, 6 * tokens * top_k * inner * hidden)

    return workload
