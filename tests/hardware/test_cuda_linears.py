"""The linears in every format, with each GEMM that a number of tokens can choose."""

import pytest
import torch

from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.linear_cases import LINEAR_FORMATS, LinearCases, LinearRig
from tests.support.runner_driver import Request, cpu_runner, generate, poison_pool, random_prompt
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs a GPU with FP8",
)


class TestCompiled(LinearCases):
    @pytest.fixture
    def device(self):
        return "cuda"


def check(rig, sizes, tolerance):
    errors = {tokens: max(rig.errors(tokens)) for tokens in sizes}
    print({tokens: round(error, 4) for tokens, error in errors.items()})
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("name", LINEAR_FORMATS)
def test_bfloat16_matches_plain_torch(name):
    check(LinearRig(name, 2048, 4096, torch.bfloat16, "cuda"), (1, 2, 32, 48, 128, 301, 1024, 16384), 0.012)


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4", "int4 zero points"])
def test_partial_tiles_and_blocks_match_plain_torch(name):
    check(LinearRig(name, 8392, 2880, torch.bfloat16, "cuda", biased=False), (1, 5, 200, 1024), 0.012)


@pytest.mark.parametrize("name", ["fp8 blocks", "nvfp4", "int4", "int4 zero points"])
def test_float16_matches_plain_torch(name):
    check(LinearRig(name, 1024, 2048, torch.float16, "cuda"), (1, 16, 1024), 0.006)


@pytest.mark.parametrize("quantization", ["fp8-block", "mxfp4", "nvfp4", "int4"])
def test_logits_in_graphs_are_within_twice_the_cpus_own_error(quantization, monkeypatch):
    """The CPU runs the plain torch forms on the same quantised weights, in float32 and in bfloat16."""
    import triton

    folder, compiled = tiny_model(hidden_size=1024, intermediate_size=2048, num_attention_heads=8), []
    sizes = {"quantization": quantization, "kv_blocks": 256, "max_num_batched_tokens": 768, "max_num_seqs": 4}
    runner = ModelRunner(folder, EngineSettings(device="cuda:0", dtype="bfloat16", **sizes))
    poison_pool(runner)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook))
    requests = generate(runner, [Request(random_prompt(length), 3) for length in (15, 100, 700)])
    requests += generate(runner, [Request(random_prompt(40), 3)])
    assert runner._launcher._forward._graphs
    assert not compiled

    def last_logits(dtype):
        texts = [Request([*each.prompt, *each.tokens[:-1]], 1) for each in requests]
        generate(cpu_runner(folder, device="cpu", dtype=dtype, **sizes), texts)
        return torch.stack([each.logits[0] for each in texts])

    ours, exact = torch.stack([each.logits[-1] for each in requests]), last_logits("float32")
    ratios = (ours - exact).norm(dim=1) / (last_logits("bfloat16") - exact).norm(dim=1)
    print(f"error over the CPU's own {ratios}")
    assert ratios.max() <= 2
