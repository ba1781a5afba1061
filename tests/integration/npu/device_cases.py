"""The NPU device against transformers and the CPU. test_npu.py runs these in a process of their own."""

import math

import pytest
import torch
from torch_npu import npu

from kvrelay.tools.bench.lora import write_random_adapter
from kvrelay.tools.doctor import probes
from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.models.lora_targets import fused_support
from node_runtime.platforms.selection import open_device
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN, BlockWrite, SchedulerOutput, SlotLoad
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.npu.rig import NPU, TOLERANCE, model, npu_runner
from tests.support.kernels.sampling_rig import SamplingRig, random_logits, with_bad_words
from tests.support.lora_adapters import put_in_slot
from tests.support.model_variants import assert_logits_match
from tests.support.reference import all_logits
from tests.support.runner_driver import WITH_LOGITS, Request, cpu_runner, generate, random_prompt
from tests.support.tiny_models import VOCAB_SIZE, tiny_model

CPU = EngineSettings(threads=1)


@pytest.fixture(scope="module")
def runner():
    return npu_runner(model())


@pytest.mark.parametrize(
    "name",
    [
        "mistral",
        "llama with biases and tied embeddings",
        "groups of 1",
        "qwen2 with some sliding layers",
        "yarn rope",
    ],
)
def test_prefill_chunks_and_decode_give_the_logits_of_transformers(name):
    requests = [Request(random_prompt(length), 4) for length in (1, 126, 300)]
    generate(npu_runner(model(name), max_num_seqs=4), requests, chunk=100)
    assert_logits_match(model(name), requests, TOLERANCE)


def test_decode_is_replayed_with_its_lengths_updated_and_its_padding_harmless(runner, replays):
    requests = generate(runner, [Request(random_prompt(length), 4) for length in (1, 127, 20)])
    assert replays == [[2, 128, 21, 1], [3, 129, 22, 1], [4, 130, 23, 1]]
    assert_logits_match(model(), requests, TOLERANCE)


def test_a_window_outlives_its_blocks_and_the_operator_gets_only_the_live_ones(replays):
    folder, request = model("mistral"), Request(random_prompt(700), 3)
    runner = npu_runner(folder, kv_blocks=5, max_num_seqs=1)
    replays.clear()
    assert_logits_match(folder, generate(runner, [request], chunk=100), TOLERANCE)
    assert replays == [[701 - 5 * 128], [702 - 5 * 128]]


def test_enforce_eager_captures_nothing_and_bfloat16_is_the_default(replays):
    runner = npu_runner(model("qwen3"), enforce_eager=True, dtype="auto")
    requests = generate(runner, [Request(random_prompt(length), 3) for length in (5, 130)])
    assert (runner.layout.dtype, replays) == ("bfloat16", [])
    assert_logits_match(model("qwen3"), requests, tolerance=0.8)


def test_rows_that_share_a_prefix_may_name_more_blocks_than_the_pool_has(replays):
    runner, prefix = npu_runner(model(), kv_blocks=5), random_prompt(256)
    replays.clear()
    prompts, rows = [[*prefix, 7 + slot] for slot in range(3)], [0, 1, 2]
    loads = [SlotLoad(slot, prompts[slot], 257, WITH_LOGITS, 0) for slot in rows]
    writes = [BlockWrite(slot, 0, [4, 3, slot]) for slot in rows]
    runner.launch(SchedulerOutput(loads, writes, slots=[0], starts=[0], counts=[256])).result()
    plan = SchedulerOutput(slots=rows, starts=[256] * 3, counts=[1] * 3, sample_rows=rows, sample_slots=rows)
    result = runner.launch(plan).result()
    assert not replays
    for row, prompt in enumerate(prompts):
        logits = torch.frombuffer(bytearray(result.logits[row]), dtype=torch.float32)
        torch.testing.assert_close(logits, all_logits(model(), prompt)[-1], atol=TOLERANCE, rtol=0)


def test_log_probabilities_and_a_grammar(runner):
    prompt, grammar = random_prompt(140), "start: /(ab|cd){3}[0-9]{20}/"
    spec = SamplingSpec(temperature=1.0, logprobs=2, prompt_logprobs=1, grammar=grammar)
    (request,) = generate(runner, [Request(prompt, 6, spec)])
    ids = [*prompt, *request.tokens]
    expected = all_logits(model(), ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    logprobs = [each.logprob for each in request.prompt_logprobs + request.logprobs]
    assert logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert request.tokens == generate(ModelRunner(model(), CPU), [Request(prompt, 6, spec)])[0].tokens


def test_samples_equal_those_of_the_cpu():
    options = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 3.0, "presence_penalty": -2.0},
        {},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
        {"frequency_penalty": -1.5, "logit_bias": {3: 4.0, 9: -math.inf}},
        {"min_tokens": 4, "stop_token_ids": frozenset(range(400))},
        {"min_tokens": 9, "stop_token_ids": frozenset(range(VOCAB_SIZE))},
        {"grammar": "start: /[a-d]{30}/", "top_p": 0.9},
    ]
    specs = [SamplingSpec(**{"temperature": 0.9, "seed": n, **each}) for n in range(6) for each in options]
    specs += map(with_bad_words, specs[:4])
    # Rounded logits tie, which top-k and top-p must treat alike.
    steps = [random_logits(len(specs), VOCAB_SIZE, seed=step).round(decimals=1).half() for step in range(4)]
    steps[3][:2, 5] = torch.tensor([math.nan, math.inf])
    steps[3][2] = -math.inf
    for chosen in (specs, [each for each in specs if each.top_k], [each for each in specs if each.min_p]):
        cpu, ours = (SamplingRig(open_device(each), VOCAB_SIZE, chosen, (3, 4), (9,)) for each in (CPU, NPU))
        for logits in steps:
            sampled = ours.sample(logits[: len(chosen)])
            assert sampled == cpu.sample(logits[: len(chosen)])
        assert sampled[:3] == [BAD_LOGITS, BAD_LOGITS, NO_TOKEN]
        assert ours.tokens.cpu().equal(cpu.tokens)


def test_doctor_finds_the_card_and_reads_its_memory():
    assert " visible. The first is Ascend" in probes.probe("npu", ())
    assert probes.probe("tcp", {"cpu", "npu"}) == "read cpu and npu memory"


def test_the_pool_takes_what_the_budget_leaves():
    held, spare = npu.memory_reserved(), 200 << 20
    # 1 GiB each is set aside for CANN and for the graphs.
    budget = held + (2 << 30) + spare
    runner = ModelRunner(model(), NPU.replace(kv_blocks=None, memory_budget_bytes=budget))
    use = runner.memory_use()
    assert use.kv_pool == runner.region.nbytes == (runner.num_blocks + 1) * block_bytes(runner.layout)
    assert runner.num_blocks > 24
    assert use.held <= budget


@pytest.mark.parametrize(
    ("changes", "overrides", "words"),
    [
        ({"dtype": "float32"}, {}, "cannot compute in float32"),
        ({"block_size": 16}, {}, "--block-size 16 is not supported on an NPU. Use 128"),
        ({"device": "npu:99"}, {}, "there is no npu:99"),
        ({"memory_budget_bytes": 1 << 20}, {}, "too little memory.* of npu:0"),
        ({}, {"head_dim": 24}, "heads of 24 in groups of 2"),
    ],
)
def test_what_cannot_run_is_refused(changes, overrides, words):
    with pytest.raises(StartupError, match=words):
        ModelRunner(tiny_model(**overrides), NPU.replace(**changes))


def test_lora_adapters_and_the_base_model_share_a_batch(tmp_path):
    folder, settings = model(), {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    write_random_adapter(tmp_path / "a", fused_support(folder, NPU.replace(**settings)), 8, 0, gain=0.5)
    logits = []
    for runner in npu_runner(folder, **settings), cpu_runner(folder, **settings):
        put_in_slot(runner, tmp_path / "a", 1)
        requests = [Request(random_prompt(9), 1, adapter_slot=slot) for slot in (1, -1)]
        logits.append(torch.stack([each.logits[0] for each in generate(runner, requests)]))
    torch.testing.assert_close(*logits, atol=TOLERANCE, rtol=0)
    assert (logits[1][0] - logits[1][1]).abs().max() > 4 * TOLERANCE
