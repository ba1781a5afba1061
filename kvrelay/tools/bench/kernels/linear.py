"""A linear from bfloat16 to bfloat16. Like the peers' timings, it includes quantising the input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvrelay.tools.bench.kernels.cases import Case, Instance, Workload
from node_runtime.models.quantization import fp8
from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.models.quantization.packed import PackedWeight
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.platforms.cuda.device import TritonKernels

QUANTIZE: dict[str, Callable[[torch.Tensor], Any]] = {
    "fp8": fp8.quantize,
    "fp8-block": fp8.BlockFp8Weight.quantize,
    "fp8-weights": lambda matrix: fp8.BlockFp8Weight.quantize(matrix, (1, matrix.shape[1])),
    "mxfp4": Mxfp4Weight.quantize,
    "nvfp4": Nvfp4Weight.quantize,
    "int4": Int4Weight.quantize,
}


def prepare(case: Case, device: torch.device) -> Instance:
    outputs, inputs = case.shape["outputs"], case.shape["inputs"]
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    weight = normal(outputs, inputs) / inputs**0.5
    if case.format == "bf16":
        name, weight_bytes = UnquantizedMethod.name, weight.nbytes
    else:
        name, weight = case.format, QUANTIZE[case.format](weight)
        tensors = weight.tensors().values() if isinstance(weight, PackedWeight) else weight
        weight_bytes = sum(each.nbytes for each in tensors)
    linear = TritonKernels.linear_kernels[name](weight, None)
    assert linear

    def workload(tokens: int) -> Workload:
        launch = functools.partial(linear, normal(tokens, inputs))
        return Workload(launch, weight_bytes + 2 * tokens * (inputs + outputs), 2 * tokens * inputs * outputs)

    return workload
