"""GEMMs, each with its weight in the form that this processor reads fastest."""

from __future__ import annotations

import functools
import os
import platform

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import Linear

# oneDNN picks a weight's layout for a batch size, and this one serves small and large batches well.
_PACKING_BATCH = 64
# Up to this size torch's own GEMM is quicker. oneDNN adds 20 us to a call, and 0.5 ms to a new batch size.
_MOST_PLAIN_ELEMENTS = 1 << 18
_FLOAT32_ROUNDING = 2.0**-24
_CHECKED_ELEMENTS = 1 << 16
# FBGEMM counts a matrix's elements, padding included, in 32 bits.
_MOST_FBGEMM_ELEMENTS = 1 << 30

# oneDNN and its wrapper each keep a compiled kernel for the last 1,024 shapes, and every batch size is a
# new shape: 700 MB in the end. A step needs five. Both read their variable when first used.
for _cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache_size, "32")


def pack_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    if weight.dtype == torch.float32:
        if _has_fbgemm() and weight.numel() <= _MOST_FBGEMM_ELEMENTS and fits_float16(weight):
            return _pack_float16(weight, bias)
        # In its saved layout, torch multiplies a float32 weight by a single token on one thread only.
        if weight.numel() > _MOST_PLAIN_ELEMENTS and _has_onednn():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_BATCH)
            multiply = torch.ops.mkldnn._linear_pointwise.default
            return lambda states: multiply(states, packed, bias, "none", [], "")
        weight = weight.t().contiguous().t()
    return lambda states: functional.linear(states, weight, bias)


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 changes the weight by less than one rounding in float32 would.

    That holds for most weights that were saved in bfloat16, of which only numbers below 2^-17 lose bits.
    """
    for piece in weight.split(max(1, _CHECKED_ELEMENTS // weight.shape[1])):
        error = piece.half().float().sub_(piece)
        if not error.norm() <= piece.norm() * _FLOAT32_ROUNDING < torch.inf:  # false for NaN too
            return False
    return True


def _pack_float16(weight: Tensor, bias: Tensor | None) -> Linear:
    """Decoding is memory-bound. FBGEMM reads half the bytes, and widens them to multiply in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    # The overload's own call would first search its arguments, in Python, for objects that are being traced.
    multiply = torch.ops.quantized.linear_dynamic_fp16.default.op
    return lambda states: multiply(states, packed)


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def _has_fbgemm() -> bool:
    """Runs a trial GEMM, because support depends on the processor, torch's build and the engine."""
    if not _is_x86():
        return False
    states = torch.full((1, 1), 1 / 3)
    try:
        return torch.equal(_pack_float16(torch.ones(1, 1), None)(states), states)
    except (AttributeError, RuntimeError):
        return False


def _has_onednn() -> bool:
    return (
        _is_x86()
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
