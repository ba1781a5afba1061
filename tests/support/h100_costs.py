"""Llama-3.1-8B's shape on an H100, put together from timings of its parts."""

from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.profile import CostProfile

H100_COSTS = CostModel(
    curve_tokens=(1, 32, 128, 256, 512, 1024, 2048, 8192),
    curve_seconds=(0.0057, 0.0059, 0.0064, 0.0077, 0.0124, 0.0234, 0.0455, 0.177),
    row_seconds=1e-6,
    context_seconds=131072 / 3e12,
    pair_seconds=4 * 32 * 4096 / 400e12,
    padded_sizes=(1, 2, 4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, 8193, 128)),
)
H100_PROFILE = CostProfile(
    model="llama-3.1-8b",
    hardware="H100 (for tests)",
    dtype="bfloat16",
    block_size=16,
    kv_blocks=28000,
    kv_bytes_per_token=131072,
    max_model_len=131072,
    max_num_seqs=256,
    step_tokens=8192,
    pipeline_depth=2,
    request_seconds=0.002,
    costs=H100_COSTS,
)
