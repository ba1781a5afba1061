"""What the cases share. Importing it loads torch_npu, whether real or the stand-in."""

import torch
import torch_npu

from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.model_variants import VARIANTS
from tests.support.reference import all_logits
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


def assert_scores_match(folder, prompt, choice, greedy=False):
    tokens = list(choice.token_ids)
    expected = all_logits(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].log_softmax(-1)
    scores = torch.tensor([each.logprob for each in choice.logprobs])
    torch.testing.assert_close(scores, expected[range(len(tokens)), tokens], atol=TOLERANCE, rtol=0)
    assert not greedy or tokens == expected.argmax(-1).tolist()
