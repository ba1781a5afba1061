"""Nodes that an engine hosts: several models, and what happens when a process stalls or dies."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.adapters.llm_engine import INVALID_ID, ClusterInfo, LLMEngine, LLMReq, LLMStatusCode
from kvrelay_common import rpc
from tests.integration.adapters.llm_engines import (
    BATCH,
    BLOCKS,
    SUCCESS,
    Answers,
    Pair,
    engines_on,
    fails,
)
from tests.support.clusters import wait_until
from tests.support.commands import is_gone
from tests.support.in_process import random_prompt
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

IDLE = INVALID_ID
HOSTED = {"llm.batch_mode": "manual", BATCH: "3", BLOCKS: "48", "kvrelay.Device": "cpu"}


@pytest.fixture
def engines(tiny_cluster):
    with engines_on(tiny_cluster) as made:
        yield made


def process_at(ip_info):
    (process,) = (
        child
        for child in psutil.Process().children()
        if not is_gone(child)
        and any(
            each.status == "LISTEN" and each.laddr.port == ip_info.port for each in child.net_connections()
        )
    )
    return process


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it has stopped")
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def test_each_model_is_a_node_that_is_chosen_by_its_id(engines):
    folders, prompt = [tiny_model(), tiny_model("qwen3")], random_prompt(30, 0)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listen = {"llm.ClusterInfo": json.dumps({"listen_ip_info": [{"ip": 0x0100007F, "port": port}]})}

    def start(engine, role, options):
        assert engine.AddLLMModel({"inference": [folders[0]]}, {"kvrelay.Node": engines.addresses[role]}) == 0
        assert engine.AddLLMModel({"inference": [folders[1]]}, HOSTED | options) == 1
        engine.LLMEngineInitializeV2({}, {"llm.Role": role, "llm.batch_mode": "manual", BATCH: 3, BLOCKS: 32})

    with LLMEngine(1) as prompter, LLMEngine(2) as decoder, ThreadPoolExecutor(2) as threads:
        list(threads.map(start, (prompter, decoder), ("Prompt", "Decoder"), (listen, {"transport": "tcp"})))
        assert prompter.listen_ip_infos[1] == ("127.0.0.1", port)
        hosted = [process_at(engine.listen_ip_infos[1]) for engine in (prompter, decoder)]
        crossed = ClusterInfo(1, remote_ip_infos=[prompter.listen_ip_infos[0]] * 2)
        assert decoder.LinkClusters([crossed])[0] is LLMStatusCode.LLM_CACHE_INCOMPATIBLE
        with fails("NOT_YET_LINK"):
            decoder.PullKv(LLMReq(1, prompt_cluster_id=1))
        pair = Pair(prompter, decoder)
        for model_id, folder in enumerate(folders):
            answer = prompter.RunPrompt([pair.req(1)], [prompt], model_id).token_ids
            decoder.PullKv(pair.req(1), model_id)
            decoder.MergeKv(1, 0, 0, model_id)
            for _ in range(7):
                answer += decoder.RunDecoder([1, IDLE, IDLE], [answer[-1], 0, 0], model_id).token_ids[:1]
            assert answer == greedy_tokens(folder, prompt, 8)
        assert [decoder.FetchLLMModelStatus(each).num_free_blocks for each in (0, 1)] == [32 - 3, 48 - 3]
        decoder.LLMReqComplete(pair.req(1))
        pair.wait_all_free()
    assert all(map(is_gone, hosted))


def test_a_pool_that_cannot_fit_is_out_of_memory_and_leaves_no_process():
    before = set(psutil.Process().children())
    with fails("DEVICE_OUT_OF_MEMORY", BLOCKS):
        LLMEngine(1).LLMEngineInitialize([tiny_model()], HOSTED | {"llm.Role": "Prompt", BLOCKS: 2**31 - 1})
    assert set(psutil.Process().children()) <= before


def test_a_prompt_node_that_stalls_and_dies_hangs_neither_engine(engines):
    decoder, answers = engines.one("Decoder", {"llm.SyncKvCacheWaitTime": "1500"}), Answers()
    with LLMEngine(1) as prompter:
        options = HOSTED | {"llm.Role": "Prompt", "llm.NnExecuteWaitTime": "1500"}
        prompter.LLMEngineInitialize([tiny_model()], options)
        pair, process = Pair(prompter, decoder), process_at(prompter.listen_ip_infos[0])
        firsts = [pair.prompt(req_id, [5, req_id]) for req_id in range(2)]
        decoder.PullKv(pair.req(0))
        with frozen(process), ThreadPoolExecutor(1) as thread:
            prompting = thread.submit(pair.prompt, 2, [5])
            with fails("WAIT_PROC_TIMEOUT", "SyncKvCacheWaitTime"):
                decoder.PullKv(pair.req(1))
            with fails("WAIT_PROC_TIMEOUT", "NnExecuteWaitTime"):
                prompting.result()
        decoder.MergeKv(0, 0)
        decoder.PullKv(pair.req(1))
        prompter.RunPromptAsync(pair.req(2), [5], answers)
        assert answers.next()[0] == SUCCESS

        process.kill()
        wait_until(lambda: is_gone(process), "it has died")
        with fails("NOT_YET_LINK", "has gone"):
            decoder.PullKv(pair.req(2))
        with fails("FAILED", "has gone"):
            pair.prompt(3, [5])
    decoder.MergeKv(1, 1)
    seconds = decoder.RunDecoder([0, 1, IDLE], [*firsts, 0]).token_ids
    for req_id in range(2):
        assert [firsts[req_id], seconds[req_id]] == greedy_tokens(tiny_model(), [5, req_id], 2)
    successor = engines.one("Prompt", cluster_id=1)
    Pair(successor, decoder).seat(2, [5], 2)


def test_a_decode_node_that_stalls_hangs_no_call(engines, monkeypatch):
    prompter = engines.one("Prompt")
    sooner = {"grpc.keepalive_time_ms": 2000, "grpc.keepalive_timeout_ms": 5000}
    sooner["grpc.http2.ping_timeout_ms"] = 5000
    monkeypatch.setattr(rpc, "CHANNEL_OPTIONS", tuple((dict(rpc.CHANNEL_OPTIONS) | sooner).items()))
    with LLMEngine(2) as decoder:
        options = HOSTED | {"llm.Role": "Decoder", "llm.NnExecuteWaitTime": "1000"}
        decoder.LLMEngineInitialize([tiny_model()], options)
        pair, process = Pair(prompter, decoder), process_at(decoder.listen_ip_infos[0])
        pair.seat(1, [5], 0)
        with frozen(process):
            with fails("WAIT_PROC_TIMEOUT", "have been completed"):
                decoder.RunDecoder([1, IDLE, IDLE], [5, 0, 0])
            assert decoder.UnlinkClusters([pair.peer], 50)[0] is LLMStatusCode.LLM_UNLINK_FAILED
        with fails("REQUEST_ALREADY_COMPLETED"):
            decoder.RunDecoder([1, IDLE, IDLE], [5, 0, 0])
        pair.wait_all_free()
        Pair(prompter, decoder).seat(2, [5], 0)
        with frozen(process), fails("FAILED", "has gone"):
            decoder.LLMReqComplete(2)  # no option limits this call
