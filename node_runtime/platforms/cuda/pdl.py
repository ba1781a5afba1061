"""Programmatic dependent launch (PDL): on Hopper a kernel can start while the one before it still runs.

A decode step is hundreds of short kernels, so the time between them counts. A kernel that is launched with
`pdl_options` must call `pdl_wait` before it touches memory, and before any early return.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def runs_gluon(device: torch.device) -> bool:
    """Whether the hopper_* kernels can be imported and run. Gluon's interface is not stable yet."""
    return is_hopper(device) and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def pdl_options(tensor: torch.Tensor) -> dict[str, bool]:
    """The options for a launch on the tensor's device."""
    return dict.fromkeys(("PDL", "launch_pdl"), is_hopper(tensor.device))
