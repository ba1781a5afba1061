import asyncio
import json
import shutil

import psutil
import pytest
import torch

from coordinator.limits import MAX_QUEUED_REQUESTS
from kvrelay import LLM, KvCacheConfig, Reason, RelayError, RequestOutput, SamplingParams
from kvrelay.adapters.model_runner import ModelRunner
from kvrelay.api.blocking import BlockingConnection
from kvrelay.api.ordered_run import DEFAULT_CONCURRENCY
from tests.support.clusters import wait_until
from tests.support.programs import run_python
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

PROMPT = list(range(100, 130))
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)


@pytest.fixture
def llm(tiny_cluster):
    with LLM(url=tiny_cluster.url) as llm:
        yield llm
    tiny_cluster.wait_idle()


def test_a_plain_script_starts_and_ends_its_own_cluster(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    sampled = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "max_new_tokens": 4}
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **sampled}))
    script = tmp_path / "script.py"
    script.write_text(f"""
import json, psutil
from kvrelay import LLM, KvCacheConfig, SamplingParams

pool = KvCacheConfig(max_tokens=1000, tokens_per_block=32)
llm = LLM(engine_dir={str(model)!r}, max_seq_len=900, kv_cache_config=pool, device="cpu", prompt_nodes=0)
print(json.dumps({{
    "tokens": llm.generate([{PROMPT}], SamplingParams(ignore_eos=True))[0].outputs[0].token_ids,
    "blocks": llm.client.status()["nodes"][0]["blocks"],
    "context": llm.client.model_info()["max_model_len"],
    "pids": [child.pid for child in psutil.Process().children(recursive=True)],
}}))
next(llm.generate_async("left running", max_tokens=800, ignore_eos=True, streaming=True))
""")
    report = json.loads(run_python(script))
    assert report["tokens"] == greedy_tokens(tiny_model(), PROMPT, 32)
    assert (report["blocks"]["size"], report["blocks"]["total"], report["context"]) == (32, 32, 900)
    assert len(report["pids"]) >= 2
    assert not [pid for pid in report["pids"] if psutil.pid_exists(pid)]


def test_one_prompt_gives_one_output_and_a_list_gives_a_list(llm, capsys):
    for one in ("text", PROMPT, torch.tensor(PROMPT), {"prompt": "text"}):
        assert isinstance(llm.generate(one, use_tqdm=False, max_tokens=1), RequestOutput)
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr() == ("", "")

    lengths = [20, 1, 5]
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    outputs = llm.generate(["text", PROMPT, {"prompt_token_ids": [4]}], params, lora_request=None)
    assert [each.outputs[0].length for each in outputs] == lengths
    assert [each.prompt for each in outputs] == ["text", None, None]
    assert outputs[0].context_logits is None and outputs[0].outputs[0].generation_logits is None
    assert "3/3" in capsys.readouterr().err


def test_a_long_list_is_fed_to_the_cluster_within_its_queue(llm, monkeypatch):
    calls, live_counts = [], []
    start = BlockingConnection.start

    def counting_start(connection, request):
        running = start(connection, request)
        calls.append(running)
        calls[:] = [call for call in calls if not call.done()]
        live_counts.append(len(calls))
        return running

    monkeypatch.setattr(BlockingConnection, "start", counting_start)
    prompts = [[3 + place % 500, 3 + place // 500] for place in range(DEFAULT_CONCURRENCY + 200)]
    assert [each.prompt_token_ids for each in llm.generate(prompts, max_tokens=1)] == prompts
    assert 1 < max(live_counts) <= DEFAULT_CONCURRENCY < MAX_QUEUED_REQUESTS


def test_background_requests_wait_their_turn_and_can_be_aborted_there(llm, tiny_cluster, monkeypatch):
    monkeypatch.setattr("kvrelay.api.pending.DEFAULT_CONCURRENCY", 1)
    running, dropped, waiting = (llm.generate_async(PROMPT, each) for each in (ENDLESS, ENDLESS, None))
    assert wait_until(lambda: tiny_cluster.status()["requests"], "the first is live") == 1
    dropped.abort()
    running.abort()
    assert (dropped.result().outputs[0].length, dropped.outputs[0].finish_reason) == (0, "cancelled")
    assert waiting.result().text == llm.generate(PROMPT).text


def test_a_failed_prompt_is_named_and_cancels_the_others(llm, tiny_cluster):
    before = tiny_cluster.wait_idle()["decode-0"]["generated_tokens"]
    with pytest.raises(ValueError, match=r"prompt 0: .*outside the vocabulary"):
        llm.generate([[512], PROMPT], ENDLESS)
    assert tiny_cluster.wait_idle()["decode-0"]["generated_tokens"] - before < 1999
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        llm.generate(["a", ""])
    with pytest.raises(ValueError, match="1 items for 2 prompts"):
        llm.generate(["a", "b"], [ENDLESS])
    with pytest.raises(ValueError, match="lora_request"):
        llm.generate("a", lora_request=object())
    with pytest.raises(ValueError, match="outside the vocabulary"):
        llm.generate_async([512]).result()


def test_a_stream_accumulates_and_its_differences_add_up(llm):
    params = SamplingParams(n=2, temperature=1, seed=5, logprobs=1, max_tokens=24)
    texts, tokens, scored = ["", ""], [[], []], [0, 0]
    for output in llm.generate_async(PROMPT, params, streaming=True):
        for answer in output.outputs:
            texts[answer.index] += answer.text_diff
            tokens[answer.index] += answer.token_ids_diff
            scored[answer.index] += len(answer.logprobs_diff)
            assert answer.text == texts[answer.index]
    whole = llm.generate(PROMPT, params).outputs
    assert output.finished
    assert (texts, tokens) == ([each.text for each in whole], [each.token_ids for each in whole])
    assert scored == [each.length for each in whole]


def test_abort_keeps_what_has_come(llm):
    pending = llm.generate_async(PROMPT, ENDLESS, streaming=True)
    first = list(next(pending).outputs[0].token_ids)
    with pytest.raises(TimeoutError):
        pending.result(timeout=0)
    pending.abort()
    (answer,) = pending.result().outputs
    assert pending.aborted() and pending.done
    assert answer.finish_reason == "cancelled"
    assert answer.token_ids[: len(first)] == first and answer.length < 2000


async def test_every_call_works_inside_a_running_event_loop(llm):
    expected = llm.generate(PROMPT).text
    assert llm.generate_async(PROMPT).result().text == expected
    outputs = await asyncio.gather(llm.generate_async(PROMPT), llm.generate_async(PROMPT).aresult())
    assert [each.text for each in outputs] == [expected] * 2
    stream = llm.generate_async(PROMPT, streaming=True)
    assert "".join([each.outputs[0].text_diff async for each in stream]) == expected
    assert [each.finished async for each in llm.generate_async(PROMPT)] == [True]


def test_chat_and_tokenizer_agree(llm):
    conversations = [[{"role": "user", "content": text}] for text in ("one", "two")]
    rendered = [
        llm.tokenizer.apply_chat_template(each, add_generation_prompt=True, tokenize=False)
        for each in conversations
    ]
    outputs = llm.chat(conversations, max_tokens=4)
    assert [each.prompt_token_ids for each in outputs] == [llm.tokenizer.encode(each) for each in rendered]
    assert llm.chat(conversations[1], max_tokens=4).text == outputs[1].text


def test_shutdown_ends_requests_and_leaves_a_joined_cluster_running(llm, tiny_cluster):
    pending = llm.generate_async(PROMPT, ENDLESS, streaming=True)
    next(pending)
    llm.shutdown()
    with pytest.raises(RelayError) as caught:
        pending.result()
    assert caught.value.reason is Reason.REQUEST_CANCELLED
    for call in (llm.generate, llm.generate_async):
        with pytest.raises(RelayError, match="was closed"):
            call("a")
    assert tiny_cluster.status()["serving"]


@pytest.mark.parametrize("reuse", [True, False])
def test_block_reuse_can_be_turned_off(tiny_cluster, reuse):
    prompt = [201 + reuse] * 40
    with (
        LLM(url=tiny_cluster.url, kv_cache_config=KvCacheConfig(enable_block_reuse=reuse)) as llm,
        ModelRunner.from_dir(url=tiny_cluster.url, kv_cache_enable_block_reuse=reuse) as runner,
    ):
        llm.generate(prompt, max_tokens=2)
        again = llm.generate(prompt, max_tokens=2), runner.llm.generate_async(prompt, max_tokens=2).result()
    assert [each.usage.cached_tokens for each in again] == [32 * reuse] * 2


def test_joining_checks_the_model(tiny_cluster):
    with LLM(tiny_cluster.folder, url=tiny_cluster.url, tensor_parallel_size=1) as llm:
        assert llm.url == tiny_cluster.url
    with pytest.raises(ValueError, match="not 'another/model'"):
        LLM("another/model", url=tiny_cluster.url)
