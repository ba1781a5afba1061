"""What LLMEngine computes, on the nodes of a cluster that serves others too."""

import dataclasses
import gc
import itertools
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvrelay import SamplingParams
from kvrelay.adapters.llm_engine import IDLE_TOKEN, INVALID_ID, LLMEngine, LLMReq, LLMStatusCode
from kvrelay.tools.bench.engine import CPU_SIZES
from kvrelay.tools.bench.manual import manual_decoding
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay_common.model_files import resolve_model
from tests.integration.adapters.llm_engines import (
    BATCH,
    BLOCKS,
    SUCCESS,
    Answers,
    attached,
    engines_on,
    fails,
)
from tests.support.clusters import SMOLLM, greedy_request, wait_until
from tests.support.in_process import random_prompt
from tests.support.programs import EXAMPLES, run_example
from tests.support.reference import greedy_tokens, next_logits
from tests.support.tiny_models import tiny_model

IDLE = INVALID_ID
AUTO = {"llm.batch_mode": "auto"}


@pytest.fixture
def engines(tiny_cluster):
    with engines_on(tiny_cluster) as made:
        yield made


def greedy(prompt, count):
    return greedy_tokens(tiny_model(), prompt, count)


def step(decoder, slots, answers, **options):
    outputs = decoder.RunDecoder(
        slots, [answers[each][-1] if each != IDLE else -1 for each in slots], **options
    )
    for req_id, token in zip(slots, outputs.token_ids, strict=True):
        if req_id == IDLE:
            assert token == IDLE_TOKEN
        else:
            answers[req_id].append(token)
    return outputs


def test_a_request_has_the_originals_defaults_getters_and_setters():
    defaults = {"ReqId": 2**64 - 1, "PrefixId": 2**64 - 1, "PromptLength": 0, "SequenceLen": 0}
    defaults |= {"PromptClusterId": 0, "DecoderClusterId": 0}
    req = LLMReq()
    for value, (name, default) in enumerate(defaults.items(), 1):
        assert getattr(req, f"Get{name}")() == default
        getattr(req, f"Set{name}")(np.int64(value))
        for bad in (-1, 2**64, 1.0, "1", None, True):
            with fails("PARAM_INVALID", "must be an integer"):
                getattr(req, f"Set{name}")(bad)
    assert (req.get_req_id(), req.get_prefix_id(), req.get_prompt_length()) == (1, 2, 3)
    assert (req.get_sequence_len(), req.get_prompt_cluster_id(), req.get_decoder_cluster_id()) == (4, 5, 6)


def test_every_call_has_both_spellings():
    originals = [name for name in vars(LLMEngine) if name[0].isupper()]
    assert len(originals) == 18
    for name in originals:
        assert getattr(LLMEngine, name).__name__.replace("_", "") == name.lower()


def test_the_example_gives_transformers_tokens_from_two_hosted_nodes():
    example, folder = runpy.run_path(str(EXAMPLES / "llm_engine.py")), resolve_model(SMOLLM)
    tokenizer = example["Tokenizer"].from_file(str(folder / "tokenizer.json"))
    prefix, expected = tokenizer.encode(example["PREFIX"]).ids, []
    assert len(prefix) > 16
    for question in example["QUESTIONS"]:
        tokens = greedy_tokens(folder, prefix + tokenizer.encode(question).ids, example["NEW_TOKENS"])
        expected.append(f"{question}: {tokenizer.decode(tokens)!r}")
    expected += [f"{name}: 32 of 32 blocks are free" for name in ("prompt", "decoder")]
    assert run_example("llm_engine.py").splitlines() == expected
    assert "Paris" in expected[0]


def test_requests_merged_at_different_times_into_two_batches_give_transformers_tokens(engines):
    pair = engines.pair(model=tiny_model())
    prefix, decoder = random_prompt(40, 0), pair.decoder
    tails = {0: random_prompt(9, 0), 1: random_prompt(100, 1), 2: [7], 3: []}
    pair.prompter.PreloadPromptPrefix(LLMReq(prefix_id=0), prefix)
    batches, answers = [[IDLE] * 3, [IDLE] * 3], {}
    for req_id, (batch_id, index) in enumerate([(0, 2), (1, 2), (0, 0), (1, 1)]):
        answers[req_id] = [pair.seat(req_id, tails[req_id], index, batch_id, prefix_id=0)]
        batches[batch_id][index] = req_id
        for slots in batches * 5:
            step(decoder, slots, answers)
    decoder.LLMReqComplete(pair.req(0))
    answers[4], batches[0][2] = [pair.seat(4, prefix[:5], 2)], 4
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda slots: [step(decoder, slots, answers) for _ in range(10)], batches))
    for req_id, answer in answers.items():
        assert answer == greedy(prefix + tails[req_id] if req_id in tails else prefix[:5], len(answer))
        decoder.llm_req_complete(req_id)
    pair.prompter.ReleasePromptPrefix(LLMReq(prefix_id=0))
    assert decoder.UnlinkClusters([pair.peer]) == (SUCCESS, [SUCCESS])
    pair.wait_all_free()


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor], ids=["list", "numpy", "torch"])
@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: [each]], ids=["bare", "wrapped"])
def test_padded_inputs_of_any_kind_are_cut_by_the_requests_lengths(engines, kind, wrap):
    pair, prompts = engines.pair(), [random_prompt(20, 2), random_prompt(5, 2)]
    reqs = [LLMReq(1, prompt_length=20), LLMReq(2, prompt_length=24, sequence_len=5)]
    padded = [prompt + [0] * (24 - len(prompt)) for prompt in [*prompts, []]]
    first = pair.prompter.RunPrompt(reqs, wrap(kind(padded))).token_ids
    for index, req in enumerate(reqs):
        assert req.GetPromptClusterId() == pair.prompter.cluster_id
        pair.decoder.PullKv(req)
        pair.decoder.MergeKv(req.GetReqId(), index)
    second = pair.decoder.RunDecoder([*reqs, LLMReq()], wrap(kind([[first[0]], [first[1]], [0]]))).token_ids
    assert [list(each) for each in zip(first, second, strict=False)] == [greedy(each, 2) for each in prompts]
    assert pair.prompter.RunPrompt(LLMReq(3), wrap(kind(prompts[1]))).token_ids == first[1:]


def test_logits_follow_the_tokens_that_the_caller_chooses(engines):
    pair, text = engines.pair(), random_prompt(30, 3)
    outputs = pair.prompter.RunPrompt(pair.req(1), text, return_logits=True)
    np.testing.assert_allclose(outputs.logits, next_logits(tiny_model(), text)[None], atol=1e-3)
    pair.decoder.PullKv(pair.req(1))
    pair.decoder.MergeKv(1, 1)
    slots = np.array([IDLE, 1, IDLE], np.uint64)
    for token in (11, 12, 13, 14):
        text.append(token)
        logits = pair.decoder.RunDecoder(slots, [0, token, 0], return_logits=True).logits
        np.testing.assert_allclose(logits[1], next_logits(tiny_model(), text), atol=1e-3)
        assert not logits[[0, 2]].any()
    assert pair.decoder.RunDecoder(slots, [0, 5, 0]).logits is None


def test_seeded_sampling_gives_the_coordinators_tokens(engines, tiny_cluster):
    options = {"temperature": 1.3, "top_k": 40, "seed": 5, "repetition_penalty": 1.2}
    pair, prompt = engines.pair(model={"postprocess": [SamplingParams(**options)]}), random_prompt(20, 4)
    answers = {1: [pair.seat(1, prompt, 0)]}
    for _ in range(15):
        step(pair.decoder, [1, IDLE, IDLE], answers)
    assert answers[1] == list(tiny_cluster.greedy(prompt, 16, **options).choices[0].token_ids)
    assert answers[1] != greedy(prompt, 16)
    step(pair.decoder, [1, IDLE, IDLE], answers, sampling={"logit_bias": {77: 100}})
    assert answers[1][-1] == 77


def test_unseeded_sampling_differs_from_request_to_request(engines):
    pair, answers = engines.pair(model={"postprocess": {"temperature": 5}}), {}
    for req_id in (1, 2):
        pair.seat(req_id, [5, 6], 0)
        answers[req_id] = [7]
        for _ in range(10):
            step(pair.decoder, [req_id, IDLE, IDLE], answers)
        pair.decoder.LLMReqComplete(req_id)
    assert answers[1] != answers[2]


def test_a_pull_overwrites_the_staging_area_only_if_it_succeeds_and_a_merge_empties_it(engines):
    pair = engines.pair()
    decoder, prompts = pair.decoder, {req_id: random_prompt(40, req_id) for req_id in (1, 2)}
    answers = {req_id: [pair.prompt(req_id, prompt)] for req_id, prompt in prompts.items()}
    decoder.PullKv(pair.req(1))
    decoder.PullKv(pair.req(2))
    assert decoder.FetchLLMModelStatus(0).num_free_blocks == 32 - 3
    for gone in (1, 2, 3):
        with fails("KV_CACHE_NOT_EXIST"):
            decoder.PullKv(pair.req(gone))
    with fails("KV_CACHE_NOT_EXIST", "holds request 2"):
        decoder.MergeKv(1, 0)
    decoder.MergeKv(2, 0)
    with fails("KV_CACHE_NOT_EXIST", "is empty"):
        decoder.MergeKv(2, 1)
    step(decoder, [2, IDLE, IDLE], answers)
    assert answers[2] == greedy(prompts[2], 2)


def test_a_prefix_outlasts_a_flood_and_its_blocks_wait_for_their_users(engines, tiny_cluster):
    pair, prefix = engines.pair(), random_prompt(64, 5)
    pair.prompter.PreloadPromptPrefix(LLMReq(prefix_id=9), prefix)
    tiny_cluster.together([greedy_request(random_prompt(500, seed), 1) for seed in range(36)])
    assert tiny_cluster.wait_idle()["prompt-0"]["blocks"]["pinned"] == 4
    answers = {1: [pair.prompt(1, [5, 6], prefix_id=9)]}
    assert pair.prompter.FetchLLMEngineStatus().num_free_blocks == 32 - 5
    pair.prompter.ReleasePromptPrefix(LLMReq(prefix_id=9))
    assert pair.prompter.FetchLLMEngineStatus().num_free_blocks == 32 - 5
    pair.decoder.PullKv(pair.req(1))
    assert pair.prompter.FetchLLMEngineStatus().num_free_blocks == 32
    pair.decoder.MergeKv(1, 0)
    step(pair.decoder, [1, IDLE, IDLE], answers)
    assert answers[1] == greedy([*prefix, 5, 6], 2)


def test_callbacks_drive_more_requests_than_auto_mode_has_slots(engines):
    pair, done = engines.pair(AUTO | {BLOCKS: 64}), Answers()
    prompts = {req_id: random_prompt(10 + 7 * req_id, 6) for req_id in range(10)}
    answers = {req_id: [] for req_id in prompts}

    def continuation(req):
        def go_on(status, outputs):
            answers[req.req_id] += outputs.token_ids if outputs else []
            if status == SUCCESS and len(answers[req.req_id]) < 12:
                pair.decoder.RunDecoderAsync(req, outputs.token_ids, go_on)
            else:
                pair.decoder.LLMReqComplete(req)
                done(status, None)

        return go_on

    for req_id, prompt in prompts.items():
        pair.prompter.RunPromptAsync(pair.req(req_id), prompt, continuation(pair.req(req_id)))
    assert [done.next()[0] for _ in prompts] == [SUCCESS] * 10
    assert answers == {req_id: greedy(prompt, 12) for req_id, prompt in prompts.items()}
    pair.wait_all_free()


def test_in_auto_mode_one_threads_bad_steps_fail_no_other(engines):
    pair, prompt = engines.pair(AUTO), random_prompt(20, 7)

    def decode(req_id):
        answer = [pair.prompt(req_id, prompt)]
        for _ in range(15):
            if req_id == 0:
                with fails("PARAM_INVALID", "outside the vocabulary"):
                    pair.decoder.RunDecoder(pair.req(0), 9999)
            answer += pair.decoder.RunDecoder(pair.req(req_id), answer[-1], return_logits=req_id == 2)[0]
        return answer

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(decode, range(3))) == [greedy(prompt, 16)] * 3


def test_a_request_that_waits_for_a_slot_ends_when_completed_or_finalized(engines):
    pair, answers = engines.pair(AUTO | {BATCH: 1}), Answers()
    firsts = [pair.prompt(req_id, [5, req_id]) for req_id in range(3)]
    pair.decoder.RunDecoder(pair.req(0), firsts[0])
    for req_id in (1, 2):
        pair.decoder.RunDecoderAsync(pair.req(req_id), firsts[req_id], answers)
    with fails("REPEAT_REQUEST"):
        pair.decoder.RunDecoder(pair.req(1), firsts[1])
    assert pair.decoder.FetchLlmEngineQueueStatus() == 2
    pair.decoder.LLMReqComplete(pair.req(1))
    assert answers.next() == (LLMStatusCode.LLM_REQUEST_ALREADY_COMPLETED, None)
    pair.decoder.LLMEngineFinalize()
    assert answers.next() == (LLMStatusCode.LLM_ENGINE_FINALIZED, None)


def test_completing_a_request_in_mid_step_costs_its_neighbour_nothing(engines):
    pair, prompt = engines.pair(), random_prompt(10, 8)
    answers = {0: [pair.seat(0, prompt, 0)]}
    for req_id in range(1, 20):
        answers[req_id] = [pair.seat(req_id, [5], 1)]
        completer = threading.Timer(req_id / 5000, pair.decoder.LLMReqComplete, [req_id])
        completer.start()
        with fails("REQUEST_ALREADY_COMPLETED"):
            while True:
                step(pair.decoder, [0, req_id, IDLE], answers)
        completer.join()
    assert answers[0] == greedy(prompt, len(answers[0]))


@pytest.mark.parametrize("mode", ["manual", "auto"])
def test_finalizing_ends_the_calls_of_every_thread(engines, mode):
    pair, begun = engines.pair({"llm.batch_mode": mode}), threading.Semaphore(0)

    def work(index):
        with fails("ENGINE_FINALIZED"):
            for req_id in itertools.count(index, 3):
                if mode == "auto":
                    pair.decoder.RunDecoder(pair.req(req_id), pair.prompt(req_id, [5]))
                elif index:
                    pair.prompt(req_id, [5])
                    pair.decoder.PullKv(pair.req(req_id))
                else:
                    pair.decoder.FetchLLMEngineStatus()
                pair.decoder.LLMReqComplete(req_id)
                begun.release()

    with ThreadPoolExecutor(3) as threads:
        workers = threads.map(work, range(3))
        assert all(begun.acquire(timeout=60) for _ in range(12))
        pair.decoder.LLMEngineFinalize()
        list(workers)


def test_manual_work_and_the_coordinators_leave_each_other_alone(engines, tiny_cluster):
    pair, prompts = engines.pair(), [random_prompt(50, f"manual {seed}") for seed in range(5)]
    answers = {req_id: [pair.seat(req_id, prompts[req_id], req_id)] for req_id in range(3)}
    pair.prompt(3, prompts[3])
    pair.decoder.PullKv(pair.req(3))
    calls = [tiny_cluster.inference.GenerateUnary.future(greedy_request(each, 30)) for each in prompts]
    for _ in range(29):
        step(pair.decoder, [0, 1, IDLE], answers)
    replies = [call.result() for call in calls]
    assert [list(reply.choices[0].token_ids) for reply in replies] == [greedy(each, 30) for each in prompts]
    assert not any(reply.usage.cached_tokens for reply in replies)
    step(pair.decoder, [IDLE, IDLE, 2], answers)
    assert list(answers.values()) == [greedy(prompts[0], 30), greedy(prompts[1], 30), greedy(prompts[2], 2)]


def test_an_engine_that_is_dropped_gives_its_blocks_back(engines, tiny_cluster):
    engine = attached(engines.addresses["Prompt"], "Prompt")
    engine.RunPrompt(LLMReq(1), random_prompt(40, 9))
    wait_until(lambda: tiny_cluster.nodes()["prompt-0"]["blocks"]["in_use"] == 3, "the blocks are reported")
    del engine
    gc.collect()
    assert tiny_cluster.wait_idle()["prompt-0"]["blocks"]["in_use"] == 0


def test_the_status_counts_the_engines_own_share(engines):
    prompter = engines.one("Prompt", {BLOCKS: None, "llm.PagedAttentionMaxPromptLen": "160"})
    prompter.RunPrompt(LLMReq(1), random_prompt(150, 10))
    status = prompter.FetchLLMEngineStatus()
    assert (status.num_total_blocks, status.num_free_blocks, status.block_size) == (256, 246, 16)
    assert status.empty_max_prompt_kv == 24
    prompter.LLMReqComplete(LLMReq(1))
    assert prompter.FetchLLMModelStatus(0).num_free_blocks == 256


async def test_the_benchmark_gives_both_figures_and_leaves_nothing_behind(engines, tiny_cluster):
    async with connect_grpc(tiny_cluster.grpc_address) as client:
        rate, gain = await manual_decoding(client, dataclasses.replace(CPU_SIZES, repeats=1))
    assert [rate.value, rate.floor] == rate.details["runs"] + rate.details["automatic_runs"]
    assert gain.value == rate.value / gain.details["batch_1_runs"][0] > 0
