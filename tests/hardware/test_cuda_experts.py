"""Mixtures of experts on real hardware."""

import json

import pytest
import torch

from kvrelay_common.presets import PRESETS
from node_runtime.models.config import MoEConfig
from node_runtime.platforms.selection import open_device
from tests.hardware.test_cuda import CUDA, cuda_runner
from tests.support.kernels.expert_cases import ExpertCases, plain_moe, random_experts
from tests.support.loaded_models import build_model, weight_loader
from tests.support.model_variants import assert_logits_match
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_mixtures import tiny_mixture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class TestCompiled(ExpertCases):
    test_a_mixture_matches_the_cpu = None  # graphs are compared with transformers below


def test_graphs_give_the_logits_of_transformers_and_compile_nothing(monkeypatch):
    import triton

    folder, compiled = tiny_mixture("qwen3-moe with dense layers"), []
    runner = cuda_runner(folder, max_num_seqs=16, max_num_batched_tokens=128)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel))
    requests = generate(runner, [Request(random_prompt(length), 6) for length in (1, 15, 17, 40, 300)])
    assert compiled == []
    assert_logits_match(folder, requests, tolerance=2e-3)


@pytest.mark.parametrize("tokens", [1, 300, 600, 2000])
def test_every_tiling_is_right_repeatable_and_never_waits_for_the_device(tokens):
    from node_runtime.platforms.cuda.experts import TritonExperts

    moe = MoEConfig(128, 8, 768, renormalize=True, layers=(0,))
    weights, use = random_experts(moe, 2048, torch.bfloat16), torch.zeros(2, dtype=torch.int64).cuda()
    states = torch.randn(tokens, 2048, generator=torch.Generator().manual_seed(0)).cuda().bfloat16()
    experts = TritonExperts(moe, weights, use)
    first = experts(states, None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = experts(states, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again)
    expected, shares = plain_moe(moe, weights, states)
    errors = (first - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors > 0.01).sum() <= tokens // 1000  # a near-tie in float32 can go either way
    assert use.tolist() == [2, 2 * int(shares.any(0).sum())]


def test_loading_takes_little_more_than_the_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["qwen3-30b-a3b"] | {"num_hidden_layers": 2}))
    model = build_model(tmp_path)
    loader = weight_loader(tmp_path, "dummy", torch.bfloat16, "cuda", open_device(CUDA).kernels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.load(loader, positions=1, progress=lambda phrase: None)
    ratio = (torch.cuda.max_memory_allocated() - before) / model.weight_bytes(loader)
    assert 1 <= ratio <= 1.15
