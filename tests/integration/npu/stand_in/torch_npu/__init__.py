"""A strict stand-in for torch_npu, which computes on the CPU.

Like the real one it makes "npu" a torch device, for good, so only child processes may import it. It
refuses what torch_npu's and CANN's documentation rule out, and shows nothing of a card's rounding or speed.
"""

from torch_npu import npu, profiler, tensors
from torch_npu.operators import (
    npu_add_rms_norm,
    npu_fused_infer_attention_score,
    npu_rms_norm,
    npu_rotary_mul,
    npu_scatter_pa_kv_cache,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_add_rms_norm",
    "npu_fused_infer_attention_score",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_pa_kv_cache",
    "npu_swiglu",
    "profiler",
]
__version__ = "2.13.0"
# transformers imports this name wherever it finds an NPU. Nothing here calls it.
npu_fusion_attention = None

tensors.register_device(npu)
