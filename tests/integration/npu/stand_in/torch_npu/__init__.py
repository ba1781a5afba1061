"""A strict stand-in for torch_npu, which computes on the CPU.

Like the real one it makes "npu" a torch device, for good, so only child processes may import it. It
refuses what torch_npu's and CANN's documentation rule out, and shows nothing of a card's rounding or speed.
"""

from torch_npu import npu, profiler, tensors
from torch_npu.attention import (
    npu_fused_infer_attention_score_v2,
    npu_lightning_indexer,
    npu_sparse_flash_attention,
)
from torch_npu.experts import (
    npu_grouped_matmul,
    npu_moe_finalize_routing,
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
)
from torch_npu.operators import (
    npu_add_rms_norm,
    npu_clipped_swiglu,
    npu_geglu,
    npu_rms_norm,
    npu_rotary_mul,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_add_rms_norm",
    "npu_clipped_swiglu",
    "npu_fused_infer_attention_score_v2",
    "npu_geglu",
    "npu_grouped_matmul",
    "npu_lightning_indexer",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_init_routing_v2",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_sparse_flash_attention",
    "npu_swiglu",
    "profiler",
]
__version__ = "2.13.0"
# transformers imports this name wherever it finds an NPU. Nothing here calls it.
npu_fusion_attention = None

tensors.register_device(npu)
