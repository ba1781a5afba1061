"""Each refusal has the original's status, names its fix, and changes nothing."""

import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

from kvrelay import SamplingParams
from kvrelay.adapters.llm_engine import INVALID_ID, ClusterInfo, IpInfo, LLMEngine, LLMReq, LLMStatusCode
from tests.integration.adapters.llm_engines import (
    BATCH,
    BLOCKS,
    SUCCESS,
    Answers,
    Pair,
    engines_on,
    fails,
    peer_of,
)
from tests.support.in_process import random_prompt
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

IDLE = INVALID_ID
LINK_FAILED = LLMStatusCode.LLM_LINK_FAILED


@pytest.fixture
def engines(tiny_cluster):
    with engines_on(tiny_cluster) as made:
        yield made


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("m", {"llm.Role": None}, "Prompt or Decoder"),
        ("m", {"llm.batch_mode": "sometimes"}, "auto or manual"),
        ("m", {"llm.BatchMode": "manual"}, "llm.batch_mode"),
        ("m", {BATCH: "0"}, "from 1"),
        ("m", {BATCH: 5000}, "over the limit"),
        ("m", {"llm.SyncKvCacheWaitTime": "soon"}, "must be an integer"),
        ("m", {"llm.InputShapes": "x,1"}, "batch size"),
        ("m", {"llm.ClusterInfo": "{"}, "Give JSON"),
        ("m", {"llm.ClusterInfo": '{"cluster_id": 2}'}, "Make it 1"),
        ("m", {"llm.ClusterInfo": {"listen_ip_info": [{"ip": 16777343, "port": 70000}]}}, "port"),
        ("m", {"kvrelay.Dtipe": "float32"}, "kvrelay.dtype"),
        ("m", {"kvrelay.Dtype": "int3"}, "dtype"),
        ("m", {"llm.PagedAttentionBlockSize": "17"}, "16, 32, 64 or 128"),
        ("m", {"kvrelay.Node": "nowhere"}, "an ip and a port"),
        (None, {"kvrelay.Node": "127.0.0.1:0", "kvrelay.LoadFormat": "dummy"}, "running node"),
        (None, {}, "there is no model"),
        ("/no/such/folder", {}, "no such folder"),
        ("decoder.om", {}, "compiled graph"),
        (b"IMOD", {}, "compiled graph"),
        ({"inference": ["a", "b"]}, {}, "AddLLMModel"),
        ({"preprocess": "m"}, {}, "no part"),
        ({"inference": "m", "postprocess": b"IMOD"}, {}, "SamplingParams"),
        ({"inference": "m", "postprocess": {"temperature": -1}}, {}, "temperature"),
        ({"inference": "m", "postprocess": SamplingParams(stop="x")}, {}, "stop has no meaning"),
    ],
)
def test_a_bad_model_or_option_is_refused_before_a_node_starts(model, options, words):
    with fails("PARAM_INVALID", words):
        LLMEngine(1).LLMEngineInitializeV2(model, {"llm.Role": "Prompt"} | options)


def test_an_engine_attaches_only_where_it_fits(engines, closed_port):
    with fails("FAILED", "no kvrelay node answers"):
        engines.one("Prompt", {"kvrelay.Node": f"127.0.0.1:{closed_port}"})
    with fails("PARAM_INVALID", "other role"):
        engines.one("Prompt", {"kvrelay.Node": engines.addresses["Decoder"]})
    with fails("PARAM_INVALID", "does not serve"):
        engines.one("Prompt", model=tiny_model("qwen2"))
    with fails("PARAM_INVALID", "have 16 tokens"):
        engines.one("Prompt", {"llm.PagedAttentionBlockSize": 128})
    for too_much in ({BLOCKS: 1000}, {BATCH: 60}):
        with fails("NO_FREE_BLOCK", BLOCKS):
            engines.one("Prompt", too_much)
    first = engines.one("Prompt", cluster_id=7)
    with fails("PARAM_INVALID", "attached here already"):
        engines.one("Prompt", cluster_id=7)
    first.LLMEngineFinalize()
    assert engines.one("Prompt", cluster_id=7).FetchLLMEngineStatus().num_free_blocks == 32


def test_calls_need_an_engine_that_is_initialized_once_and_not_finalized(engines):
    with fails("FAILED", "not initialized"):
        LLMEngine(1).RunPrompt(LLMReq(1), [5])
    pair = engines.pair()
    with fails("FAILED", "initialized already"):
        pair.decoder.LLMEngineInitialize([], {})
    pair.seat(1, [5], 0)
    for _ in range(2):
        pair.decoder.LLMEngineFinalize()
    for call, arguments in {
        "RunDecoder": ([1, IDLE, IDLE], [5, 5, 5]),
        "PullKv": (pair.req(1),),
        "LinkClusters": ([pair.peer],),
        "LLMReqComplete": (1,),
        "FetchLLMEngineStatus": (),
        "AddLLMModel": ("m",),
        "LLMEngineInitialize": (["m"],),
    }.items():
        with fails("ENGINE_FINALIZED"):
            getattr(pair.decoder, call)(*arguments)


def test_calls_need_the_right_role_and_batch_mode(engines):
    manual, auto = engines.pair(), engines.pair({"llm.batch_mode": None})
    req = LLMReq(1, prefix_id=1)
    for call, arguments, words in [
        (manual.decoder.RunPrompt, (req, [5]), "is Prompt"),
        (manual.decoder.PreloadPromptPrefix, (req, [5]), "is Prompt"),
        (manual.prompter.PullKv, (req,), "is Decoder"),
        (manual.prompter.LinkClusters, ([manual.peer],), "on the decoder"),
        (manual.decoder.RunDecoder, (req, [5]), '"auto"'),
        (manual.decoder.RunDecoderAsync, (req, [5], Answers()), '"auto"'),
        (auto.prompter.RunPrompt, ([req], [[5]]), '"manual"'),
        (auto.decoder.PullKv, (req,), '"manual"'),
        (auto.decoder.MergeKv, (1, 0), '"manual"'),
        (auto.decoder.RunDecoder, ([1, 2, 3], [5, 5, 5]), '"manual"'),
    ]:
        with fails("PARAM_INVALID", words):
            call(*arguments)
    assert manual.prompter.UnlinkClusters([manual.peer]) == (SUCCESS, [SUCCESS])


def test_a_bad_prompt_keeps_no_kv_for_any_of_its_batch(engines):
    pair = engines.pair()
    for status, words, reqs, inputs in [
        ("PARAM_INVALID", "SetReqId", LLMReq(), [5]),
        ("PARAM_INVALID", "this engine is cluster", LLMReq(1, prompt_cluster_id=3), [5]),
        ("PARAM_INVALID", "no tokens", LLMReq(1), []),
        ("PARAM_INVALID", "a row of token ids", LLMReq(1), "hello"),
        ("PARAM_INVALID", "token id", LLMReq(1), np.array([1.5])),
        ("PARAM_INVALID", "token id", LLMReq(1), [-1]),
        ("PARAM_INVALID", "token ids alone", LLMReq(1), [np.ones((1, 4), int), np.ones((1, 4), int)]),
        ("PARAM_INVALID", "has 1 tokens", LLMReq(1, prompt_length=2), [5]),
        ("PARAM_INVALID", "1 to 3 requests", [LLMReq(each) for each in range(4)], [[5]] * 4),
        ("PARAM_INVALID", "1 rows for 2", [LLMReq(1), LLMReq(2)], [[5]]),
        ("PARAM_INVALID", "vocabulary", [LLMReq(1), LLMReq(2)], [[5], [512]]),
        ("REPEAT_REQUEST", "new id", [LLMReq(1), LLMReq(1)], [[5], [6]]),
        ("PREFIX_NOT_EXIST", "PreloadPromptPrefix", LLMReq(1, prefix_id=0), [5]),
        ("SEQ_LEN_OVER_LIMIT", "2047", LLMReq(1), [5] * 2048),
        ("SEQ_LEN_OVER_LIMIT", "length is 512", LLMReq(1), [5] * 600),
        ("NO_FREE_BLOCK", "quota", [LLMReq(1), LLMReq(2)], [[5] * 300, [6] * 300]),
    ]:
        with fails(status, words):
            pair.prompter.RunPrompt(reqs, inputs)
        pair.wait_all_free()
    with fails("PARAM_INVALID", "model_id"):
        pair.prompter.RunPrompt(LLMReq(1), [5], 1)
    with fails("PARAM_INVALID", "callback"):
        pair.prompter.RunPromptAsync(LLMReq(1), [5], None)
    assert [pair.prompt(1, [5])] == greedy_tokens(tiny_model(), [5], 1)


def test_an_id_names_one_request_until_it_is_completed(engines):
    pair = engines.pair()
    pair.prompt(1, [5])
    with fails("REPEAT_REQUEST"):
        pair.prompt(1, [5])
    pair.prompter.LLMReqComplete(LLMReq(1))
    with fails("REQUEST_ALREADY_COMPLETED"):
        pair.prompt(1, [5])
    with fails("KV_CACHE_NOT_EXIST"):
        pair.decoder.PullKv(pair.req(1))
    pair.seat(2, [5], 0)
    pair.prompt(2, [5])
    with fails("REPEAT_REQUEST"):
        pair.decoder.PullKv(pair.req(2))
    pair.decoder.LLMReqComplete(LLMReq(2))
    with fails("REQUEST_ALREADY_COMPLETED"):
        pair.decoder.RunDecoder([2, IDLE, IDLE], [5, 0, 0])
    pair.decoder.PullKv(pair.req(2))
    for req_id in (2, 2, 404):
        pair.decoder.LLMReqComplete(req_id)
    pair.wait_all_free()


def test_a_prefix_is_loaded_once_and_released_once(engines):
    prompter, prefix = engines.one("Prompt"), LLMReq(prefix_id=0)
    with fails("PARAM_INVALID", "SetPrefixId"):
        prompter.PreloadPromptPrefix(LLMReq(1), [5])
    prompter.PreloadPromptPrefix(prefix, [5] * 400)
    with fails("PREFIX_ALREADY_EXIST"):
        prompter.PreloadPromptPrefix(prefix, [6])
    with fails("NO_FREE_BLOCK"):
        prompter.PreloadPromptPrefix(LLMReq(prefix_id=1), [6] * 400)
    prompter.ReleasePromptPrefix(prefix)
    for prefix_id in (0, 1):
        with fails("PREFIX_NOT_EXIST"):
            prompter.ReleasePromptPrefix(LLMReq(prefix_id=prefix_id))


def test_refused_merges_and_steps_change_nothing(engines):
    pair = engines.pair(
        decoder={BATCH: None, "llm.InputShapes": "2,1;2,1", "llm.PagedAttentionMaxSeqLen": "8"}
    )
    decoder, prompt = pair.decoder, random_prompt(6, 0)
    answer = [pair.seat(1, prompt, 0)]
    pair.prompt(2, [5])
    decoder.PullKv(pair.req(2))
    for slot, words in [((0, 0), "holds request 1"), ((2, 0), BATCH), ((-1, 0), BATCH), ((0, 2), "Batches")]:
        with fails("PARAM_INVALID", words):
            decoder.MergeKv(2, *slot)
    decoder.MergeKv(2, 1, 1)
    for slots, inputs, words in [
        ([1], [5], "each of the 2 slots"),
        ([IDLE, 1], [5, 5], "merged into slot 0"),
        ([1, 1], [5, 5], "merged into slot 0"),
        ([1, 2], [5, 5], "of batch 1"),
        ([1, 3], [5, 5], "in no slot"),
        ([1, -1], [5, 5], "a request's id"),
        ([LLMReq(1, decoder_cluster_id=3), LLMReq()], [5, 5], "this engine is cluster"),
        ([1, IDLE], [5], "takes 2"),
        ([1, IDLE], [512, 0], "vocabulary"),
    ]:
        with fails("PARAM_INVALID", words):
            decoder.RunDecoder(slots, inputs)
    for _ in range(2):
        answer += decoder.RunDecoder([1, IDLE], [answer[-1], 0]).token_ids[:1]
    assert answer == greedy_tokens(tiny_model(), prompt, 3)
    with fails("SEQ_LEN_OVER_LIMIT", "MaxSeqLen"):
        decoder.RunDecoder([1, IDLE], [5, 0])


def test_a_full_decoder_refuses_pulls_and_steps_until_a_request_is_completed(engines):
    pair, prompt = engines.pair(decoder={BLOCKS: 3}), random_prompt(32, 1)
    first = pair.seat(1, prompt, 0)
    pair.seat(2, [5], 1)
    pair.prompt(3, [6])
    with fails("NO_FREE_BLOCK"):
        pair.decoder.PullKv(pair.req(3))
    with fails("NO_FREE_BLOCK"):
        pair.decoder.RunDecoder([1, 2, IDLE], [first, 5, 0])
    pair.decoder.LLMReqComplete(2)
    second = pair.decoder.RunDecoder([1, IDLE, IDLE], [first, 0, 0]).token_ids[0]
    assert [first, second] == greedy_tokens(tiny_model(), prompt, 2)
    pair.decoder.LLMReqComplete(1)
    pair.decoder.PullKv(pair.req(3))


def test_the_wait_for_a_slot_has_a_limit(engines):
    pair = engines.pair({"llm.batch_mode": "auto", BATCH: 1}, decoder={"llm.ProcessRequestWaitTime": "20"})
    firsts = [pair.prompt(req_id, [5]) for req_id in (0, 1)]
    expected = pair.decoder.RunDecoder(pair.req(0), firsts[0])
    with fails("WAIT_PROC_TIMEOUT", "no slot came free"):
        pair.decoder.RunDecoder(pair.req(1), firsts[1])
    pair.decoder.LLMReqComplete(0)
    assert pair.decoder.RunDecoder(pair.req(1), firsts[1]) == expected


def test_each_cluster_gets_its_own_status(engines, closed_port):
    linked, fresh = engines.pair(), peer_of(engines.one("Prompt"))
    decoder, port = linked.decoder, fresh.remote_ip_infos[0].port
    fresh.remote_ip_infos = [IpInfo(0x0100007F, port)]
    expected = [
        (fresh, SUCCESS),
        (linked.peer, LLMStatusCode.LLM_ALREADY_LINK),
        (ClusterInfo(1, remote_ip_infos=[("127.0.0.1", closed_port)]), LINK_FAILED),
        (ClusterInfo(2, remote_ip_infos=fresh.remote_ip_infos), LINK_FAILED),
        (ClusterInfo(decoder.cluster_id, remote_ip_infos=decoder.listen_ip_infos), LINK_FAILED),
        (ClusterInfo(3), LLMStatusCode.LLM_PARAM_INVALID),
    ]
    clusters, statuses = map(list, zip(*expected, strict=True))
    assert decoder.LinkClusters(clusters) == (LLMStatusCode.LLM_ALREADY_LINK, statuses)
    assert decoder.LinkClusters(clusters[2:3], 100) == (LINK_FAILED, [LINK_FAILED])
    with fails("CLUSTER_NUM_EXCEED_LIMIT"):
        decoder.LinkClusters([ClusterInfo(number) for number in range(17)])
    for bad in ([], fresh, [fresh, fresh]):
        with fails("PARAM_INVALID"):
            decoder.UnlinkClusters(bad)


def test_nothing_is_pulled_without_a_link_to_that_very_cluster(engines):
    first = engines.pair()
    second = Pair(engines.one("Prompt"), first.decoder)
    first.prompt(1, [5])
    for _ in range(2):
        assert first.decoder.UnlinkClusters([first.peer], 5000) == (SUCCESS, [SUCCESS])
    with fails("NOT_YET_LINK", "LinkClusters"):
        first.decoder.PullKv(first.req(1))
    second.seat(2, [5], 0)
    first.decoder.LinkClusters([first.peer])
    first.decoder.PullKv(first.req(1))


def test_a_link_waits_for_its_cluster_and_holds_off_other_calls_meanwhile(engines):
    decoder = engines.one("Decoder")
    late = ClusterInfo(8, remote_ip_infos=[engines.addresses["Prompt"]])
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(decoder.LinkClusters, [late], 60_000) for _ in range(2)]
        refused = next(as_completed(calls))
        assert refused.result()[0] is LLMStatusCode.LLM_PROCESSING_LINK
        engines.one("Prompt", cluster_id=8)
    assert [call.result() for call in calls if call is not refused] == [(SUCCESS, [SUCCESS])]
