"""What the Gluon kernels for Hopper share. Gluon is Triton with explicit layouts, barriers and warp roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

ROWS = gl.constexpr(64)  # of a warpgroup's product
STAGES = gl.constexpr(2)
BOX_FEATURES = gl.constexpr(64)  # the 128 bytes that are swizzled together
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
LOWEST = gl.constexpr(-1e30)
LOG2_E = gl.constexpr(1.4426950408889634)
# Later releases than Triton 3.6 renamed these.
start_load, start_tma_load = (
    getattr(each, "async_load", None) or each.async_copy_global_to_shared for each in (async_copy, tma)
)
meet = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def new_barriers(arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=arrivals)
    return barriers


@gluon.jit
def softmax_step(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Returns the weights, the factor for all that came before, and the new peak and total."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + gl.sum(weights, 1)


@gluon.jit
def as_operand(weights: gl.tensor, dtype: gl.constexpr, output_layout: gl.constexpr) -> gl.tensor:
    """The move keeps the compiler from putting off the rounding, for which it would lack registers."""
    rounded = gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, output_layout, 2))
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [rounded], rounded.dtype, is_pure=False, pack=2
    )
