"""The CUDA device on real hardware."""

import gc
import importlib.util
import random

import pytest
import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.platforms.selection import open_device
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN, BlockWrite, SchedulerOutput, SlotLoad
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.sampling_rig import SamplingRig, random_logits, with_options
from tests.support.kernels.triton_cases import TritonCases
from tests.support.model_variants import assert_logits_match, variant
from tests.support.reference import greedy_tokens
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CUDA = EngineSettings(
    device="cuda:0", dtype="float32", kv_blocks=2048, max_num_seqs=64, max_num_batched_tokens=2048
)
CPU = EngineSettings(threads=1, kv_blocks=2048)
SAMPLED = SamplingSpec(temperature=0.9, top_k=50, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.7)


def cuda_runner(folder, **changes):
    runner = ModelRunner(folder, CUDA.replace(**changes))
    poison_pool(runner)
    return runner


@pytest.fixture(scope="module")
def runner():
    return cuda_runner(tiny_model())


class TestCompiled(TritonCases):
    @pytest.fixture
    def open_triton(self):
        return lambda settings: open_device(settings.replace(device="cuda:0"))


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_float32_gives_the_greedy_tokens_of_transformers(enforce_eager):
    folder = variant("llama3 rope")
    requests = [Request(random_prompt(length), 20) for length in (1, 15, 16, 17, 200, 1500)]
    generate(cuda_runner(folder, enforce_eager=enforce_eager), requests)
    assert_logits_match(folder, requests, tolerance=2e-3)
    for request in requests:
        assert request.tokens == greedy_tokens(folder, request.prompt, 20)


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_bfloat16_logits_are_close(family):
    folder = tiny_model(family, head_dim=128)
    requests = [Request(random_prompt(length), 4) for length in (5, 130, 700)]
    generate(cuda_runner(folder, dtype="auto"), requests, chunk=300)
    assert_logits_match(folder, requests, tolerance=0.8)


def test_seeded_requests_launched_ahead_equal_those_of_the_cpu(runner):
    def requests():
        specs = [with_options(SAMPLED, seed=seed, logprobs=3, prompt_logprobs=2) for seed in range(80)]
        return [Request(random_prompt(2 + 3 * spec.seed), 5 + spec.seed % 9, spec) for spec in specs]

    on_cpu = generate(ModelRunner(tiny_model(), CPU), requests())
    for request, expected in zip(generate(runner, requests(), chunk=150), on_cpu, strict=True):
        assert request.tokens == expected.tokens
        logprobs = zip(
            request.prompt_logprobs + request.logprobs,
            expected.prompt_logprobs + expected.logprobs,
            strict=True,
        )
        for ours, theirs in logprobs:
            assert ours.token_id == theirs.token_id
            assert [ours.logprob, *ours.top_logprobs] == pytest.approx(
                [theirs.logprob, *theirs.top_logprobs], abs=2e-3
            )


def test_samples_from_a_large_vocabulary_equal_those_of_the_cpu():
    filters = [{}, {"top_k": 50}, {"top_p": 0.5}, {"min_p": 0.05}, {"top_k": 9000, "top_p": 0.8}]
    specs = [SamplingSpec(temperature=0.9, seed=seed, **each) for seed in range(12) for each in filters]
    logits = random_logits(len(specs), 128256).bfloat16()
    on_cpu, on_cuda = (SamplingRig(open_device(each), 128256, specs).sample(logits) for each in (CPU, CUDA))
    assert on_cuda == on_cpu


@pytest.mark.skipif(importlib.util.find_spec("llguidance") is None, reason="llguidance is not installed")
def test_a_grammar_waits_for_the_token_launched_before(runner):
    spec = SamplingSpec(
        temperature=1.0, grammar="start: /(ab|cd){3}[0-9]{20}/", stop_token_ids=frozenset({2})
    )
    on_cpu, on_cuda = (
        generate(each, [Request(random_prompt(9), 15, spec)])[0].tokens
        for each in (ModelRunner(tiny_model(), CPU), runner)
    )
    assert on_cuda == on_cpu
    assert NO_TOKEN not in on_cuda


def test_nan_fails_one_sample_and_the_step_launched_after_it_still_runs(runner):
    poison_pool(runner)
    prompt = random_prompt(20)
    loads = [SlotLoad(slot, prompt, 20, SamplingSpec(), 0) for slot in (0, 1)]
    writes = [BlockWrite(0, 0, [0, 1]), BlockWrite(1, 0, [2, 3])]
    both = {"slots": [0, 1], "sample_rows": [0, 1], "sample_slots": [0, 1]}
    # Slot 0 skips its prefill, so it reads KV that nothing wrote.
    first = runner.launch(SchedulerOutput(loads, writes, starts=[19, 0], counts=[1, 20], **both))
    second = runner.launch(SchedulerOutput(starts=[20, 20], counts=[1, 1], **both))
    expected = greedy_tokens(tiny_model(), prompt, 2)
    assert [first.result().tokens, second.result().tokens] == [[BAD_LOGITS, token] for token in expected]


def test_launching_does_not_wait_for_the_device(runner):
    spec = with_options(SAMPLED, logprobs=2, prompt_logprobs=2, return_logits=True)
    with runner._device.step():
        torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.Event()
    busy.record(runner._device._stream)
    load = SlotLoad(0, random_prompt(20), 20, spec, 0)
    rows = {name: [0] for name in ("slots", "starts", "sample_rows", "sample_slots", "scored_rows")}
    plan = SchedulerOutput([load], [BlockWrite(0, 0, [0, 1])], [(5, 6)], counts=[20], **rows)
    pending = runner.launch(plan)
    assert not busy.query()
    assert len(pending.result().prompt_logprobs[0]) == 19


def test_nothing_is_compiled_or_allocated_while_serving(monkeypatch):
    import triton

    runner = cuda_runner(variant("qwen3 with layer types"), dtype="auto", kv_blocks=8192)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"])
    )
    held = runner.memory_use().held
    choices = random.Random(0)
    specs = [SamplingSpec(), SAMPLED, SamplingSpec(logprobs=0, prompt_logprobs=5, return_logits=True)]
    for count, longest in [(1, 2), (3, 40), (17, 2000), (150, 4), (100, 300)]:
        lengths = [choices.randint(1, longest) for _ in range(count)]
        generate(
            runner, [Request(random_prompt(each), 1 + each % 7, choices.choice(specs)) for each in lengths]
        )
    assert compiled == []
    assert runner.memory_use().held <= held
    # The hook does see a kernel that is new.
    SamplingRig(open_device(CUDA), 777, [SamplingSpec()]).sample(random_logits(1, 777))
    assert compiled


def test_the_pool_fills_a_budget_and_stays_within_it():
    gc.collect()
    torch.cuda.empty_cache()
    budget = (2 << 30) + torch.cuda.memory_reserved()
    use = cuda_runner(tiny_model(), kv_blocks=None, memory_budget_bytes=budget).memory_use()
    assert use.kv_pool > 512 << 20
    assert use.held <= budget


def test_blocks_beyond_two_billion_elements_are_addressed():
    folder, blocks, prompt = tiny_model(num_hidden_layers=1), 2_200_000, random_prompt(40)
    runner = cuda_runner(folder, kv_blocks=blocks)
    sample = {"slots": [0], "sample_rows": [0], "sample_slots": [0]}
    load, high = SlotLoad(0, prompt, 40, SamplingSpec(), 0), [blocks - 1, blocks - 2, blocks - 3]
    first = runner.launch(
        SchedulerOutput([load], [BlockWrite(0, 0, high)], starts=[0], counts=[40], **sample)
    )
    # Reading the copy shows that the kernels wrote where torch reads.
    moved = SchedulerOutput([], [BlockWrite(0, 1, [3])], [(high[1], 3)], starts=[40], counts=[1], **sample)
    second = runner.launch(moved)
    assert first.result().tokens + second.result().tokens == greedy_tokens(folder, prompt, 2)


def test_a_pool_that_does_not_fit_is_refused():
    with pytest.raises(StartupError, match=r"--kv-blocks 100000000 takes .* memory is left for \d+ blocks"):
        cuda_runner(tiny_model(), kv_blocks=100_000_000)


def test_dummy_weights_equal_those_of_the_cpu():
    runners = [ModelRunner(tiny_model(), each.replace(load_format="dummy")) for each in (CPU, CUDA)]
    on_cpu, on_cuda = (generate(each, [Request(random_prompt(30), 1)])[0].logits[0] for each in runners)
    torch.testing.assert_close(on_cuda, on_cpu, atol=5e-4, rtol=0)
