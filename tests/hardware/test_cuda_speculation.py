"""Speculative decoding in CUDA graphs, with two steps in flight, against the CPU's plain decoding."""

import pytest
import torch

from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.families.test_split import checkpoint
from tests.integration.speculation import test_speculation as through_the_split
from tests.support.kernels.draft_cases import DraftCases
from tests.support.runner_driver import cpu_runner, poison_pool
from tests.support.speculation import LOOKUP, UNADORNED, Oracle, assert_same_text, mixed_requests, run_streams
from tests.support.tiny_drafters import assert_drafts_as_published, config_for
from tests.support.tiny_models import tiny_model
from tests.unit.node_runtime.models.test_drafters import DRAFTERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SETTINGS = {
    "dtype": "float32",
    "kv_blocks": 512,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "max_model_len": 400,
}
REQUESTS = mixed_requests((300, 7, 30))


def cuda_runner(folder, config, **settings):
    runner = ModelRunner(
        folder, EngineSettings(device="cuda:0", speculative_config=config, **SETTINGS | settings)
    )
    poison_pool(runner)
    assert any(shape.row_tokens for shape in runner.launcher._forward._graphs)
    assert runner.launcher.verifier._graphs
    return runner


class TestSmallShapes(DraftCases):
    @pytest.fixture
    def open_runner(self):
        return lambda folder, settings: ModelRunner(folder, settings.replace(device="cuda:0"))


@pytest.mark.parametrize(
    "name", ["qwen3.5", "gpt_oss", "deepseek v3", "nemotron 3", "glm-5.2", "gemma4_shared_kv"]
)
def test_every_kind_of_cache_rolls_back(name):
    folder = checkpoint(name)
    speculator = assert_same_text(cuda_runner(folder, LOOKUP), cpu_runner(folder, **SETTINGS), REQUESTS, 40)
    assert 20 < speculator.accepted_tokens < speculator.drafted_tokens


@pytest.mark.parametrize("name", ["qwen3.5", "gpt_oss", "nemotron 3", "gemma4_moe"])
def test_windows_states_and_drafts_compile_nothing_while_serving(name, monkeypatch):
    import triton

    sizes = {"kv_blocks": 4096, "max_num_batched_tokens": 1536, "max_model_len": 2048}
    runner, compiled = cuda_runner(checkpoint(name), LOOKUP, dtype="bfloat16", **sizes), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"])
    )
    requests = mixed_requests((1900, 7, 300))  # the first needs a step that no graph holds
    answers = run_streams(runner, requests, 24)[0]
    assert run_streams(runner, requests, 24, lambda *parts: Oracle(answers, *parts))[2].accepted_tokens
    assert compiled == []


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_sixteen_bits_at_a_real_size_of_head(kv_cache_dtype):
    """Rounding may part the texts, so each is compared only as far as they agree."""
    folder = tiny_model(hidden_size=1024, num_attention_heads=8)
    runner = cuda_runner(folder, LOOKUP, dtype="float16", kv_cache_dtype=kv_cache_dtype)
    requests = [(prompt, REQUESTS[0][1]) for prompt, _ in REQUESTS]
    expected, expected_scores, _ = run_streams(runner, requests, 24)
    answers, scores, speculator = run_streams(runner, requests, 24, lambda *parts: Oracle(expected, *parts))
    assert speculator.accepted_tokens > 10
    for ours, theirs, own_scores, their_scores in zip(
        answers, expected, scores, expected_scores, strict=True
    ):
        same = next((place for place in range(24) if ours[place] != theirs[place]), 23) + 1
        assert own_scores[:same] == pytest.approx(their_scores[:same], abs=0.15)


def test_a_model_that_drafts_for_itself_is_always_right():
    runner = cuda_runner(tiny_model(), through_the_split.drafted_by(tiny_model()))
    speculator = assert_same_text(runner, cpu_runner(tiny_model(), **SETTINGS), REQUESTS, 40, Speculator)
    assert speculator.accepted_tokens == speculator.drafted_tokens > 60


@pytest.mark.parametrize("name", ["eagle3", "qwen3.5", "dspark gated", "dflash", "deepseek v3.2"])
def test_drafts_as_published(name):
    drafter = DRAFTERS[name]()
    runner, plain = cuda_runner(drafter.target, config_for(drafter)), cpu_runner(drafter.target, **SETTINGS)
    assert_drafts_as_published(runner, drafter, mixed_requests((137, 5, 14)), 14, plain)


@pytest.mark.parametrize("name", ["eagle3", "qwen3.5", "dspark gated", "deepseek v3"])
def test_steps_with_drafts_overlap_and_never_wait_for_the_device(name):
    drafter, requests, plans = DRAFTERS[name](), mixed_requests((90, 5, 14), UNADORNED), []
    runner = cuda_runner(drafter.target, config_for(drafter))
    expected = run_streams(cpu_runner(drafter.target, **SETTINGS), requests, 24)[0]
    launch, runner.launch = runner.launch, lambda plan: plans.append(plan) or launch(plan)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert run_streams(runner, requests, 24, Speculator)[0] == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(bool(plan.drafts and plan.unverified) for plan in plans) > 10


async def test_every_option_through_the_split(lab):
    config = through_the_split.drafted_by(tiny_model())
    await through_the_split.check_every_option(lab, config, device="cuda:0", max_num_seqs=4)


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "deepseek v3"])
async def test_the_default(lab, name):
    lab.folder = checkpoint(name)
    await through_the_split.check_the_default(lab, device="cuda:0", max_num_seqs=4)
