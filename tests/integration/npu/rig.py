"""What the cases share. Importing it loads torch_npu, whether real or the stand-in."""

import torch_npu

from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.model_variants import VARIANTS
from tests.support.tiny_models import tiny_model

NPU = EngineSettings(
    device="npu:0",
    dtype="float16",
    block_size=128,
    kv_blocks=24,
    max_num_seqs=6,
    max_num_batched_tokens=256,
    threads=1,
)
# Of float16 logits against float32 ones. A wrong position, window or page is off by more than 1.
TOLERANCE = 0.08


def model(name="llama"):
    """With a head size that every release of CANN takes."""
    family, overrides = VARIANTS[name]
    return tiny_model(family, **{**overrides, "head_dim": 64})


def npu_runner(folder, **changes):
    runner = ModelRunner(folder, NPU.replace(**changes))
    runner.region.bytes.fill_(0xFF)  # NaN, so that reading what nothing wrote shows
    torch_npu.npu.current_stream().synchronize()
    return runner
